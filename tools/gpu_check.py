"""Checks a GPU: the kernel and model tests on it, then our speed goals on the twin. Needs the `test` extra.

    python tools/gpu_check.py vulkan|cuda|hip

It exits with 1 if a test fails or a goal is missed. --prepare only compiles, and needs no GPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from twin import TARGET, VENDOR_RATES, write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.gpu_build import build_for_gpu
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.launch.gpu import open_gpu
from dspark.runtime.measure.baseline import PLAIN, Stock
from dspark.runtime.measure.baseline_tuning import WARM_UP
from dspark.runtime.measure.timing import timed_reply
from dspark.runtime.server.arguments import RATES
from dspark.runtime.server.command import DEFAULT_CONTEXT, Launch, server_command
from dspark.runtime.server.process import run_server

ROOT = Path(__file__).parent.parent
TESTS = ("tests/patches/test_gpu_kernels.py", "tests/patches/test_gpu_models.py")


def recorded(costs: Path, length: int) -> float:
    """The milliseconds that the scheduler has learnt for a step at this draft length, at the greatest depth."""
    rows = [line.split() for line in costs.read_text(encoding="utf-8").splitlines()[1:]]
    return 1000 * float([row for row in rows if int(row[2]) == length][-1][4])


def race(gpu: Gpu, stock_engine: Path, folder: Path, options: argparse.Namespace) -> dict[str, list[float]]:
    """Tokens per second of each server in each turn, and milliseconds of the two steps."""
    stock_target, _ = write_twin(folder, True, options.layers)
    stock = Stock(stock_engine, stock_target, None, False, DEFAULT_CONTEXT, None, ("--device", gpu.device))
    drafting = Launch(
        "twin", *write_twin(folder, False, options.layers), extra=(RATES, VENDOR_RATES), engine=gpu.engine, gpu=gpu
    )
    launches = {"plain": replace(drafting, draft=None, extra=()), "draft": drafting}
    commands = {"stock": stock.command(PLAIN)} | {name: server_command(own) for name, own in launches.items()}

    samples: dict[str, list[float]] = {}
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(run_server(command, is_stock=name == "stock")).client
            for name, command in commands.items()
        }
        for _ in range(1 + options.turns):
            for name, client in clients.items():
                samples.setdefault(name, []).append(timed_reply(client, WARM_UP, options.tokens, ignore_eos=True).speed)
    with ExitStack() as stack:  # apart, so that a small GPU holds them
        costs = {length: folder / f"costs-{length}" for length in (0, 7)}
        timed = {}
        for length, file in costs.items():
            launch = replace(drafting, draft_length=str(length), extra=(*drafting.extra, "--draft-costs", str(file)))
            timed[length] = stack.enter_context(run_server(server_command(launch))).client
        for _ in range(1 + options.turns):
            for length, client in timed.items():
                timed_reply(client, WARM_UP, options.tokens, ignore_eos=True)
                samples.setdefault(f"step {length + 1}", []).append(recorded(costs[length], length))
    return {name: values[1:] for name, values in samples.items()}  # the first turn compiles pipelines


def meets_goals(samples: dict[str, list[float]]) -> bool:
    goals = (
        ("Step of 8 tokens over step of 1", "step 8", "step 1", "ms", 1.3),
        ("Plain decoding over stock's Q4_0", "plain", "stock", "tokens/s", 1.0),
        ("The draft, at simulated acceptance, over stock plain", "draft", "stock", "tokens/s", 3.0),
    )
    met = []
    for title, ours, baseline, unit, goal in goals:
        ratios = sorted(a / b for a, b in zip(samples[ours], samples[baseline], strict=True))
        ratio, sides = statistics.median(ratios), (statistics.median(samples[name]) for name in (ours, baseline))
        met.append(ratio <= goal if unit == "ms" else ratio >= goal)
        print(
            f"{title}: {ratio:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}); "
            f"{' and '.join(f'{side:.1f}' for side in sides)} {unit}. Goal {goal}x: {'met' if met[-1] else 'MISSED'}."
        )
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", type=Backend, choices=[Backend.vulkan, Backend.cuda, Backend.hip])
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--only", choices=["tests", "speed"])
    parser.add_argument("--layers", type=int, default=TARGET.layers, help="fewer, to rehearse on a rasteriser")
    parser.add_argument("--tokens", type=int, default=256, help="per reply")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()

    build_for_gpu(options.backend, reporter=REPORTER)
    stock_engine = None if options.only == "tests" else build_for_gpu(options.backend, True, REPORTER)
    if options.prepare:
        return 0
    gpu = open_gpu(options.backend, REPORTER)
    print(f"{gpu.backend} on {gpu.name}", flush=True)

    command = [sys.executable, "-m", "pytest", "--quiet", "--gpu", gpu.backend, *TESTS]
    has_passed = options.only == "speed" or not subprocess.run(command, cwd=ROOT, check=False).returncode
    if stock_engine:
        with tempfile.TemporaryDirectory() as scratch:
            has_passed &= meets_goals(race(gpu, stock_engine, Path(scratch), options))
    return 0 if has_passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except DsparkError as error:
        sys.exit(f"Error: {error}")
