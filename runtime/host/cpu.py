"""The cores to compute with, and what kind of processor they belong to."""

import math
import os
import platform
import re
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dspark.runtime.host.limits import allowed_processors, processor_features, processor_quota

SLOW_SHARE = 0.6
"""An Arm core with less than this share of the largest capacity is an efficiency core."""


class Cores(NamedTuple):
    """Counts of physical cores."""

    fast: int
    total: int
    """With the efficiency cores. Only our engine gains from those, as stock waits for its slowest thread."""


def usable_cores() -> Cores:
    """Those that this process may use, within its container's limit."""
    found = Cores(0, 0)
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            found = _macos_cores()
        elif sys.platform == "win32":
            found = windows_cores(_windows_core_records())
        else:
            found = linux_cores(allowed_processors(), Path("/sys/devices"))
    quota = processor_quota()
    return Cores(*(max(1, math.floor(min(count or os.cpu_count() or 1, quota))) for count in found))


def default_threads() -> int:
    """For a program that keeps to one number of threads."""
    return usable_cores().fast


def has_our_kernels() -> bool:
    """Only Linux lists a processor's instruction sets. Elsewhere, one without AVX2 or Arm's dot products is rare."""
    return sys.platform != "linux" or bool({"avx2", "asimddp"} & set(processor_features().split()))


def _numbers(ranges: str) -> set[int]:
    """Expands a list such as 0-3,8."""
    ends = [[int(end) for end in part.split("-")] for part in ranges.split(",") if part.strip()]
    return {number for end in ends for number in range(end[0], end[-1] + 1)}


def linux_cores(allowed: set[int], devices: Path) -> Cores:
    def read(processor: int, name: str) -> str:
        return (devices / f"system/cpu/cpu{processor}" / name).read_text(encoding="utf-8").strip()

    try:
        fast = allowed & _numbers((devices / "cpu_core/cpus").read_text(encoding="utf-8"))  # Intel's hybrids
    except OSError:
        fast = allowed
        with suppress(OSError):
            capacities = {processor: int(read(processor, "cpu_capacity")) for processor in allowed}
            fast = {key for key, value in capacities.items() if value >= SLOW_SHARE * max(capacities.values())}

    def count(processors: set[int]) -> int:
        try:
            return len({read(processor, "topology/thread_siblings_list") for processor in processors})
        except OSError:
            return len(processors)

    return Cores(count(fast or allowed), count(allowed))


def _macos_cores() -> Cores:
    """An Intel Mac has no levels of performance, and answers only the second question."""
    command = ["/usr/sbin/sysctl", "-n", "-i", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
    counts = [int(word) for word in subprocess.run(command, capture_output=True, check=False).stdout.split()]
    return Cores(min(counts), max(counts))


def windows_cores(records: bytes) -> Cores:
    """From GetLogicalProcessorInformationEx, which has a record for each core. A higher class is faster."""
    classes, offset = [], 0
    while offset < len(records):
        _, size, _, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return Cores(classes.count(max(classes)), len(classes))


if sys.platform == "win32":

    def _windows_core_records() -> bytes:
        import ctypes

        ask, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32()
        ask(0, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        if not ask(0, records, ctypes.byref(size)):
            raise ctypes.WinError()
        return records.raw


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return found[1].strip()
    return platform.processor() or platform.machine()
