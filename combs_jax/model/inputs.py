"""Checking what users pass to the model functions."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from combs_jax.cache.state import Cache, check_usable
from combs_jax.errors import CombsError
from combs_jax.params import Params
from combs_jax.spec import ArchSpec


def pad(rows: Sequence[Sequence[int]]) -> tuple[Int[np.ndarray, "batch seq"], Bool[np.ndarray, "batch seq"]]:
    """`(tokens, mask)` from id lists of different lengths, padded on the right."""
    arrays = [token_array(row, ("seq",), f"row {index}") for index, row in enumerate(rows)]
    lengths = np.array([len(row) for row in arrays], np.int32)
    mask = np.arange(lengths.max(initial=1))[None] < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    if arrays:
        tokens[mask] = np.concatenate(arrays)
    return tokens, mask


def _array(value: Any, name: str) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise CombsError(f"the rows of {name} differ in length; use `tokens, mask = combs_jax.pad(rows)`") from None


def token_array(tokens: Any, axes: tuple[str, ...] | None, name: str = "tokens") -> Any:
    """Token ids as an int32 array with the given axes. It stays where it is, on the host or the device."""
    tokens = _array(tokens, name)
    if tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer):
        hint = "; encode text with the tokenizer first" if tokens.dtype.kind in "US" else ""
        raise CombsError(f"{name} must be integer token ids, not {tokens.dtype}{hint}")
    if axes is not None and tokens.ndim != len(axes):
        hint = "; wrap one sequence in a list" if tokens.ndim == 1 else ""
        raise CombsError(f"{name} must have the shape [{', '.join(axes)}], not {list(tokens.shape)}{hint}")
    if tokens.dtype == np.int32:
        return tokens
    if tokens.size and tokens.dtype.itemsize > 4:  # so that a huge id cannot wrap around into the vocabulary
        tokens = tokens.clip(max(-(2**31), np.iinfo(tokens.dtype).min), 2**31 - 1)
    return tokens.astype(np.int32)


def outside_vocabulary(tokens: Any, spec: ArchSpec) -> Any:
    return (tokens < 0) | (tokens >= spec.vocab_size)


def check_ids(tokens: np.ndarray, spec: ArchSpec, name: str = "tokens") -> None:
    if (bad := outside_vocabulary(tokens, spec)).any():
        where = np.argwhere(bad)[0].tolist()
        raise CombsError(
            f"token id {tokens[tuple(where)]} at {name}{where} is outside this model's vocabulary, 0 to "
            f"{spec.vocab_size - 1}. Is the tokenizer the model's own?"
        )


def check_real_ids(tokens: Any, mask: np.ndarray, spec: ArchSpec) -> None:
    """`check_ids`, but padding may hold any id."""
    check_ids(np.where(mask, np.asarray(tokens).reshape(mask.shape), 0), spec)


def float_array(values: Any, axes: tuple[str, ...] | None, spec: ArchSpec, name: str) -> Any:
    """Floats whose last axis is the model's hidden size."""
    values = _array(values, name)
    shaped = values.shape[-1:] == (spec.hidden_size,) and (axes is None or values.ndim == len(axes) + 1)
    if not shaped or not jnp.issubdtype(values.dtype, jnp.floating):
        wanted = ", ".join([*(axes or ["..."]), str(spec.hidden_size)])
        raise CombsError(f"{name} must be floats of shape [{wanted}], not {values.dtype} of shape {list(values.shape)}")
    return values


def model_inputs(spec: ArchSpec, tokens: Any, embeds: Any, mask: Any, axes: tuple[str, ...]) -> tuple[Any, Any]:
    """Ids with these axes, or embeddings with one more, and their mask if there is one."""
    if (tokens is None) == (embeds is None):
        raise CombsError("pass either tokens, or embeds= with tokens=None")
    inputs = token_array(tokens, axes) if embeds is None else float_array(embeds, axes, spec, "embeds")
    shape = inputs.shape[: len(axes)]
    if 0 in shape:
        raise CombsError(f"the input is empty: its shape is {list(inputs.shape)}. Pass at least one token")
    if mask is not None and (mask := _array(mask, "mask")).shape != shape:
        raise CombsError(f"mask must cover just these tokens, with the shape {list(shape)}, not {list(mask.shape)}")
    return inputs, mask


def host_mask(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    mask = np.asarray(mask)
    if mask.dtype != bool and not ((mask == 0) | (mask == 1)).all():
        raise CombsError("mask must hold 1 for real tokens and 0 for padding; it is not an additive bias")
    return mask.astype(bool).reshape(shape)


def check_cache(cache: Cache, params: Params, spec: ArchSpec, batch: int) -> None:
    check_usable(cache)
    if cache.batch != batch:
        raise CombsError(f"the cache has {cache.batch} rows and the input has {batch}; make it with batch={batch}")
    if cache.spec is spec or cache.spec == spec:
        return
    if cache.spec != params.spec or len(spec.layers) != len(cache.layers):
        raise CombsError("this cache was made for another model; make one with init_cache(params, ...)")
    for store, made_for, layer in zip(cache.layers, cache.spec.layers, spec.layers, strict=True):
        same_heads = (cache.spec.num_kv_heads, cache.spec.head_dim) == (spec.num_kv_heads, spec.head_dim)
        if not same_heads or (store.layout == "ring" and made_for.window != layer.window):
            raise CombsError("this cache was made for other heads or windows; use init_cache(..., spec=spec)")
