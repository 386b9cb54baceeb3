"""Measures memory: how fast it can be read, and how much of it a process has used."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

BANDWIDTH_BYTES = 1 << 30
"""The size of the buffer to read, which is several times a laptop's largest cache."""
BANDWIDTH_PASSES = 4


def memory_bandwidth(threads: int) -> float:
    """The bytes per second that this many threads can read, in the best of a few passes over a large buffer."""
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
    """A process's peak resident size, with mapped files. Where the system records no peak, its present size."""
    import psutil

    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(errors="replace")):
            return 1024 * int(found[1])
    memory = psutil.Process(pid).memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
