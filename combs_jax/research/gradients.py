"""The next-token loss, and trading time for memory in the backward pass."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from combs_jax.errors import CombsError
from combs_jax.model.logprobs import token_logprobs
from combs_jax.model.step import step
from combs_jax.params import Params, resolve_spec
from combs_jax.research.arguments import bucketed, checked_inputs
from combs_jax.sharding.programs import program
from combs_jax.spec import ArchSpec
from combs_jax.tracing import is_tracing


def remat(params: Params, enabled: bool = True) -> Params:
    """Params whose backward pass keeps only each layer's input, and computes the layer again."""
    resolve_spec(params)
    return dataclasses.replace(params, remat=bool(enabled))


@program(static_argnums=1)
def _loss(params: Params, spec: ArchSpec, tokens: Array, mask: Array, weights: Array) -> Array:
    states, _ = step(params, tokens, mask, None, spec=spec, output="hidden")
    # At a padded column `step` repeats the state of the last real token, which is the one that predicts the next.
    counted = mask[:, 1:] & (lax.cummax(mask.astype(jnp.int32), axis=1)[:, :-1] > 0)
    weights, targets = jnp.where(counted, weights[:, 1:], 0), jnp.where(counted, tokens[:, 1:], 0)
    logprobs, _ = token_logprobs(params, spec, states[:, :-1].reshape(-1, spec.hidden_size), targets.reshape(-1))
    total = weights.sum()
    return -(logprobs * weights.reshape(-1)).sum() / jnp.where(total == 0, 1, total)


def loss(
    params: Params, tokens: Any, *, mask: Any = None, weights: Any = None, spec: ArchSpec | None = None
) -> Float[Array, ""]:
    """The mean cross-entropy, in nats, of each real token of `[batch, seq]` given those before it.

    `weights`, of the same shape, says how much predicting each token counts: 0 for a prompt, 1 for its answer.
    """
    spec = resolve_spec(params, spec)
    tokens, mask = checked_inputs(spec, tokens, None, mask)
    xp = jnp if is_tracing() else np
    weights = xp.asarray(mask if weights is None else weights, np.float32)
    if weights.shape != mask.shape:
        raise CombsError(f"weights must have the tokens' shape, {list(mask.shape)}, not {list(weights.shape)}")
    if not is_tracing() and not (np.isfinite(weights) & (weights >= 0)).all():
        raise CombsError("weights must be finite and not negative; give 0 to a token that should not count")
    if mask.shape[1] < 2 or (not is_tracing() and not weights[mask & (mask.cumsum(1) > 1)].any()):
        raise CombsError("there is nothing to predict: a row needs a second real token, with a weight above 0")
    return _loss(params, spec, *bucketed(tokens, mask, weights))
