import jax
from jax.sharding import AxisType

from combs_jax.params import ModelInfo
from tests.support import tiny_params


def mesh(kind="Explicit", **sizes):
    types = (getattr(AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=jax.devices("cpu"))


def model(**changes):
    """Sizes that divide among 4 devices, in whole packed blocks."""
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_heads": 8, "num_kv_heads": 4}
    info = ModelInfo(bos_id=1, eos_ids=(2,), context_length=2048)
    return tiny_params(info=info, head_dim=16, **sizes | changes)
