"""llama.cpp's programs, and small GGUF files and tokenizers."""

import functools
import json
import shutil
import subprocess

import gguf
import jax
import numpy as np
import pytest
import tokenizers

import combs_jax as cj
from combs_jax.convert.gguf.header import read_header

TEXT = "The quick brown fox jumps over the lazy dog, and then the dog jumps over the fox."
VOCAB = 288


def llama(program, *arguments):
    """The output of one of llama.cpp's programs. Skips the test if it is absent."""
    if (path := shutil.which(f"llama-{program}")) is None:
        pytest.skip("needs llama.cpp")
    done = subprocess.run([path, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=600)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace") + done.stderr.decode(errors="replace") * (program == "perplexity")


def llama_logits(path, context=256, text=TEXT):
    """The token ids of `text`, and the logits of the last."""
    folder = path.with_suffix(".logits")
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", context, "-fit", "off", "-dev", "none"]
    llama("debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", folder, *exact)
    (ids,) = folder.glob("*-tokens.bin")
    return np.fromfile(ids, np.int32), np.fromfile(str(ids).replace("-tokens.bin", ".bin"), np.float32)


def llama_tokens(path, text, folder):
    (folder / "prompt").write_bytes(text.encode())
    return json.loads(llama("tokenize", "-m", path, "--ids", "--no-escape", "--log-disable", "-f", folder / "prompt"))


@functools.cache
def tiny_tokenizer():
    """Byte-level BPE with a few ids fewer than VOCAB."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 8,
        special_tokens=["<pad>", "<s>", "</s>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    return cj.Tokenizer(backend, {"bos_token": "<s>", "eos_token": "</s>"}, {"default": template, "tool_use": "T"})


def contents(path):
    """A file's keys, and its tensors as `write` takes them."""
    keys, entries = read_header(path)
    return keys, {name: (np.array(entry.blocks()), entry.type) for name, entry in entries.items()}


def write(path, keys, tensors=None, **options):
    """A file by the gguf package's own writer. A key or tensor of None is left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_same_weights(got, want):
    assert got.named().keys() == want.named().keys()
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
