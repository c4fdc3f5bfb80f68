"""The tokenizer in a GGUF file's keys, as a plain `tokenizers` pipeline."""

from typing import NamedTuple

import tokenizers
from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from combs_jax.convert.gguf.header import Metadata
from combs_jax.errors import CombsError
from combs_jax.text import Tokenizer

KEYS = Keys.Tokenizer
TOKENS = KEYS.LIST
SPACE = "▁"
MAX_PIECE = 1024  # characters of a SentencePiece token

ROLES = {"bos_token": KEYS.BOS_ID, "eos_token": KEYS.EOS_ID, "unk_token": KEYS.UNK_ID, "pad_token": KEYS.PAD_ID}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
# Chat models end a turn with one of these, which files often do not declare.
_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>"),
}
PHI_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")  # after its other special tokens, Phi-3 drops whitespace


class Splitting(NamedTuple):
    """How byte-level BPE cuts text into the pieces that it merges."""

    patterns: tuple[str, ...]
    whole_pieces: bool = False  # a piece that is a token is taken as it is
    adds_bos: bool = False

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _cased_words(ending: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


def _pattern(words: str, digits: int, after_signs: str = "") -> tuple[str]:
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+",)


SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Splitting(_pattern(_WORDS, 3), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_pattern(_WORDS, 3))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_pattern(_WORDS, 1))),
    **dict.fromkeys(("gpt-2", "olmo", "phi-2"), Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting((r"\p{N}", _GPT2))),
    "tekken": Splitting(_pattern(_cased_words(""), 1, "/"), True, True),
    "gpt-4o": Splitting(_pattern(_cased_words(f"(?i:{_ENDINGS})?"), 3, "/")),
}


def _declared_id(metadata: Metadata, key: str, default: int | None = None) -> int | None:
    token = metadata.value(key, int, default)
    return token if token is not None and 0 <= token < (len(metadata.array(TOKENS, str, [])) or 2**31) else None


def special_id(metadata: Metadata, role: str) -> int | None:
    default = _SENTENCEPIECE_IDS.get(role) if metadata.get(KEYS.MODEL) == "llama" else None
    return _declared_id(metadata, ROLES[role], default)


def stop_ids(metadata: Metadata) -> tuple[int, ...]:
    """EOS first, then the other tokens that end a turn."""
    declared = [special_id(metadata, "eos_token"), *(_declared_id(metadata, key) for key in (KEYS.EOT_ID, KEYS.EOM_ID))]
    spelt = [index for index, token in enumerate(metadata.array(TOKENS, str, [])) if token in _STOPS]
    return tuple(dict.fromkeys(token for token in declared + spelt if token is not None))


def _per_token(metadata: Metadata, key: str, kind: type, default: float) -> list:
    count = len(metadata[TOKENS])
    if len(values := metadata.array(key, kind, [kind(default)] * count)) != count:
        raise CombsError(f"its key {key} has {len(values):,} entries for {count:,} tokens")
    return values


def _merges_from_scores(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token, and among equals the leftmost.

    Ranks cannot say "leftmost". Letting a longer left part go first comes to the same in the one case that real
    vocabularies have, which is runs of spaces. A file whose scores are all equal has its tokens in order of merit.
    """
    if max(map(len, vocabulary)) > MAX_PIECE:
        raise CombsError(f"it has a token that is longer than the limit of {MAX_PIECE:,} characters")
    ranks = [-score for score in scores] if len(set(scores)) > 1 else range(len(scores))
    found = [
        (ranks[index], -cut, token)
        for token, index in vocabulary.items()
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [(token[:-cut], token[-cut:]) for _, cut, token in sorted(found)]


def _sentencepiece(metadata: Metadata, vocabulary: dict[str, int], unknown: str | None) -> tokenizers.Tokenizer:
    merges = _merges_from_scores(vocabulary, _per_token(metadata, KEYS.SCORES, float, 0))
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    leads = metadata.value(KEYS.ADD_PREFIX, bool, True)  # a space before the text, and after each special token
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE)] * leads + [normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * leads)
    return backend


def _splitting(metadata: Metadata) -> Splitting:
    if (name := metadata.value(KEYS.PRE, str, None)) not in SPLITTINGS:
        problem = f"it lacks the key {KEYS.PRE}" if name is None else f"its pre-tokenizer {name[:80]!r} is unknown"
        raise CombsError(
            f"{problem}, so its text cannot be split as in training. Take the tokenizer from the original checkpoint. "
            f"The known pre-tokenizers are {', '.join(SPLITTINGS)}"
        )
    return SPLITTINGS[name]


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    splitting = _splitting(metadata)
    pairs = (merge.partition(" ") for merge in metadata.array(KEYS.MERGES, str))
    merges = [(a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_pieces))
    backend.pre_tokenizer, backend.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return backend


def _added_tokens(metadata: Metadata, types: list[int]) -> list[AddedToken]:
    """The tokens that are found in the raw text, before anything else."""
    name = metadata.value("general.name", str, "").lower()
    strips, control = "phi-3" in name or "phi3" in name, (TokenType.CONTROL, TokenType.UNKNOWN)
    return [
        AddedToken(token, special=special, normalized=False, rstrip=strips and token not in PHI_KEEPS_SPACE)
        for token, kind in zip(metadata[TOKENS], types, strict=True)
        if (special := kind in control or token in _STOPS) or kind == TokenType.USER_DEFINED
    ]


def _chat_templates(metadata: Metadata) -> dict[str, str]:
    keys = {name: KEYS.CHAT_TEMPLATE_N.format(name=name) for name in metadata.array(KEYS.CHAT_TEMPLATES, str, [])}
    keys["default"] = KEYS.CHAT_TEMPLATE
    return {name: metadata.value(key, str) for name, key in keys.items() if key in metadata}


def read_tokenizer(metadata: Metadata) -> Tokenizer:
    if not (tokens := metadata.array(TOKENS, str, [])):
        raise CombsError("it holds no tokenizer; take the tokenizer from the original checkpoint")
    types = _per_token(metadata, KEYS.TOKEN_TYPE, int, TokenType.NORMAL)
    ids = {role: index for role in ROLES if (index := special_id(metadata, role)) is not None}
    used = len(tokens)  # unused tokens at the end only pad the list to the embedding's size
    while used > max(ids.values(), default=0) + 1 and types[used - 1] == TokenType.UNUSED:
        used -= 1
    vocabulary, special = dict(zip(tokens, range(used), strict=False)), {role: tokens[ids[role]] for role in ids}
    match metadata.value(KEYS.MODEL, str):
        case "llama":
            backend, adds_bos = _sentencepiece(metadata, vocabulary, special.get("unk_token")), True
        case "gpt2":
            backend, adds_bos = _byte_level(metadata, vocabulary), _splitting(metadata).adds_bos
        case other:
            raise CombsError(f"its tokenizer model {other[:80]!r} is not implemented; the choices are llama and gpt2")
    backend.add_tokens(_added_tokens(metadata, types))
    before = ["bos_token"] * ("bos_token" in ids and metadata.value(KEYS.ADD_BOS, bool, adds_bos))
    after = ["eos_token"] * ("eos_token" in ids and metadata.value(KEYS.ADD_EOS, bool, False))
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[{"id": role, "ids": [ids[role]], "tokens": [special[role]]} for role in before + after],
    )
    return Tokenizer(backend, special, _chat_templates(metadata))
