"""What this computer has."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

BYTES_PER_COMPILER = 1_500_000_000
CONTROL_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}
"""By a line's controllers, for versions 2 and 1: the folder, the limit's file, and the figure for memory in use."""


def _proc_field(file: str, name: str) -> str | None:
    """From Linux's /proc; None elsewhere."""
    with suppress(OSError), Path("/proc", file).open(encoding="utf-8") as lines:
        for line in lines:
            if found := re.match(rf"(?:{name})\s*:\s*(.*)", line):
                return found[1]
    return None


def processor_features() -> str:
    """Differs between processors that cannot run each other's native builds."""
    flags = _proc_field("cpuinfo", "flags|Features")
    if flags is None:
        return f"{platform.machine()} {platform.processor()}"
    # A kernel update can change the other flags, and should not cost a build.
    return " ".join(sorted(re.findall(r"\b(?:sse|ssse|avx|amx|fma|f16c|bmi|gfni|asimd|sve|sme|i8mm|bf16)\w*", flags)))


def _room_in_control_groups() -> Iterator[int]:
    """What each Linux control group around this process has left. File cache counts as left, as it gives way."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, name = line.split(":", 2)
            if layout := CONTROL_GROUPS.get(controllers):
                root, limit_file, used_key = layout
                group = Path(name.lstrip("/"))
                for folder in (Path(root, part) for part in (group, *group.parents)):
                    with suppress(OSError, ValueError):
                        used = re.search(rf"^{used_key} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                        yield int((folder / limit_file).read_text()) - (int(used[1]) if used else 0)


def available_memory() -> int:
    if kilobytes := _proc_field("meminfo", "MemAvailable"):
        return max(0, min([int(kilobytes.split()[0]) * 1024, *_room_in_control_groups()]))
    import psutil

    return int(psutil.virtual_memory().available)


def compile_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, available_memory() // BYTES_PER_COMPILER))
