"""Counts what a round costs on Vulkan besides arithmetic, for stock llama.cpp and for ours, on the twin. Linux only.

    python tools/bench/round_counts.py FOLDER [--layers N]

The counts do not depend on speed, so lavapipe will do. Each is the difference between two replies, over their rounds.
"""

import argparse
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from twin import TARGET, VENDOR_RATES, write_twin

from dspark.cli.tables import table
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.gpu_build import build_for_gpu
from dspark.runtime.host.backends import Backend
from dspark.runtime.measure.baseline import Stock, StockSetting
from dspark.runtime.placement.gpu import open_gpu
from dspark.runtime.server.arguments import RATES
from dspark.runtime.server.command import DEFAULT_CONTEXT, Launch, server_command
from dspark.runtime.server.process import run_server

COUNTERS = (
    *("Submissions", "Waits", "Dispatches", "Graphs built", "Graph parts run"),
    *("Uploads", "Bytes uploaded", "Downloads", "Bytes downloaded"),
)
VOCABULARY = 32640
"""A quarter of the real one. Lavapipe cannot bind a larger head for stock, which would leave it on the CPU."""
REPLY_TOKENS = (16, 56)


def per_round(command: list[str], is_stock: bool, totals: Path) -> list[float]:
    totals.write_bytes(bytes(8 * len(COUNTERS)))
    marks = []
    with run_server(command, is_stock=is_stock) as server:
        for tokens in (*REPLY_TOKENS, *REPLY_TOKENS):  # the first two only warm up
            body = {"prompt": [100], "n_predict": tokens, "temperature": 0, "seed": 1, "ignore_eos": True}
            timings = server.client.call("/completion", body | {"cache_prompt": False})["timings"]
            marks.append(
                (tokens - timings["draft_n_accepted"], struct.unpack(f"{len(COUNTERS)}Q", totals.read_bytes()))
            )
    _, (_, warm), (few, short), (many, long) = marks
    return [((c - b) - (b - a)) / (many - few) for a, b, c in zip(warm, short, long, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the twin is kept")
    parser.add_argument("--layers", type=int, default=TARGET.layers)
    arguments = parser.parse_args()

    gpu, rates = open_gpu(Backend.vulkan, REPORTER), (RATES, VENDOR_RATES)
    files = write_twin(arguments.folder, True, arguments.layers, VOCABULARY)
    stock = Stock(
        build_for_gpu(Backend.vulkan, True, REPORTER),
        *files,
        False,
        DEFAULT_CONTEXT,
        None,
        (*rates, "--device", gpu.device),
    )
    ours = Launch(
        "twin",
        *write_twin(arguments.folder, False, arguments.layers, VOCABULARY),
        "7",
        extra=rates,
        engine=gpu.engine,
        gpu=gpu,
    )
    commands = ((stock.command(StockSetting("draft-dspark", 7)), True), (server_command(ours), False))

    with tempfile.TemporaryDirectory() as scratch:
        library, totals = Path(scratch, "count_calls.so"), Path(scratch, "totals")
        source = Path(__file__).with_name("count_calls.cpp")
        subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
        os.environ |= {"LD_PRELOAD": str(library), "COUNT_CALLS": str(totals)}
        columns = [[f"{count:,.1f}" for count in per_round(*command, totals)] for command in commands]
    print(table([("Per round of 7 drafted tokens", "Stock", "Ours"), *zip(COUNTERS, *columns, strict=True)]))


if __name__ == "__main__":
    main()
