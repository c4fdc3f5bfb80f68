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
from combs_jax.model.taps import WEIGHTS, Taps, check_rows, explicit_attention
from combs_jax.params import Params, layer_table
from combs_jax.quant import Packed
from combs_jax.sharding.programs import by_rows, from_vocabulary
from combs_jax.spec import ArchSpec
from combs_jax.weights import Weight


def look_up(params: Params, spec: ArchSpec, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape hidden"]:
    """The scaled embeddings of valid token ids."""

    def rows_of(table: Array | Packed, ids: Array) -> Array:
        return rows.unpack() if isinstance(rows := table[ids], Packed) else rows.astype(jnp.float32)

    return from_vocabulary(rows_of, params.embed, tokens) * spec.embed_scale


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
    taps: Taps,
) -> tuple[Array, Store | None, dict[str, Array]]:
    project, seen = Projections(spec, w, dtype), dict[str, Array]()
    tap = functools.partial(taps.apply, seen)  # gives its array back, unless that name is captured or patched

    def heads(y: Array, norm: Array | None = None) -> Array:
        y = rms_norm(spec, y, norm if spec.qk_norm == "full" else None)
        return rms_norm(spec, y.reshape(*y.shape[:2], -1, spec.head_dim), norm if spec.qk_norm == "head" else None)

    def join(x: Array, branch: Array, out: str, name: str) -> Array:
        if not spec.post_norms and spec.residual_scale == 1 and name not in taps:
            return by_rows(project.one(branch, out, onto=x))
        y = rms_norm(spec, by_rows(project.one(branch, out)), w.get(f"{name}_norm"))
        return x + tap(name, spec.residual_scale * y)

    with jax.named_scope("attention"):
        q, k, v = project.many(x, ("q", "k", "v"), "attn_norm")
        q, k, v = tap("q", heads(q, w.get("q_norm"))), tap("k", heads(k, w.get("k_norm"))), tap("v", heads(v))
        attention = functools.partial(explicit_attention, tap) if WEIGHTS in taps else self_attention
        attended, store = attention(
            q, k, v, turn, store, span, Scoring(spec.score_scale, spec.attn_softcap, window), dtype
        )
        x = tap("resid_mid", join(x, tap("attn_heads", attended).reshape(*x.shape[:2], -1), "o", "attn_out"))
    with jax.named_scope("mlp"):
        x = tap("resid", join(x, tap("mlp_hidden", project.gated(x, "gate", "up", "mlp_norm")), "down", "mlp_out"))
    return x, store, seen


_recomputed_layer = jax.checkpoint(_layer, static_argnums=(0, 1, 2))


def run_and_capture(
    params: Params,
    spec: ArchSpec,
    x: Float[Array, "batch seq hidden"],
    stores: tuple[Store, ...],  # empty without a cache
    span: Span,
    rope_lengths: Int[Array, "batch #seq"],
    names: tuple[str, ...],
) -> tuple[Float[Array, "batch seq hidden"], tuple[Store, ...], dict[str, Array]]:
    """`run_layers`, and the activations that `names` ask for."""
    slots = positions = span.slots(x.shape[1])
    if span.tree is not None:
        positions = jnp.take_along_axis(span.tree.positions, slots, axis=1, mode="clip")
    ropes = dict.fromkeys(layer.rope for layer in spec.layers)
    turns = {rope: rope and rotation(rope, positions, rope_lengths) for rope in ropes}
    taps = Taps(params.patches or {}, positions, slots < (span.start + span.count)[:, None], names)
    run, written, seen = _recomputed_layer if params.remat else _layer, [], dict[str, Array]()
    x = taps.apply(seen, "embed", by_rows(x))
    for index, layer in enumerate(spec.layers):
        w = {name: params.layers[index][name] for name in layer_table(spec)}  # another spec may leave some out
        store, prefix = stores[index] if stores else None, f"layers.{index}."
        x, store, found = run(
            spec, layer.window, params.dtype, w, x, turns[layer.rope], store, span, taps.under(prefix)
        )
        written.append(store)
        seen |= {prefix + site: value for site, value in found.items()}
    return taps.apply(seen, "final", rms_norm(spec, x, params.final_norm)), tuple(written) if stores else (), seen


def run_layers(
    params: Params,
    spec: ArchSpec,
    x: Float[Array, "batch seq hidden"],
    stores: tuple[Store, ...],
    span: Span,
    rope_lengths: Int[Array, "batch #seq"],
) -> tuple[Float[Array, "batch seq hidden"], tuple[Store, ...]]:
    """The final-normed states of each row's first `span.count` tokens, and the stores with those tokens in them."""
    check_rows(params.patches, None)
    return run_and_capture(params, spec, x, stores, span, rope_lengths, ())[:2]


def head_weight(params: Params, spec: ArchSpec) -> Weight | None:
    if spec.head == "absent":
        raise CombsError(
            "this checkpoint has no output head, so it gives hidden states but no logits. If its embedding should "
            "serve as the head, use load(..., tie_embeddings=True)"
        )
    return params.embed if spec.head == "tied" else params.head


def head(params: Params, spec: ArchSpec, states: Float[Array, "*shape hidden"]) -> Float[Array, "*shape vocab"]:
    """Logits from final-normed states."""
    weights = {"head": head_weight(params, spec), "head_bias": params.head_bias if "head" in spec.biases else None}
    with jax.named_scope("head"):
        logits = (
            by_rows(Projections(spec, weights, params.dtype).one(by_rows(states), "head"), "vocab") * spec.logit_scale
        )
        return logits if spec.logit_softcap is None else jnp.tanh(logits / spec.logit_softcap) * spec.logit_softcap
