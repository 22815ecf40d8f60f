"""Finds the limits that Linux's control groups put on this process's memory, as Slurm, systemd and containers do."""

from dataclasses import dataclass
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


@dataclass
class Layout:
    """What a version of cgroups calls things."""

    folder: str  # under MOUNT
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]  # in memory.stat


V1 = Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
V2 = Layout("", "memory.max", "memory.current", ("active_file", "inactive_file"))


@dataclass
class Limit:
    """The bytes that a group of processes may hold, and those that it holds now."""

    allowed: int
    used: int  # without cached files, which the kernel drops before it kills anything


def memory_limits() -> list[Limit]:
    """Returns the limits of this process's group and of every group above it. All of them hold."""
    limits = []
    for line in read_or_empty(MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):  # version 2 names none
            continue
        layout = V1 if controllers else V2
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):  # a container may see its own group as the topmost
            limit = read_limit(MOUNT / layout.folder / group, layout)
            if limit:
                limits.append(limit)
    return limits


def read_limit(folder: Path, layout: Layout) -> Limit | None:
    allowed = read_or_empty(folder / layout.limit_file)
    if not allowed.isdigit():  # it is missing, or "max"
        return None
    used = int(read_or_empty(folder / layout.usage_file) or 0)
    for line in read_or_empty(folder / "memory.stat").splitlines():
        key, _, value = line.partition(" ")
        if key in layout.cache_keys:
            used -= int(value)
    return Limit(int(allowed), used)


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape").strip()
    except OSError:
        return ""
