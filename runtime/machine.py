"""What this computer has."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

BYTES_PER_COMPILER = 1_500_000_000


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


def compile_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    available = _proc_field("meminfo", "MemAvailable")
    return max(1, min(cores, int(available.split()[0]) * 1024 // BYTES_PER_COMPILER)) if available else cores
