"""How much memory the host, or the container on it, has left."""

from __future__ import annotations

import math
import re
from pathlib import Path

# The folder, the limit's file, the usage's file, and how the lines of memory.stat begin.
_CGROUP_2 = "/sys/fs/cgroup", "memory.max", "memory.current", ""
_CGROUP_1 = "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_LARGEST_MARGIN = 4e9


def total_host_bytes() -> float:
    """Infinite where the system does not say."""
    return min([_meminfo("MemTotal"), *(limit for limit, _ in _container_limits())])


def available_host_bytes() -> float:
    """Infinite where the system does not say."""
    return min([_meminfo("MemAvailable"), *(limit - used for limit, used in _container_limits())])


def require_host_memory(size: float) -> None:
    """Raises MemoryError unless these bytes fit with a margin. Linux would kill the process instead of refusing."""
    if size <= 0:
        return
    spare = available_host_bytes() - min(total_host_bytes() / 20, _LARGEST_MARGIN)
    if size > spare:
        raise MemoryError(f"it needs {size / 1e9:.3g} GB more, and only {max(spare, 0) / 1e9:.3g} GB are available")


def _meminfo(name: str) -> float:
    return 1024 * _number(rf"{name}:\s*(\d+) kB", Path("/proc/meminfo"), math.inf)


def _container_limits() -> list[tuple[float, float]]:
    """The limit and the use of this process's control group, and of each one around it."""
    limits = []
    for controller, own in re.findall(r"^\d+:(memory|):/(.*)$", _text(Path("/proc/self/cgroup")), re.MULTILINE):
        root, limit_file, usage_file, prefix = _CGROUP_1 if controller else _CGROUP_2
        for group in Path(own), *Path(own).parents:
            folder = Path(root) / group
            limit = _number(r"(\d+)", folder / limit_file, math.inf)
            used = _number(r"(\d+)", folder / usage_file, 0)
            for cache in "active_file", "inactive_file":  # which the kernel frees before it kills anything
                used -= _number(rf"^{prefix}{cache} (\d+)", folder / "memory.stat", 0)
            limits.append((limit, used))
    return limits


def _number(pattern: str, file: Path, default: float) -> float:
    found = re.search(pattern, _text(file), re.MULTILINE)
    return int(found[1]) if found else default


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
