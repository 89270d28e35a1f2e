"""How much memory a run may take on this machine."""

import math
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

MEMBERSHIP, HIERARCHY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By cgroup version: the folder, the limit, the use, and the statistic for cached files, which can be dropped.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated, within any limit of a container or a scheduler."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups()]), 0)


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def in_bytes(size: float) -> str:
    return with_prefix(size, "B")


def with_prefix(amount: float | None, unit: str = "") -> str:
    """Three digits and a decimal prefix, as in 1.23 GB."""
    if amount is None or math.isnan(amount):
        return "-"
    power = min((len(f"{float(f'{amount:.3g}'):.0f}") - 1) // 3, 6)
    return f"{amount / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}".strip()


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be set on this process's group or on any above it."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        top, limit, used, cached = CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (HIERARCHY / top / level for level in (own, *own.parents)):
            try:
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
            yield room + sum(int(stats.get(name, 0)) for name in cached)
