"""Runs CMake and Ninja, with progress and a log."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.limits import compile_jobs
from dspark.runtime.progress import SILENT, Reporter, Update

WHOLE = 1000


class CompileError(DsparkError):
    pass


def compile_tree(
    work: Path, flags: Sequence[str], targets: Sequence[str], log: Path, reporter: Reporter = SILENT
) -> Path:
    """Builds `work/source` in `work/build`, and returns the folder of binaries."""
    import cmake
    import ninja

    ninja_program = str(Path(ninja.BIN_DIR, "ninja"))
    configure = [str(Path(cmake.CMAKE_BIN_DIR, "cmake")), "-S", "source", "-B", "build", "-G", "Ninja"]
    configure += [f"-DCMAKE_MAKE_PROGRAM={ninja_program}", *flags]
    make = [ninja_program, "-C", "build", "-j", str(compile_jobs()), *targets]

    log.write_bytes(b"")
    with reporter.task("Compiling", WHOLE) as update:
        for command in (configure, make):
            if _run(command, work.resolve(), log, update):
                lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
                errors = [line.strip() for line in lines if re.search(r"\b[Ee]rror\b", line) and len(line) < 400]
                raise CompileError(
                    "\n".join(["The engine did not compile.", *errors[:3]]),
                    f"The log is {log}. It needs a C++17 compiler; run the command again to go on from here.",
                )
    return work / "build" / "bin"


def _run(command: list[str], work: Path, log: Path, update: Update) -> int:
    """Calls `update` several times a second, so that it can stop the build by raising."""
    import ninja

    environment = os.environ | {
        # The Vulkan backend starts a CMake of its own, which looks for Ninja there.
        "PATH": os.pathsep.join(filter(None, (os.environ.get("PATH"), ninja.BIN_DIR))),
        "CCACHE_BASEDIR": str(work),  # lets ccache, if installed, share objects between builds
        "GIT_CEILING_DIRECTORIES": str(work),  # or llama.cpp takes an enclosing repository for its own
        "NINJA_STATUS": "[%f/%t] ",
        "ZIG_GLOBAL_CACHE_DIR": str(work / "zig"),
        "ZIG_LOCAL_CACHE_DIR": str(work / "zig"),
    }
    done = 0
    with (
        log.open("ab") as output,
        log.open("rb") as news,
        subprocess.Popen(
            command, cwd=work, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as process,
    ):
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                for step, steps in re.findall(rb"^\[(\d+)/(\d+)\]", news.read(), re.MULTILINE):
                    done = WHOLE * int(step) // int(steps)
                update(done)
        finally:
            process.terminate()  # Ninja then stops its compilers
    return process.returncode
