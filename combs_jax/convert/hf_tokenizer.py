"""The tokenizer files of a Hugging Face checkpoint."""

from typing import Any

import tokenizers

from combs_jax.convert.sources import Folder, read_text
from combs_jax.errors import CombsError
from combs_jax.text import Tokenizer


def _template(folder: Folder, config: dict[str, Any]) -> dict[str, str]:
    """The chat templates by name, from the first of the three places that has one."""
    if path := folder.find("chat_template.jinja"):
        named = folder.find("additional_chat_templates/tool_use.jinja")
        return {"default": read_text(path)} | ({"tool_use": read_text(named)} if named else {})
    stored = config.get("chat_template") or (folder.json("chat_template.json") or {}).get("chat_template")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if stored else {}


def read_tokenizer(folder: Folder) -> Tokenizer:
    if (path := folder.find("tokenizer.json")) is None:
        raise CombsError(
            f"{folder.name} has no tokenizer.json. If it has a tokenizer.model, load that with transformers' "
            "AutoTokenizer and call save_pretrained"
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CombsError(f"{path} is not a valid tokenizer: {error}") from error
    config = folder.json("tokenizer_config.json") or {}
    listed = config if "added_tokens_decoder" in config else (folder.json("special_tokens_map.json") or {}) | config
    spellings = {key: value.get("content") if isinstance(value, dict) else value for key, value in listed.items()}
    special = {key: value for key, value in spellings.items() if key.endswith("_token") and isinstance(value, str)}
    return Tokenizer(backend, special, _template(folder, config))
