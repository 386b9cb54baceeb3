"""Finds the engine, and builds it if need be. Each build is cached by everything that goes into it."""

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import copy_licences, overlay_files, patch_series, update_tree
from dspark.runtime.engine.toolchain import COMPILER_VARIABLES, compiler_flags, system_compiler
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space, short_hash
from dspark.runtime.host.limits import processor_features
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.progress import SILENT, Reporter

WORK_BYTES = 600_000_000
MACOS_FLAGS = ("-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON", "-DCMAKE_INSTALL_RPATH=@loader_path")
"""macOS has no $ORIGIN, so libraries would be loaded from the work folder."""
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
    *(MACOS_FLAGS if sys.platform == "darwin" else ()),
)
PATCHED_FLAGS = (
    *CMAKE_FLAGS,
    "-DGGML_OPENMP=OFF",  # a step has hundreds of barriers, and OpenMP's each cost a system call
    "-DGGML_BLAS=OFF",  # on macOS it would take prompts from our kernels, and round them differently
    "-DBUILD_SHARED_LIBS=ON",  # for the Python bindings; MinGW's default is off
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",  # a wheel cannot hold links
)
SERVER, QUANTIZE, IMATRIX = PROGRAMS = ("llama-server", "llama-quantize", "llama-imatrix")


def program_path(engine: Path, name: str) -> Path:
    return engine / (f"{name}.exe" if os.name == "nt" else name)


def server_path(engine: Path) -> Path:
    return program_path(engine, SERVER)


def cmake_flags(stock: bool) -> tuple[str, ...]:
    return CMAKE_FLAGS if stock else PATCHED_FLAGS


def _name(stock: bool, *inputs: object) -> str:
    flags = cmake_flags(stock)
    # The code is compiled for this processor.
    key = short_hash(flags, [os.environ.get(name) for name in COMPILER_VARIABLES], processor_features(), *inputs)
    return f"{'stock' if stock else 'dspark'}-cpu-{key}"


def engine_folder(stock: bool) -> Path:
    """Where this release's build goes."""
    files = [] if stock else [*overlay_files(), *patch_series()]
    start = len(paths.PATCHES.as_posix())
    additions = [(file.as_posix()[start:], hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]
    return paths.stored("engines") / _name(stock, load_lockfile().engine.sha256, additions)


def work_folder(stock: bool) -> Path:
    """The same from release to release, so that an upgrade compiles only what changed."""
    engines = paths.stored("engines").resolve()
    return engines / f"{_name(stock, str(engines), bool(system_compiler()))}.work"  # CMake remembers both


def ready_made_engine() -> Path | None:
    """The one that DSPARK_ENGINE names, or else the one in a platform wheel."""
    if chosen := os.environ.get("DSPARK_ENGINE"):
        if not server_path(Path(chosen)).is_file():
            raise DsparkError(f"DSPARK_ENGINE={chosen} holds no llama-server.", "Correct it, or unset it.")
        return Path(chosen).absolute()
    return paths.ENGINE if server_path(paths.ENGINE).is_file() else None


def build(stock: bool = False, reporter: Reporter = SILENT, tools: Sequence[str] = ()) -> Path:
    """Returns the folder that holds llama-server and these tools, and compiles what it lacks."""
    if not stock and (ready := ready_made_engine()):
        return ready

    engine = engine_folder(stock)
    programs = [SERVER, *tools, *[QUANTIZE] * stock]  # a baseline needs its own quantized files

    def missing() -> list[str]:
        return [name for name in programs if not program_path(engine, name).is_file()]

    if missing():
        work = work_folder(stock)
        with exclusive(work.with_suffix(".lock"), reporter, "compiling the engine"):
            if targets := missing():
                flags = (*cmake_flags(stock), *compiler_flags(reporter))
                what = "the engine, once; this takes minutes" if SERVER in targets else f"{' and '.join(targets)}, once"
                binaries = compile_release(work, engine.name, stock, flags, targets, what, reporter)
                _install(binaries, work / "source", engine)
                if stock:
                    shutil.rmtree(work, ignore_errors=True)
    return engine


def compile_release(
    work: Path, release: str, stock: bool, flags: Sequence[str], targets: Sequence[str], what: str, reporter: Reporter
) -> Path:
    """Brings `work` to this release's source, and returns the folder of binaries."""
    held = work / "release.txt"
    if not held.is_file() or held.read_text(encoding="utf-8") != release:
        require_space(work, WORK_BYTES, "Compiling the engine", "set DSPARK_HOME to a folder on another disk")
        held.unlink(missing_ok=True)
        shutil.rmtree(work / "build" / "bin", ignore_errors=True)  # or an earlier release's tools would be installed
        update_tree(work / "source", not stock, reporter)
        held.write_text(release, encoding="utf-8")

    log = work.with_suffix(".log")
    reporter.note(f"Compiling {what}. Log: {log}")
    return compile_tree(work, flags, targets, log, reporter)


def _install(binaries: Path, source: Path, engine: Path) -> None:
    """Programs come last, as they are the sign that the rest is there. A server may be running from this folder."""
    copy_licences(source, engine)
    is_new = not server_path(engine).is_file()
    for file in sorted(binaries.iterdir(), key=lambda file: file.stem in PROGRAMS):
        if is_new or not (engine / file.name).exists():
            (partial := engine / "partial").unlink(missing_ok=True)
            shutil.copy2(file, partial, follow_symlinks=False)
            partial.replace(engine / file.name)
