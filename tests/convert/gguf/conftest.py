import pytest

import combs_jax as cj
from tests.convert.gguf.support import VOCAB, tiny_tokenizer
from tests.support import tiny_params


@pytest.fixture(scope="session")
def params():
    """Six heads over two KV heads, which tells the two head counts apart."""
    info = cj.ModelInfo("llama", 1, (2, 3), None, 64)
    return tiny_params((None, None), info=info, vocab_size=VOCAB, head_dim=16, biases=("q", "k", "v"))


@pytest.fixture(scope="session")
def model_file(params, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    cj.save(params, path, format="gguf", tokenizer=tiny_tokenizer())
    return path
