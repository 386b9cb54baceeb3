"""How many threads to compute with. Every step waits for its slowest thread, so slow or shared cores only hurt."""

import math
import os
import platform
import re
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dspark.runtime.host.limits import allowed_processors, processor_quota

SLOW_SHARE = 0.6
"""An Arm core with less than this share of the largest capacity is an efficiency core."""


def default_threads() -> int:
    """The physical performance cores that this process may use, within its container's limit."""
    cores = 0
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            cores = _macos_cores()
        elif sys.platform == "win32":
            cores = windows_cores(_windows_core_records())
        else:
            cores = linux_cores(allowed_processors(), Path("/sys/devices"))
    return max(1, math.floor(min(cores or (os.cpu_count() or 1), processor_quota())))


def _numbers(ranges: str) -> set[int]:
    """Expands a list such as 0-3,8."""
    ends = [[int(end) for end in part.split("-")] for part in ranges.split(",") if part.strip()]
    return {number for end in ends for number in range(end[0], end[-1] + 1)}


def linux_cores(allowed: set[int], devices: Path) -> int:
    def read(processor: int, name: str) -> str:
        return (devices / f"system/cpu/cpu{processor}" / name).read_text(encoding="utf-8").strip()

    try:
        fast = allowed & _numbers((devices / "cpu_core/cpus").read_text(encoding="utf-8"))  # Intel's hybrids
    except OSError:
        fast = allowed
        with suppress(OSError):
            capacities = {processor: int(read(processor, "cpu_capacity")) for processor in allowed}
            fast = {key for key, value in capacities.items() if value >= SLOW_SHARE * max(capacities.values())}
    try:
        return len({read(processor, "topology/thread_siblings_list") for processor in fast or allowed})
    except OSError:
        return len(fast or allowed)


def _macos_cores() -> int:
    for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
        if answer := subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, check=False).stdout.strip():
            return int(answer)
    return 0


def windows_cores(records: bytes) -> int:
    """From GetLogicalProcessorInformationEx, which has a record for each core. A higher class is faster."""
    classes, offset = [], 0
    while offset < len(records):
        _, size, _, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return classes.count(max(classes))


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
