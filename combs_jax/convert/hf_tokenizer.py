"""A Hugging Face checkpoint's tokenizer files. The pipeline is tokenizer.json's, whatever class the config names."""

from pathlib import Path
from typing import Any

import tokenizers

from combs_jax.convert.sources import Folder, read_text, write_json
from combs_jax.errors import CombsError
from combs_jax.text import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _templates(folder: Folder, config: dict[str, Any]) -> dict[str, str]:
    """The chat templates by name, from the first of the three places that has one."""
    if path := folder.find("chat_template.jinja"):
        named = folder.find("additional_chat_templates/tool_use.jinja")
        return {"default": read_text(path)} | ({"tool_use": read_text(named)} if named else {})
    stored = config.get("chat_template") or (folder.json("chat_template.json") or {}).get("chat_template")
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored} if stored else {}
    if not all(isinstance(template, str) for template in templates.values()):
        raise TypeError("chat_template is not text")
    return templates


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Spellings by role, such as "bos_token"."""
    extra = config.get("extra_special_tokens")
    roles = {key: value for key, value in config.items() if key.endswith("_token")}
    spellings = {key: _spelling(value) for key, value in (roles | (extra if isinstance(extra, dict) else {})).items()}
    return {key: value for key, value in spellings.items() if isinstance(value, str) and value}


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Fine-tunes often list a new token, or change how one is matched, in the config alone."""
    known, changed = backend.get_added_tokens_decoder(), []
    for index, entry in sorted((int(key), entry) for key, entry in (config.get("added_tokens_decoder") or {}).items()):
        token = tokenizers.AddedToken(entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry})
        if repr(token) != repr(known.get(index)):
            changed.append(token)
    if changed:
        backend.add_tokens(changed)
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    listed = [*_special_tokens(config).values(), *map(_spelling, extra if isinstance(extra, list) else [])]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    if missing := [spelling for spelling in listed if spelling not in added]:
        backend.add_special_tokens(missing)


def read_tokenizer(folder: Folder) -> Tokenizer:
    if (path := folder.find("tokenizer.json")) is None:
        raise folder.lacks(
            "tokenizer.json",
            ". If it has a tokenizer.model, load that with transformers' AutoTokenizer and call save_pretrained",
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CombsError(f"{path} is not a valid tokenizer: {error}") from error
    config = folder.json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in config:
        config |= folder.json("special_tokens_map.json") or {}
    try:
        _add_listed_tokens(backend, config)
        return Tokenizer(backend, _special_tokens(config), _templates(folder, config))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CombsError(f"the tokenizer's config in {folder.name} is malformed: {error!r}") from error


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Writes into an existing folder the files that `read_tokenizer` and transformers read."""
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # any other makes transformers build a pipeline of its own
        "clean_up_tokenization_spaces": False,
        **tokenizer.special_tokens,
    }
    if list(tokenizer.chat_templates) == ["default"]:
        (folder / "chat_template.jinja").write_text(tokenizer.chat_templates["default"], "utf-8", newline="")
    elif tokenizer.chat_templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in tokenizer.chat_templates.items()]
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), "utf-8")
    write_json(folder / "tokenizer_config.json", config)
