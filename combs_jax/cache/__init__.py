"""The immutable KV cache: storage and positions."""

from combs_jax.cache.state import Cache, init_cache
from combs_jax.cache.store import Span, Store, Tree

__all__ = ["Cache", "Span", "Store", "Tree", "init_cache"]
