"""Finds the cores and memory that this process may use."""

import os
import re
import resource
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
# Every batch asks for the cores, and a quota seldom changes, so it is read no more often than this.
_QUOTA_SECONDS = 10


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_cpu_quotas(_ROOT, time.monotonic() // _QUOTA_SECONDS)])


def threads(workers: int) -> int:
    """Return the most threads that a caller's `workers` allows, where -1 stands for every core."""
    return cores() if workers < 0 else workers


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for group in _control_groups(_ROOT, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
        # Version 1 also tells of the limits of ancestors that a container cannot see.
        limits += map(int, re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat")))
    return min(limit for limit in limits if limit > 0)


@lru_cache(maxsize=1)
def _cpu_quotas(root: Path, moment: float) -> list[int]:
    """Return each quota that applies, rounded up to whole cores. A new `moment` has them read again."""
    quotas = []
    for group in _control_groups(root, "cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                quotas.append(-(-quota // period))
    return quotas


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups and their ancestors, in version 2 and in version 1."""
    memberships = re.findall(r"^\d+:([^:\n]*):(.*)$", _read(root / "proc/self/cgroup"), re.MULTILINE)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _read(root / "proc/self/mountinfo"), re.MULTILINE
    )
    for controllers, path in memberships:
        for top, mount_point, kind, options in mounts:
            in_version_1 = controller in controllers.split(",") and controller in options.split(",")
            if not controllers if kind == "cgroup2" else in_version_1:
                # A container may mount only the part of the hierarchy from `top` down.
                own, top = PurePosixPath(path), _unescaped(top)
                if own.is_relative_to(top) and ".." not in (below := own.relative_to(top)).parts:
                    mounted = root / _unescaped(mount_point).lstrip("/")
                    yield from (mounted / group for group in (below, *below.parents))


def _unescaped(path: str) -> str:
    """Undo the octal escapes that `mountinfo` has for spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _numbers(*files: Path) -> list[int]:
    """Return the numbers in the files. That leaves out "max" and -1, which mean that there is no limit."""
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    """Return a file's text, or none where the system lacks the file or hides it."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
