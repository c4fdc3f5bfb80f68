"""How much memory is free, on a device or on the host."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# A container's limit, its usage, and the entry of memory.stat that counts reclaimable file pages: cgroup v2, then v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_ASSUMED = 8 * 2**30  # where the system tells nothing


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def free_host_bytes() -> int:
    """What this process can still take without swapping, within its container's limit."""
    free = _ASSUMED
    with contextlib.suppress(AttributeError, OSError, ValueError):  # half of all, unless Linux says more below
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with contextlib.suppress(OSError, ValueError):
        free = _entry(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for folder, limit, usage, reclaimable in _CGROUPS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or the limit is "max"
            room = int(Path(folder, limit).read_text()) - int(Path(folder, usage).read_text())
            free = min(free, room + _entry(Path(folder, "memory.stat"), reclaimable))
    return max(free, 0)


def free_bytes(device: Any) -> int:
    """What JAX can still allocate on `device`. For a CPU device, that is the host's free memory."""
    stats = None if device.platform == "cpu" else device.memory_stats()
    if not stats or "bytes_limit" not in stats:
        return free_host_bytes()
    return stats["bytes_limit"] - stats["bytes_in_use"]


def sharers(devices: Sequence[Any]) -> int:
    """How many of one process's devices draw on the same memory: all that are CPUs."""
    return len(devices) if devices[0].platform == "cpu" else 1
