"""Refusing a model whose weights cannot fit, with what would."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from combs_jax import memory
from combs_jax.errors import CombsError
from combs_jax.params import weight_table
from combs_jax.quant import Packed
from combs_jax.quantization import matrix_kinds
from combs_jax.spec import ArchSpec
from combs_jax.weights import format_bytes, nbytes

MIXES = ("q8_0", "q4_k_m")  # the quantized files to suggest, best first


def abstract_weights(spec: ArchSpec, dtype: DTypeLike, kinds: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The shapes and dtypes of a model's weights, with those in `kinds` packed."""
    return {
        path: Packed.abstract(kinds[path], shape) if kinds and path in kinds else jax.ShapeDtypeStruct(shape, dtype)
        for path, (shape, _) in weight_table(spec).items()
    }


def model_bytes(spec: ArchSpec, dtype: DTypeLike, kinds: Mapping[str, str] | None = None) -> int:
    return nbytes(abstract_weights(spec, dtype, kinds))


def _ways_out(
    spec: ArchSpec, needed: int, free: float, device: Any, kinds: Mapping[str, str], share: Fraction
) -> list[str]:
    sizes = {'dtype="bfloat16"': model_bytes(spec, jnp.bfloat16)}
    if kinds:
        sizes['packed=True with dtype="bfloat16"'] = model_bytes(spec, jnp.bfloat16, kinds)
    sizes |= {f"a {mix.upper()} GGUF file": model_bytes(spec, jnp.bfloat16, matrix_kinds(spec, mix)) for mix in MIXES}
    ways = [f"{name} ({format_bytes(size)})" for name, size in sizes.items() if size * share <= free]
    if device.platform == "cpu":
        return [*ways, "a machine with more memory"]
    stats = device.memory_stats()
    if needed * share <= stats["bytes_limit"]:
        ways.append(f"deleting arrays, such as an earlier model, that hold {format_bytes(stats['bytes_in_use'])} there")
    elif device.platform == "gpu" and needed * share <= stats["bytes_limit"] * 0.95 / 0.75:
        ways.append("XLA_PYTHON_CLIENT_MEM_FRACTION=0.95, if JAX has only its default 75% of the GPU")
    devices = max(math.floor(1 / share) + 1, math.ceil(needed / stats["bytes_limit"]))
    return [*ways, f"a mesh= of at least {devices} such devices along 'model'"]


def check_room(
    spec: ArchSpec,
    needed: int,
    device: Any,
    *,
    least: int | None = None,
    kinds: Mapping[str, str] | None = None,
    share: Fraction = Fraction(1),
) -> None:
    """Refuses weights of `needed` bytes if `device` has no room for its `share` of them.

    Where `needed` is an estimate, the bound `least` decides. `kinds` are the source's packed weights.
    """
    least = int(share * (needed if least is None else least))
    if (free := memory.lacking(device, least)) is not None:
        place = "this machine's memory" if device.platform == "cpu" else f"{device} ({device.device_kind})"
        part = f" ({format_bytes(int(needed * share))} here, on this mesh)" * (share != 1)
        raise CombsError(
            f"the model does not fit: its weights need {format_bytes(needed)}{part}, and {format_bytes(free)} is free "
            f"in {place}. What would fit: {'; '.join(_ways_out(spec, needed, free, device, kinds or {}, share))}"
        )
