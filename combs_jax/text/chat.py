"""Chat templates, rendered in Jinja's sandbox with the settings and helpers that templates are written for."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from combs_jax.errors import CombsError


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise jinja2.sandbox.SecurityError(f"it reaches for {type(obj).__name__}.{attribute}, which is not allowed")


def _refuse(message: str) -> NoReturn:
    raise CombsError(f"the chat template refuses these messages: {message}")


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(template)


def _plain(value: Any) -> Any:
    """JSON's types alone: the sandbox cannot know which methods of an image or an array write files."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, str):
        return str.__str__(value)
    return value if value is None or isinstance(value, int | float) else f"<{type(value).__name__}>"


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render(_plain(variables))
    except CombsError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise CombsError(f"the chat template failed: {error}") from error
