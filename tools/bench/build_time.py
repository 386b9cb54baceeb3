"""Builds stock's llama-server and ours from nothing, without ccache, and compares the processor time."""

import os
import tempfile
import time
from pathlib import Path

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import CMAKE_FLAGS, PATCHED_FLAGS, SERVER
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import update_tree


def processor_seconds() -> float:
    return os.times().children_user + os.times().children_system


def measure(is_patched: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        update_tree(work / "source", is_patched, REPORTER)
        flags = (*(PATCHED_FLAGS if is_patched else CMAKE_FLAGS), "-DGGML_CCACHE=OFF")
        began, before = time.monotonic(), processor_seconds()
        compile_tree(work, flags, [SERVER], work / "log", REPORTER)
    seconds = processor_seconds() - before
    print(f"{'Ours' if is_patched else 'Stock'}: {seconds:.0f} processor seconds in {time.monotonic() - began:.0f} s")
    return seconds


if __name__ == "__main__":
    print(f"Ours over stock: {measure(True) / measure(False):.2f}x")
