"""Where a round of the twin spends its time: in drafting, and on one thread. docs/measurements.md has the results.

    python tools/bench/round_time.py FOLDER [--rival ENGINE] [--depth N] [--perf]

The servers take turns at temperature 1, with 7 drafted tokens and a simulated 4.05 tokens a round. The times of
drafting and of a step are the scheduler's own records. With --perf (Linux), `perf` samples the thread that runs the
rounds, and a sample counts as single-threaded unless ggml's CPU backend is among its callers.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from twin import TARGET, write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.server.arguments import RATES
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import ServerProcess, run_server

SAMPLED_RATES = "0.78,0.60,0.47,0.38,0.32,0.27,0.23"
LENGTH, DRAFTING = 7, -1
SAMPLES_A_SECOND = 2000


@dataclass
class Contender:
    server: ServerProcess
    costs: Path
    depth: int
    times: list[tuple[float, float]] = field(default_factory=list)
    """Of drafting and of a step, after each reply."""
    alone: Counter[str] = field(default_factory=Counter)
    """Single-threaded samples, by function."""
    rounds: int = 0

    def reply(self, tokens: int) -> int:
        """Returns its number of rounds."""
        body = {"prompt": [100] * self.depth, "n_predict": tokens, "seed": len(self.times), "ignore_eos": True}
        timings = self.server.client.call("/completion", body)["timings"]
        self.server.client.call("/slots")  # answered only after the costs are saved
        return int(timings["predicted_n"] - timings["draft_n_accepted"])

    def take_turn(self, tokens: int, samples: Path | None) -> None:
        if samples:
            self._reply_under_perf(tokens, samples)
        else:
            self.reply(tokens)
        rows = [line.split() for line in self.costs.read_text().splitlines()[1:]]
        deepest = {int(length): 1000 * float(seconds) for _, _, length, _, seconds in rows}
        self.times.append((deepest[DRAFTING], deepest[LENGTH]))

    def _reply_under_perf(self, tokens: int, samples: Path) -> None:
        command = ["perf", "record", "-qNB", "-e", "cpu-clock", "-F", str(SAMPLES_A_SECOND), "--call-graph=dwarf,4096"]
        command += ["-m", "32M", "-t", str(self.server.process.pid), "-o", str(samples), "--", "cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as perf:
            assert perf.stdin and perf.stdout
            perf.stdin.write(b"\n")
            if not perf.stdout.readline():  # cat starts once perf is recording
                raise SystemExit("perf could not record. Run as root, or lower kernel.perf_event_paranoid.")
            self.rounds += self.reply(tokens)
        script = ["perf", "script", "-i", str(samples), "-F", "ip,sym,dso", "--no-inline", "--max-stack", "32"]
        stacks = subprocess.run(script, capture_output=True, text=True, check=True).stdout.split("\n\n")
        for stack in filter(str.strip, stacks):
            if "libggml-cpu" not in stack:
                self.alone[stack.strip().splitlines()[0].split(maxsplit=1)[1].rpartition(" (")[0]] += 1

    def report(self, name: str) -> None:
        drafting, step = map(statistics.median, zip(*self.times, strict=True))
        ratios = sorted(draft / verify for draft, verify in self.times)
        print(
            f"{name}: drafting {drafting:.1f} ms, a step of 8 {step:.1f} ms, "
            f"ratio {statistics.median(ratios):.3f} ({ratios[0]:.3f} to {ratios[-1]:.3f})"
        )
        if self.rounds:
            each = 1000 / SAMPLES_A_SECOND / self.rounds
            total = self.alone.total()
            print(f"  On one thread: {total * each:.2f} ms a round, from {total} samples in {self.rounds} rounds")
            for function, count in self.alone.most_common(12):
                print(f"    {count * each:5.2f} {function[:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the twin is kept")
    parser.add_argument("--rival", type=Path, help="also time the build of dspark's engine in this folder")
    parser.add_argument("--depth", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--perf", action="store_true")
    arguments = parser.parse_args()

    target, draft = write_twin(arguments.folder, False, TARGET.layers)
    _, unsketched = write_twin(arguments.folder, False, TARGET.layers, has_sketch=False)
    engine = build(reporter=REPORTER)
    builds = {"Ours": (engine, draft), "Without a sketch": (engine, unsketched)}
    builds |= {"Rival": (arguments.rival, draft)} if arguments.rival else {}

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        contenders = {}
        for name, (folder, file) in builds.items():
            flags = (RATES, SAMPLED_RATES, "--draft-costs", str(costs := Path(scratch, name)))
            launch = Launch("twin", target, file, str(LENGTH), extra=flags, engine=folder)
            contenders[name] = Contender(
                stack.enter_context(run_server(server_command(launch))), costs, arguments.depth
            )
            contenders[name].reply(24)
        for _ in range(arguments.turns):
            for contender in contenders.values():
                contender.take_turn(arguments.tokens, Path(scratch, "samples") if arguments.perf else None)
    for name, contender in contenders.items():
        contender.report(name)


if __name__ == "__main__":
    main()
