"""The immutable KV cache: storage and positions."""

from combs_jax.cache.edit import repeat_rows, reset, rewind, select_rows
from combs_jax.cache.state import Cache, Usage, init_cache
from combs_jax.cache.store import Span, Store, Tree

__all__ = ["Cache", "Span", "Store", "Tree", "Usage", "init_cache", "repeat_rows", "reset", "rewind", "select_rows"]
