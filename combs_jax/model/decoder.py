"""The one decoder: the mathematics in the order in which it happens. The residual stream is float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from combs_jax.cache.store import Span, Store
from combs_jax.errors import CombsError
from combs_jax.kernels.attention import Scoring
from combs_jax.model.attention import self_attention
from combs_jax.model.linear import Projections
from combs_jax.model.norms import rms_norm
from combs_jax.model.rope import rotation
from combs_jax.params import Params
from combs_jax.quant import Packed
from combs_jax.spec import ArchSpec


def look_up(params: Params, spec: ArchSpec, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape hidden"]:
    """The scaled embeddings of valid token ids."""
    rows = params.embed[tokens]  # type: ignore[index]
    return (rows.unpack() if isinstance(rows, Packed) else rows.astype(jnp.float32)) * spec.embed_scale


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # layers that are alike are traced and lowered once
def _layer(
    spec: ArchSpec,
    window: int | None,
    dtype: np.dtype,
    w: dict[str, Any],
    x: Float[Array, "batch seq hidden"],
    turn: Array | None,
    store: Store | None,
    span: Span,
) -> tuple[Array, Store | None]:
    project = Projections(spec, w, dtype)

    def heads(y: Array, norm: Array | None = None) -> Array:
        y = rms_norm(spec, y, norm if spec.qk_norm == "full" else None)
        return rms_norm(spec, y.reshape(*y.shape[:2], -1, spec.head_dim), norm if spec.qk_norm == "head" else None)

    def join(x: Array, branch: Array, out: str, norm: str) -> Array:
        if not spec.post_norms and spec.residual_scale == 1:
            return project.one(branch, out, onto=x)
        return x + spec.residual_scale * rms_norm(spec, project.one(branch, out), w.get(norm))

    with jax.named_scope("attention"):
        q, k, v = project.many(x, ("q", "k", "v"), "attn_norm")
        q, k, v = heads(q, w.get("q_norm")), heads(k, w.get("k_norm")), heads(v)
        scoring = Scoring(spec.score_scale, spec.attn_softcap, window)
        attended, store = self_attention(q, k, v, turn, store, span, scoring, dtype)
        x = join(x, attended.reshape(*x.shape[:2], -1), "o", "attn_out_norm")
    with jax.named_scope("mlp"):
        x = join(x, project.gated(x, "gate", "up", "mlp_norm"), "down", "mlp_out_norm")
    return x, store


def run_layers(
    params: Params,
    spec: ArchSpec,
    x: Float[Array, "batch seq hidden"],
    stores: tuple[Store, ...],  # empty without a cache
    span: Span,
    rope_lengths: Int[Array, "batch #seq"],
) -> tuple[Float[Array, "batch seq hidden"], tuple[Store, ...]]:
    """The final-normed states of each row's first `span.count` tokens, and the stores with those tokens in them."""
    positions = span.slots(x.shape[1])
    if span.tree is not None:
        positions = jnp.take_along_axis(span.tree.positions, positions, axis=1, mode="clip")
    ropes = dict.fromkeys(layer.rope for layer in spec.layers)
    turns = {rope: rope and rotation(rope, positions, rope_lengths) for rope in ropes}
    written = []
    for index, layer in enumerate(spec.layers):
        store = stores[index] if stores else None
        x, store = _layer(spec, layer.window, params.dtype, params.layers[index], x, turns[layer.rope], store, span)
        written.append(store)
    return rms_norm(spec, x, params.final_norm), tuple(written) if stores else ()


def head(params: Params, spec: ArchSpec, states: Float[Array, "*shape hidden"]) -> Float[Array, "*shape vocab"]:
    """Logits from final-normed states."""
    if spec.head == "absent":
        raise CombsError(
            "this checkpoint has no output head, so it gives hidden states but no logits. If its embedding should "
            "serve as the head, use load(..., tie_embeddings=True)"
        )
    weights = {"head": params.embed if spec.head == "tied" else params.head, "head_bias": params.head_bias}
    with jax.named_scope("head"):
        logits = Projections(spec, weights, params.dtype).one(states, "head") * spec.logit_scale
        return logits if spec.logit_softcap is None else jnp.tanh(logits / spec.logit_softcap) * spec.logit_softcap
