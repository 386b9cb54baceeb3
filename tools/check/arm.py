"""Cross-compiles the platform wheel's engine for Arm64 Linux, and runs tests on it under QEMU.

On Debian: apt install g++-aarch64-linux-gnu qemu-user
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import platform_wheel

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PROGRAMS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import update_tree

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FLAGS = (
    *platform_wheel.FLAGS,
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    f"-DCMAKE_CXX_COMPILER={COMPILER}",
    f"-DCMAKE_C_COMPILER={COMPILER.replace('g++', 'gcc')}",
)
PROCESSORS = {"dot products": "neoverse-n1", "i8mm": "max,sve128=on"}
TESTS = ("tests/engine/draft/test_same_answer.py", "tests/convert/test_formats.py", "-k", "not demo")
"""The tests to run. Those on the demo model are too slow under an emulator."""


def write_launchers(binaries: Path, folder: Path) -> None:
    """Stands in for an engine's folder."""
    folder.mkdir(exist_ok=True)
    for name in PROGRAMS:
        command = shlex.join([EMULATOR, "-L", "/usr/aarch64-linux-gnu", str(binaries / name)])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
        (folder / name).chmod(0o755)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("engine-work/arm"))
    parser.add_argument("tests", nargs="*", default=TESTS, help="pytest's arguments, after --")
    arguments = parser.parse_args()
    if missing := [name for name in (COMPILER, EMULATOR) if not shutil.which(name)]:
        parser.error(f"{missing[0]} is not on the PATH; see --help.")

    work = arguments.work.resolve()
    update_tree(work / "source", is_patched=True, reporter=REPORTER)
    write_launchers(compile_tree(work, FLAGS, PROGRAMS, work / "build.log", REPORTER), work / "engine")

    failed = []
    for name, processor in PROCESSORS.items():
        print(f"With {name}:", flush=True)
        environment = os.environ | {"DSPARK_ENGINE": str(work / "engine"), "QEMU_CPU": processor}
        command = [sys.executable, "-m", "pytest", *arguments.tests]
        if subprocess.run(command, cwd=platform_wheel.ROOT, env=environment, check=False).returncode:
            failed.append(name)
    raise SystemExit(f"Tests failed with {' and with '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
