"""Checking the names and tokens that the research functions take."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from combs_jax.errors import CombsError
from combs_jax.model import inputs as checks
from combs_jax.model.api import to_bucket
from combs_jax.spec import ArchSpec
from combs_jax.tracing import is_tracing


def expand(patterns: str | Iterable[str], valid: Sequence[str], what: str) -> list[str]:
    """The valid names that `patterns` give, in the order of `valid`. In a pattern, `*` stands for every layer."""
    known: dict[str, list[str]] = {}
    for name in valid:
        known[name] = [name]
        if name.startswith("layers."):
            known.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    chosen = set()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str) or pattern not in known:
            kinds = [name for name in known if "*" in name or not name.startswith("layers.")]
            last = max(int(name.split(".")[1]) for name in valid if name.startswith("layers."))
            close = "".join(f" (did you mean {name!r}?)" for name in difflib.get_close_matches(str(pattern), known, 1))
            raise CombsError(
                f"there is no {what} {pattern!r}{close}. The names are {', '.join(kinds)}, "
                f"where * is a layer from 0 to {last}, or itself for all layers"
            )
        chosen.update(known[pattern])
    return [name for name in valid if name in chosen]


def checked_inputs(spec: ArchSpec, tokens: Any, embeds: Any, mask: Any) -> tuple[Any, Any]:
    """Ids or embeddings and their boolean mask. In an ordinary call, their values are checked too."""
    inputs, mask = checks.model_inputs(spec, tokens, embeds, mask, ("batch", "seq"))
    if is_tracing():
        return inputs, jnp.ones(inputs.shape[:2], bool) if mask is None else mask != 0
    mask = checks.host_mask(mask, inputs.shape[:2])
    if embeds is None:
        inputs = np.asarray(inputs)
        checks.check_real_ids(inputs, mask, spec)
    return inputs, mask


def bucketed(*arrays: Any) -> tuple[Any, ...]:
    """In an ordinary call, `[batch, seq, ...]` arrays padded with zeros to the length at which they run."""
    return arrays if is_tracing() else tuple(map(to_bucket, arrays))
