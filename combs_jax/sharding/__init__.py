"""Running on a mesh of devices: where weights, caches and activations lie."""

from combs_jax.sharding.weights import shard

__all__ = ["shard"]
