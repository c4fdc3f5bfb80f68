"""The decoder, and the pure functions that run it."""

from combs_jax.model.api import decode, embed, forward, hidden_states, prefill, unembed
from combs_jax.model.inputs import pad

__all__ = ["decode", "embed", "forward", "hidden_states", "pad", "prefill", "unembed"]
