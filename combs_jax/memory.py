"""How much memory is free, on a device or on the host."""

import contextlib
import gc
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from combs_jax.errors import CombsError
from combs_jax.tracing import is_tracing
from combs_jax.weights import format_bytes

_MEMINFO = Path("/proc/meminfo")
# A container's folder, limit and usage, and the prefix of the entries in its memory.stat: cgroup v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_ASSUMED = 8 * 2**30  # where the system tells nothing
_UNCHECKED = 2**30  # a smaller allocation is not worth the look


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _host_bytes(unknown: float, share: float, reclaimable: Sequence[str]) -> float:
    """What Linux has available, within the container's limit. Elsewhere, a `share` of all memory."""
    free = unknown
    with contextlib.suppress(AttributeError, OSError, ValueError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * share
    with contextlib.suppress(OSError, ValueError):
        free = _entry(_MEMINFO, "MemAvailable:") * 1024
    for folder, limit, usage, prefix in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            room = int(Path(folder, limit).read_text()) - int(Path(folder, usage).read_text())
            free = min(free, room + sum(_entry(Path(folder, "memory.stat"), prefix + name) for name in reclaimable))
    return max(free, 0)


def _reported(device: Any) -> int | None:
    stats = {} if device.platform == "cpu" else device.memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None


def free_bytes(device: Any) -> int:
    """What JAX can still allocate on `device` without swapping. It errs low, as suits a plan."""
    return int(_host_bytes(_ASSUMED, 0.5, ["inactive_file"])) if (free := _reported(device)) is None else free


def most_bytes(device: Any) -> float:
    """The most that JAX could still allocate on `device`. It errs high, as suits a refusal."""
    if device.platform == "cpu":  # a container also gives up the pages of files that were read lately
        return _host_bytes(math.inf, 1, ["inactive_file", "active_file"])
    return math.inf if (free := _reported(device)) is None else free


def lacking(device: Any, needed: float) -> float | None:
    """`most_bytes`, if that is less than `needed`."""
    if needed > most_bytes(device):
        gc.collect()  # a model that was dropped may still wait in a cycle
    return free if needed > (free := most_bytes(device)) else None


def sharers(devices: Sequence[Any]) -> int:
    """How many of one process's devices draw on the same memory: all that are CPUs."""
    return len(devices) if devices[0].platform == "cpu" else 1


def check_allocation(what: str, size: int, beside: Any, way_out: str) -> None:
    """Refuses `size` bytes that cannot fit on the devices of the array `beside`, however they are split."""
    if size < _UNCHECKED or is_tracing() or getattr(beside, "sharding", None) is None:
        return
    devices = list(beside.sharding.addressable_devices)
    if (free := lacking(devices[0], size * sharers(devices) / beside.sharding.num_devices)) is not None:
        raise CombsError(f"{what} would take {format_bytes(size)}, and {format_bytes(free)} is free. {way_out}")
