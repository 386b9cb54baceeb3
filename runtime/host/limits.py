"""The processors and memory that this process may use, within a container's limits."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

BYTES_PER_COMPILER = 1_500_000_000
MACOS_SHARE = 2 / 3
OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _proc_field(file: str, name: str) -> str | None:
    """A field of a file in Linux's /proc, or None on other systems."""
    with suppress(OSError), Path("/proc", file).open(encoding="utf-8") as lines:
        for line in lines:
            if found := re.match(rf"(?:{name})\s*:\s*(.*)", line):
                return found[1]
    return None


def processor_features() -> str:
    """The instruction sets, as text that differs between processors that cannot run each other's builds."""
    flags = _proc_field("cpuinfo", "flags|Features")
    if flags is None:
        return f"{platform.machine()} {platform.processor()}"
    # A kernel update can change the other flags, and should not cost a build.
    return " ".join(sorted(re.findall(r"\b(?:sse|ssse|avx|amx|fma|f16c|bmi|gfni|asimd|sve|sme|i8mm|bf16)\w*", flags)))


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control groups: those of version 2, and this controller's of version 1."""
    with suppress(OSError):
        for line in OWN_GROUPS.read_text(encoding="utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (GROUPS / controllers / part for part in (group, *group.parents))


def _room_in_control_groups() -> Iterator[int]:
    """The bytes left under each control group's limit. The file cache counts as free, since the system can drop it."""
    for folder in _control_groups("memory"):
        for limit_file, used_key in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                used = re.search(rf"^{used_key} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                yield int((folder / limit_file).read_text()) - (int(used[1]) if used else 0)


def processor_quota() -> float:
    """How many processors' worth of time a container allows."""
    quotas = [math.inf]
    for folder in _control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" is no limit
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def allowed_processors() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_memory() -> int:
    if kilobytes := _proc_field("meminfo", "MemAvailable"):
        return max(0, min([int(kilobytes.split()[0]) * 1024, *_room_in_control_groups()]))
    import psutil

    return int(psutil.virtual_memory().available)


def obtainable_memory() -> int:
    """macOS keeps little memory free, and compresses other programs' when more is asked for."""
    if sys.platform == "darwin":
        import psutil

        return max(available_memory(), int(MACOS_SHARE * psutil.virtual_memory().total))
    return available_memory()


def compile_jobs() -> int:
    return max(
        1, math.ceil(min(len(allowed_processors()), processor_quota(), available_memory() // BYTES_PER_COMPILER))
    )
