"""The cores and memory that this process may use, inside the limits of a container, a service or a batch job."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from model_runner.settings import StartupError

CGROUP, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def allowed_cores() -> int:
    """Physical cores: a second thread on one adds no multipliers and no bandwidth."""
    process = psutil.Process()
    threads = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(psutil.cpu_count() or 1)
    cores = min(len(threads), psutil.cpu_count(logical=False) or len(threads))
    # Version 2 of cgroups, then version 1.
    quotas = [_words(group / "cpu.max") for group in _cgroups("")]
    quotas += [_words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us") for group in _cgroups("cpu")]
    for quota, period in filter(None, quotas):
        if quota not in ("max", "-1"):
            cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def memory() -> tuple[int, int]:
    """Total and available bytes."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    # What else is charged to a cgroup is mostly file cache.
    for controller, limit_file, used_name in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for group in _cgroups(controller):
            match _words(group / limit_file), _words(group / "memory.stat"):
                case [limit], stat if limit != "max":
                    used = int(stat[stat.index(used_name) + 1]) if used_name in stat else 0
                    total, available = min(total, int(limit)), min(available, int(limit) - used)
    return total, available


def require_memory(needed: int, purpose: str) -> None:
    _, available = memory()
    if needed > available:
        raise StartupError(
            f"too little memory: {purpose} need {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB is free"
        )


@contextmanager
def reusing_memory() -> Iterator[None]:
    """For loading weights. glibc would take fresh pages for each large tensor, which is slower than reading it.

    Afterwards it gives back the holes in its heap, hundreds of megabytes of them.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # glibc no longer adjusts its thresholds, so they get the values at which it would have stopped.
        for option, value in (M_MMAP_MAX, 65536), (M_MMAP_THRESHOLD, 32 << 20), (M_TRIM_THRESHOLD, 64 << 20):
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def pool_bytes(asked: bool) -> int:
    """By default a KV pool gets at most a quarter of memory, since cached prefixes fill it in the end."""
    total, available = memory()
    return int(available * 0.9) if asked else min(total // 4, available // 2)


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and all above it, since any may set a limit. Version 2 names no controller."""
    memberships = (line.split(":", 2) for line in _words(MEMBERSHIPS) if line.count(":") >= 2)
    own = Path(next((path for _, names, path in memberships if controller in names.split(",")), "").lstrip("/"))
    return [CGROUP / controller / group for group in (own, *own.parents)]


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
