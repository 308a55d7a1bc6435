"""The cores and memory that this process may use, inside a container's limits."""

import ctypes
import math
from contextlib import suppress
from pathlib import Path

import psutil

from model_runner.settings import StartupError

CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> int:
    """Physical cores: a second thread on one adds no multipliers and no bandwidth."""
    process = psutil.Process()
    threads = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
    cores = min(len(threads), psutil.cpu_count(logical=False) or len(threads))
    match _control("cpu.max") or _control("cpu/cpu.cfs_quota_us") + _control("cpu/cpu.cfs_period_us"):
        case [quota, period] if quota not in ("max", "-1"):
            return max(1, min(cores, math.floor(int(quota) / int(period))))
    return cores


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    machine = psutil.virtual_memory()
    # Version 2 of cgroups, then version 1. What else is charged to a container is mostly file cache.
    for limit_file, stat_file, used_name in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        match _control(limit_file), _control(stat_file):
            case [limit], stat if limit != "max":
                used = int(stat[stat.index(used_name) + 1]) if used_name in stat else 0
                return min(machine.total, int(limit)), min(machine.available, int(limit) - used)
    return machine.total, machine.available


def require_memory(needed: int, purpose: str) -> None:
    _, available = memory()
    if needed > available:
        raise StartupError(
            f"too little memory: {purpose} need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB is free"
        )


def return_freed_memory() -> None:
    """glibc keeps the holes that loading leaves in its heap, hundreds of megabytes of them, until asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def pool_bytes(asked: bool) -> int:
    """By default a KV pool gets at most a quarter of memory, since cached prefixes fill it in the end."""
    total, available = memory()
    return int(available * 0.9) if asked else min(total // 4, available // 2)


def _control(name: str) -> list[str]:
    path = CGROUP / name
    return path.read_text().split() if path.exists() else []
