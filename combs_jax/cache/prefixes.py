"""When two sequences can share cached keys."""

from collections.abc import Iterable

import numpy as np

from combs_jax.spec import Rope


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    """How many tokens two sequences start with alike."""
    size = min(len(a), len(b))
    differ = a[:size] != b[:size]
    return first if size and differ[first := int(differ.argmax())] else size


def frequency_class(ropes: Iterable[Rope], length: int) -> int:
    """Equal for two lengths at which these RoPEs rotate alike. Positive where it holds for this one length alone."""
    stretched = [rope for rope in ropes if length > rope.original_length]
    return length if any(rope.kind == "dynamic" for rope in stretched) else -len(stretched)
