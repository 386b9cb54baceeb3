"""Checks a GPU: the kernel and model tests on it, then our speed goals on the twin. Needs the `test` extra.

    python tools/check/gpu_check.py vulkan|cuda|hip

It exits with 1 if a test fails or a goal is missed. --prepare only compiles, and needs no GPU.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "bench"))

from twin import TARGET, VENDOR_RATES, write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.gpu_build import build_for_gpu
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.measure.baseline import PLAIN, Stock
from dspark.runtime.measure.baseline_tuning import WARM_UP
from dspark.runtime.measure.timing import filler_tokens, prompt_speed, timed_reply
from dspark.runtime.placement.gpu import open_gpu
from dspark.runtime.server.arguments import RATES
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

ROOT = Path(__file__).parents[2]
TESTS = ("tests/engine/gpu/test_gpu_kernels.py", "tests/engine/gpu/test_gpu_models.py")
SHALLOW = 16

Figures = dict[str, float]
Samples = dict[str, list[float]]


def recorded(costs: Path, length: int) -> float:
    """The milliseconds that the scheduler has learnt for a step at this draft length, at the greatest depth."""
    rows = [line.split() for line in costs.read_text(encoding="utf-8").splitlines()[1:]]
    return 1000 * float([row for row in rows if int(row[2]) == length][-1][4])


def in_turns(commands: dict[str, list[str]], turns: int, measure: Callable[[str, Client], Figures]) -> Samples:
    """Runs the servers side by side, and measures each once in every turn."""
    samples: Samples = {}
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(run_server(command, is_stock=name == "stock")).client
            for name, command in commands.items()
        }
        for _ in range(1 + turns):
            for name, client in clients.items():
                for figure, value in measure(name, client).items():
                    samples.setdefault(figure, []).append(value)
    return {figure: values[1:] for figure, values in samples.items()}  # the first turn compiles pipelines


def step_times(drafting: Launch, depth: int, folder: Path, options: argparse.Namespace) -> Samples:
    """Milliseconds of a step of 1 token and of 8, in replies to a prompt of this length."""
    lengths = {f"step {length + 1} at {depth}": length for length in (0, 7)}
    commands = {
        name: server_command(
            replace(drafting, draft_length=str(length), extra=(*drafting.extra, "--draft-costs", str(folder / name)))
        )
        for name, length in lengths.items()
    }

    def measure(name: str, client: Client) -> Figures:
        reply = {"n_predict": options.tokens, "temperature": 0, "ignore_eos": True}
        client.call("/completion", {"prompt": filler_tokens(client, depth)} | reply)
        client.call("/slots")  # waits until the slot is released, and its costs are saved
        return {name: recorded(folder / name, lengths[name])}

    return in_turns(commands, options.turns, measure)


def race(gpu: Gpu, stock_engine: Path, folder: Path, options: argparse.Namespace) -> Samples:
    """Tokens per second of each server in each turn, and milliseconds of the steps."""
    context = max(options.depth, options.prompt) + options.tokens + 256
    stock_target, _ = write_twin(folder, True, options.layers, options.vocabulary)
    stock = Stock(stock_engine, stock_target, None, False, context, None, ("--device", gpu.device))
    twin = write_twin(folder, False, options.layers, options.vocabulary)
    drafting = Launch("twin", *twin, context=context, extra=(RATES, VENDOR_RATES), engine=gpu.engine, gpu=gpu)
    launches = {"plain": replace(drafting, draft=None, extra=()), "draft": drafting}
    commands = {"stock": stock.command(PLAIN)} | {name: server_command(own) for name, own in launches.items()}

    def measure(name: str, client: Client) -> Figures:
        lengths = () if name == "draft" else (options.prompt, options.depth)
        prompts = {f"{name} prompt of {length}": prompt_speed(client, length) for length in lengths}
        return prompts | {name: timed_reply(client, WARM_UP, options.tokens, ignore_eos=True).speed}

    samples = in_turns(commands, options.turns, measure)
    for depth in (SHALLOW, options.depth):  # apart, so that a small GPU holds them
        samples |= step_times(drafting, depth, folder, options)
    return samples


def meets_goals(samples: Samples, prompt: int, depth: int) -> bool:
    goals = (
        *(
            (f"Step of 8 tokens over step of 1, after {size}", f"step 8 at {size}", f"step 1 at {size}", "ms", goal)
            for size, goal in ((SHALLOW, 1.3), (depth, 1.5))
        ),
        *(
            (f"A prompt of {size} over stock's", f"plain prompt of {size}", f"stock prompt of {size}", "tokens/s", 1.0)
            for size in (prompt, depth)
        ),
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
    parser.add_argument("--vocabulary", type=int, default=TARGET.vocabulary, help="a smaller one, likewise")
    parser.add_argument("--prompt", type=int, default=512, help="tokens of the short prompt")
    parser.add_argument("--depth", type=int, default=8192, help="tokens of the long one, and before the deep steps")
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
            has_passed &= meets_goals(race(gpu, stock_engine, Path(scratch), options), options.prompt, options.depth)
    return 0 if has_passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except DsparkError as error:
        sys.exit(f"Error: {error}")
