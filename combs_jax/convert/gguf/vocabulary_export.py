"""A tokenizer as GGUF keys."""

import json
import re
from typing import Any

import tokenizers
from gguf import TokenType

from combs_jax.convert.gguf.header import Metadata
from combs_jax.convert.gguf.vocabulary import KEYS, PHI_KEEPS_SPACE, ROLES, SPACE, SPLITTINGS, TOKENS, read_tokenizer
from combs_jax.errors import CombsError
from combs_jax.text import Tokenizer

# Tells all known splittings apart. One splitting has many spellings in tokenizer.json, so we compare behaviour.
_PROBE = "The camelCase HTTPServer's DON'T it's 1234567 x2 3.14;/\n/ a  b   \n\n\tc \r\n(é ÀÉ naïve) 你好, мир! 🦙 ... "
_NO_MERGE = "<none> <none>"  # llama.cpp needs the key, and an array cannot be empty
_WAY_OUT = "Save the model without its tokenizer"


def _sentencepiece(backend: tokenizers.Tokenizer, merges: list[list[str]], tokens: list[str]) -> dict[str, Any]:
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}  # of each token's first merge
    return {
        KEYS.MODEL: "llama",
        KEYS.PRE: "default",
        KEYS.SCORES: [-float(ranks.get(token, len(merges))) for token in tokens],
        KEYS.ADD_PREFIX: "".join(backend.encode("a", add_special_tokens=False).tokens).startswith((SPACE, "<0xE2>")),
    }


def _byte_level(backend: tokenizers.Tokenizer, merges: list[list[str]], whole_pieces: bool) -> dict[str, Any]:
    def pieces(splitter: Any) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    own = pieces(backend.pre_tokenizer)
    if not (alike := [name for name, known in SPLITTINGS.items() if pieces(known.pre_tokenizer()) == own]):
        raise CombsError(f"this tokenizer splits text in a way that GGUF has no name for. {_WAY_OUT}")
    return {
        KEYS.MODEL: "gpt2",
        KEYS.PRE: min(alike, key=lambda name: SPLITTINGS[name].whole_pieces != whole_pieces),
        KEYS.MERGES: [" ".join(pair) for pair in merges] or [_NO_MERGE],
    }


def _token_list(stored: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """One token and type for each row of the embedding."""
    tokens, types = [f"[PAD{index}]" for index in range(size)], [int(TokenType.UNUSED)] * size
    model, added = stored["model"], {token["id"]: token for token in stored["added_tokens"]}
    for token, index in model["vocab"].items():
        if index < size:
            is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
            tokens[index], types[index] = token, int(TokenType.BYTE if is_byte else TokenType.NORMAL)
        elif index not in added:
            raise CombsError(f"the tokenizer has the id {index:,}, but the model has only {size:,}; they do not fit")
    for index, token in added.items():
        # Multimodal tokenizers add ids that their text model lacks. Gemma's runs of spaces are reached by merges,
        # and llama.cpp would print them unescaped if they were added tokens.
        if index < size and not (model["byte_fallback"] and set(token["content"]) == {SPACE} == set(tokens[index])):
            kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
            tokens[index] = token["content"]
            types[index] = int(TokenType.UNKNOWN if token["content"] == model["unk_token"] else kind)
    return tokens, types


def tokenizer_keys(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    """The keys of a tokenizer, for a model with `size` embeddings."""
    backend = tokenizer.backend
    stored = json.loads(backend.to_str())
    if (model := stored["model"])["type"] != "BPE":
        raise CombsError(f"only BPE tokenizers can be written as GGUF, and this one is {model['type']}. {_WAY_OUT}")
    tokens, types = _token_list(stored, size)
    if model["byte_fallback"]:
        keys = _sentencepiece(backend, model["merges"], tokens)
    else:
        keys = _byte_level(backend, model["merges"], model["ignore_merges"])
    keys |= {TOKENS: tokens, KEYS.TOKEN_TYPE: types}
    spelt = {role: backend.token_to_id(token) for role, token in tokenizer.special_tokens.items() if role in ROLES}
    spelt["bos_token"] = tokenizer.bos_id  # also one that only the pipeline names
    keys |= {ROLES[role]: index for role, index in spelt.items() if index is not None}
    keys[KEYS.ADD_BOS] = tokenizer.adds_bos
    keys[KEYS.ADD_EOS] = len(tokenizer.encode("")) > tokenizer.adds_bos
    if any(token["rstrip"] for token in stored["added_tokens"]) and {"</s>", *PHI_KEEPS_SPACE} <= set(tokens):
        keys["general.name"] = "Phi-3"  # the only way to ask llama.cpp to drop whitespace after special tokens
    for name, template in tokenizer.chat_templates.items():
        keys[KEYS.CHAT_TEMPLATE if name == "default" else KEYS.CHAT_TEMPLATE_N.format(name=name)] = template
    if named := [name for name in tokenizer.chat_templates if name != "default"]:
        keys[KEYS.CHAT_TEMPLATES] = named
    if read_tokenizer(Metadata(keys)).encode(_PROBE) != tokenizer.encode(_PROBE):
        raise CombsError(f"GGUF cannot describe this tokenizer: it would give other ids. {_WAY_OUT}")
    return keys
