"""The processor and memory that a measurement ran on."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

BANDWIDTH_BYTES = 1 << 30
"""Several times the largest cache of a laptop."""
BANDWIDTH_PASSES = 4


def memory_bandwidth(threads: int) -> float:
    """Bytes per second that so many threads read, in the best of a few passes over a large buffer."""
    import numpy as np
    import psutil

    size = min(BANDWIDTH_BYTES, psutil.virtual_memory().available // 4)
    parts = np.ones((threads, size // 4 // threads), np.uint32)
    fastest = float("inf")
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(BANDWIDTH_PASSES):
            began = time.perf_counter()
            list(pool.map(np.max, parts))  # vectorised, and without the interpreter's lock
            fastest = min(fastest, time.perf_counter() - began)
    return parts.nbytes / fastest


def peak_memory(pid: int) -> int:
    """A running process's largest resident size, mapped files included; its present one where the system keeps none."""
    import psutil

    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(errors="replace")):
            return 1024 * int(found[1])
    memory = psutil.Process(pid).memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
