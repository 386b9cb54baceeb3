"""Compiles llama.cpp, cached by everything that goes into it."""

import os
import platform
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space, short_hash
from dspark.runtime.lock import EngineSource, load_lock
from dspark.runtime.machine import compile_jobs, processor_features
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.source import fetch_source, overlay_files, patch_series, patch_source, unpack_source

WORK_BYTES = 600_000_000
CMAKE_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",  # the finished folder is moved
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",  # it would download
    "-DLLAMA_OPENSSL=OFF",
    "-DGGML_METAL=OFF",
)
# A step has hundreds of barriers, and OpenMP's each cost a system call. Stock keeps its default.
PATCHED_FLAGS = (*CMAKE_FLAGS, "-DGGML_OPENMP=OFF")
STOCK_TARGETS = ("llama-server", "llama-quantize")  # a baseline needs its own quantized files
PATCHED_TARGETS = (*STOCK_TARGETS, "llama-imatrix")
COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
INSTALL_COMPILER = {
    "Darwin": "Install one with: xcode-select --install",
    "Windows": "Install Visual Studio's C++ build tools, and run dspark from their developer prompt.",
}


def program_path(engine: Path, name: str) -> Path:
    return engine / (f"{name}.exe" if os.name == "nt" else name)


def server_path(engine: Path) -> Path:
    return program_path(engine, "llama-server")


def build(stock: bool = False, reporter: Reporter = SILENT) -> Path:
    """Returns the folder that holds llama-server, and compiles it first if need be."""
    if not stock and (chosen := os.environ.get("DSPARK_ENGINE")):
        if not server_path(Path(chosen)).is_file():
            raise DsparkError(f"DSPARK_ENGINE={chosen} holds no llama-server.", "Correct it, or unset it.")
        return Path(chosen).absolute()

    pin = load_lock().engine
    targets = STOCK_TARGETS if stock else PATCHED_TARGETS
    flags = CMAKE_FLAGS if stock else PATCHED_FLAGS
    additions = [] if stock else [*overlay_files(), *patch_series()]
    key = short_hash(
        pin.sha256,
        flags,
        targets,
        [(file.relative_to(paths.PATCHES).as_posix(), file.read_bytes()) for file in additions],
        [os.environ.get(name) for name in COMPILER_VARIABLES],
        processor_features(),  # the code is compiled for this processor
    )
    engine = paths.stored("engines") / f"{'stock' if stock else 'dspark'}-cpu-{key}"
    if server_path(engine).is_file():
        return engine

    with exclusive(engine.with_suffix(".lock"), reporter, "compiling the engine"):
        if not server_path(engine).is_file():
            work = engine.with_suffix(".work")
            _require_compiler()
            require_space(work, WORK_BYTES, "Compiling the engine", "set DSPARK_HOME to a folder on another disk")
            _prepare(pin, work / "source", stock, reporter)
            reporter.note(f"Compiling the engine, once; this takes minutes. Log: {engine.with_suffix('.log')}")
            binaries = compile_tree(work, flags, targets, engine.with_suffix(".log"), reporter)
            shutil.copyfile(work / "source" / "LICENSE", binaries / "LICENSE")
            shutil.copytree(work / "source" / "licenses", binaries / "licenses", dirs_exist_ok=True)
            shutil.rmtree(engine, ignore_errors=True)
            binaries.rename(engine)
            shutil.rmtree(work, ignore_errors=True)
    return engine


def _require_compiler() -> None:
    chosen = os.environ.get("CXX", "").strip()
    candidates = [chosen, chosen.split()[0]] if chosen else ["c++", "g++", "clang++", "cl"]
    if not any(map(shutil.which, candidates)):
        raise DsparkError(
            f"The engine needs a C++ compiler, and {f'CXX={chosen} is none' if chosen else 'none is on the PATH'}.",
            INSTALL_COMPILER.get(platform.system(), "Install one, for example with: sudo apt install g++"),
        )


def _prepare(pin: EngineSource, tree: Path, stock: bool, reporter: Reporter) -> None:
    """The tree has its name only when complete, so an interrupted build can go on from it."""
    if tree.is_dir():
        return
    partial = tree.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    unpack_source(fetch_source(pin, reporter), pin, partial)
    if not stock:
        patch_source(partial)
    partial.rename(tree)


def compile_tree(
    work: Path, flags: tuple[str, ...], targets: tuple[str, ...], log_path: Path, reporter: Reporter = SILENT
) -> Path:
    """Builds `work/source` in `work/build`, and returns the folder of binaries."""
    import cmake
    import ninja

    ninja_program = str(Path(ninja.BIN_DIR, "ninja"))
    configure = [str(Path(cmake.CMAKE_BIN_DIR, "cmake")), "-S", "source", "-B", "build", "-G", "Ninja"]
    configure += [f"-DCMAKE_MAKE_PROGRAM={ninja_program}", *flags]
    make = [ninja_program, "-C", "build", "-j", str(compile_jobs()), *targets]

    with log_path.open("w", encoding="utf-8") as log, reporter.task("Compiling", 1000) as update:
        for command in (configure, make):
            for line in _run(command, work, log):
                if step := re.match(r"\[(\d+)/(\d+)\]", line):
                    update(1000 * int(step[1]) // int(step[2]))
    return work / "build" / "bin"


def _run(command: list[str], work: Path, log: TextIO) -> Iterator[str]:
    environment = os.environ | {
        "CCACHE_BASEDIR": str(work.resolve()),  # lets ccache, if installed, share objects between builds
        "GIT_CEILING_DIRECTORIES": str(work.resolve()),  # or llama.cpp takes an enclosing repository for its own
        "NINJA_STATUS": "[%f/%t] ",
    }
    errors = []
    with subprocess.Popen(
        command,
        cwd=work,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", file=log, flush=True)
                if re.search(r"\b[Ee]rror\b", line) and len(line) < 400:
                    errors.append(line.strip())
                yield line
        except BaseException:
            with suppress(OSError):
                process.send_signal(signal.SIGTERM)  # Ninja then stops its compilers
            raise
    if process.returncode:
        raise DsparkError(
            "\n".join(["The engine did not compile.", *errors[:3]]),
            f"The log is {log.name}. It needs a C++17 compiler; run the command again to go on from here.",
        )
