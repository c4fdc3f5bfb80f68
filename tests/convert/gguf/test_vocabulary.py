import numpy as np
import pytest
import tokenizers

import combs_jax as cj
from combs_jax.convert.gguf.header import read_metadata
from combs_jax.convert.gguf.vocabulary import KEYS, SPLITTINGS, stop_ids
from combs_jax.convert.gguf.vocabulary_export import tokenizer_keys
from tests.convert.gguf.support import VOCAB, llama_tokens, tiny_tokenizer, write

PLAIN = (
    "  Hello, World's 1234567 DON'T it's camelCase HTTPServer 3.14159\n\n\n"
    "def f(x):\n\treturn x**2  # </b>/\n/path   \r\n" + " " * 37 + "end \n"
    "Привет, мир! 你好，世界。 こんにちは مرحبا ١٢٣ 🦙🚀 naïve Việt ½ \u00a0\u3000x "
)
SPECIAL = "<s> a</s>b <|endoftext|>  c<|endoftext|>\n<unk><|end|> \n d<|end|>"
PIECES = [
    " ",
    "  ",
    "\n",
    "\t",
    "\r\n",
    "a",
    "the",
    "The",
    "ING",
    "'s",
    "'LL",
    "1",
    "234",
    ".",
    "/",
    "(",
    "é",
    "中",
    "🙂",
]
TEXT = PLAIN + SPECIAL + "".join(np.random.default_rng(0).choice(PIECES, 600))
DISTINCT = ["llama-bpe", "dbrx", "qwen2", "gpt-2", "smollm", "tekken", "gpt-4o"]


def vocabulary_file(path, keys):
    return write(path, {"general.architecture": "llama"} | keys)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "refact"])
def test_public_cases_and_a_trip_through_our_writer(name, shared, tmp_path):
    path = shared / f"data/vocab/ggml-vocab-{name}.gguf"
    tokenizer = cj.load_tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert (ids := tokenizer.encode(text, add_special_tokens=False)) == list(map(int, line.split())), text
        assert tokenizer.decode(ids) == text

    ids = llama_tokens(path, TEXT, tmp_path)
    assert tokenizer.encode("x" + TEXT) == llama_tokens(path, "x" + TEXT, tmp_path) and tokenizer.encode(TEXT) == ids
    assert tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()).encode(TEXT).ids == ids
    ours = vocabulary_file(tmp_path / "ours.gguf", tokenizer_keys(tokenizer, tokenizer.vocab_size))
    assert llama_tokens(ours, TEXT, tmp_path) == ids


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary trained without splitting, so that its merges cross wherever a pre-tokenizer might cut."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.pre_tokenizer = SPLITTINGS["gpt-2"].pre_tokenizer()
    keys = tokenizer_keys(cj.Tokenizer(backend, dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")), 701)
    keys[KEYS.LIST][-1], keys[KEYS.TOKEN_TYPE][-1] = "ĠHello", 1  # a word that no merge reaches
    return keys | {KEYS.ADD_BOS: None}


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_splitting_agrees_with_llama_tokenize(pre, unsplit, tmp_path):
    tokenizer = cj.load_tokenizer(path := vocabulary_file(tmp_path / "v.gguf", unsplit | {KEYS.PRE: pre}))
    assert (700 in tokenizer.encode(" Hello")) == SPLITTINGS[pre].whole_pieces
    if pre in DISTINCT:
        assert tokenizer_keys(tokenizer, 701)[KEYS.PRE] == pre
    assert tokenizer.encode(TEXT) == llama_tokens(path, TEXT, tmp_path)


@pytest.mark.parametrize(
    "changes", [{KEYS.ADD_PREFIX: False, KEYS.ADD_BOS: False}, {"general.name": "Phi 3 (phi-3-mini)"}], ids=str
)
def test_sentencepiece_as_gemma_and_phi_set_it(changes, shared, tmp_path):
    keys = read_metadata(shared / "data/vocab/ggml-vocab-llama-spm.gguf")
    added = {KEYS.LIST: ["<|endoftext|>", "<|end|>", "\n\n"], KEYS.TOKEN_TYPE: [3, 3, 4], KEYS.SCORES: [0.0] * 3}
    keys |= {key: keys[key][:3000] + keys[key][29800:30000] + more for key, more in added.items()} | changes
    tokenizer = cj.load_tokenizer(path := vocabulary_file(tmp_path / "v.gguf", keys))
    assert stop_ids(keys) == (2, 3200, 3201)
    assert tokenizer.encode(TEXT) == (ids := llama_tokens(path, TEXT, tmp_path))
    ours = vocabulary_file(tmp_path / "ours.gguf", tokenizer_keys(tokenizer, tokenizer.vocab_size))
    assert llama_tokens(ours, TEXT, tmp_path) == cj.load_tokenizer(ours).encode(TEXT) == ids


def test_templates_and_special_tokens_survive_under_any_architecture(tmp_path):
    original = tiny_tokenizer()
    keys = tokenizer_keys(original, VOCAB) | {"general.architecture": "unheard-of"}
    tokenizer = cj.load_tokenizer(write(tmp_path / "v.gguf", keys))
    assert (tokenizer.special_tokens, tokenizer.chat_templates) == (original.special_tokens, original.chat_templates)
    assert tokenizer.vocab_size == original.vocab_size < VOCAB
    ids = tokenizer.chat([{"role": "user", "content": "the dog"}])
    assert ids == [*original.encode("the dog"), 3] and ids.count(1) == 1
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the dog"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEYS.PRE: None}, "lacks the key tokenizer.ggml.pre"),
        ({KEYS.PRE: "novel"}, "'novel' is unknown"),
        ({KEYS.MODEL: "bert"}, "'bert' is not implemented"),
        ({KEYS.LIST: None}, "holds no tokenizer"),
        ({KEYS.LIST: [1, 2]}, "must list str"),
        ({KEYS.TOKEN_TYPE: [1]}, "1 entries for 288 tokens"),
    ],
)
def test_a_tokenizer_that_we_would_have_to_guess_is_refused(changes, message, tmp_path):
    with pytest.raises(cj.CombsError, match=message):
        cj.load_tokenizer(vocabulary_file(tmp_path / "v.gguf", tokenizer_keys(tiny_tokenizer(), VOCAB) | changes))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("pre_tokenizer", tokenizers.pre_tokenizers.Whitespace(), "no name for"),
        ("normalizer", tokenizers.normalizers.Lowercase(), "other ids"),
        ("model", tokenizers.models.WordLevel({"a": 0}, "a"), "only BPE"),
    ],
)
def test_a_tokenizer_that_gguf_would_change_is_not_written(part, value, message):
    backend = tokenizers.Tokenizer.from_str(tiny_tokenizer().backend.to_str())
    setattr(backend, part, value)
    with pytest.raises(cj.CombsError, match=message):
        tokenizer_keys(cj.Tokenizer(backend), VOCAB)


def test_a_tokenizer_larger_than_the_model_is_not_written():
    with pytest.raises(cj.CombsError, match="do not fit"):
        tokenizer_keys(tiny_tokenizer(), 97)
