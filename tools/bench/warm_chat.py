"""Times `dspark chat MODEL -p Hi --max-tokens 1` on a server that is already running, up to its first output.

python tools/bench/warm_chat.py [MODEL] [--turns N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

PYTHON = [sys.executable, "-P", "-c"]
DSPARK = [*PYTHON, "from dspark.cli.main import main; main()"]


def seconds_to_output(command: Sequence[str]) -> float:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    began = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        has_answered, seconds = process.stdout.read(1), time.perf_counter() - began
        _, errors = process.communicate()
    if process.returncode or not has_answered:
        raise SystemExit(f"The command printed nothing, or failed. {errors.decode(errors='replace')}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    commands = {
        "a warm chat": [*DSPARK, "chat", arguments.model, "-p", "Hi", "--max-tokens", "1", "--temperature", "0"],
        "Python alone": [*PYTHON, "print()"],
    }
    serve = [*DSPARK, "serve", arguments.model, "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            if not (server.stdout and server.stdout.readline()):
                raise SystemExit(f"dspark serve {arguments.model} failed. Run it alone to see why.")
            turns = [list(map(seconds_to_output, commands.values())) for _ in range(1 + arguments.turns)][1:]
        finally:
            server.terminate()
    for name, seconds in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"{name:14}median {statistics.median(seconds):.3f} s, least {min(seconds):.3f} s")


if __name__ == "__main__":
    main()
