"""Telling an ordinary call, which can raise, from one under the caller's jit, vmap or grad, which cannot."""

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    return get_opaque_trace_state() != _UNTRACED
