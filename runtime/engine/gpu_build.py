"""An engine for a GPU: the CPU's engine, with the backend's library beside it. Only that library is compiled."""

import os
import shutil
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.build import (
    build,
    cmake_flags,
    compile_release,
    engine_folder,
    ready_made_engine,
    work_folder,
)
from dspark.runtime.engine.cmake import CompileError
from dspark.runtime.engine.gpu_toolchain import architecture_flags, require_tools, tool_flags, tool_warning
from dspark.runtime.engine.web_app import FOLDER_IN_WHEEL
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, short_hash
from dspark.runtime.host.backends import Backend, has_module, module_files
from dspark.runtime.progress import SILENT, Reporter

MODULE_FLAGS = ("-DGGML_BACKEND_DL=ON", "-DGGML_CPU=OFF", "-DLLAMA_BUILD_COMMON=OFF", "-DGGML_BLAS=OFF")
FAILURE = "failure.txt"
MODULES_IN_WHEEL = "gpu"
"""A folder apart. The engine loads each library that lies beside it, and a run on the CPU must not wake a driver."""


def _folder(stock: bool, backend: Backend, *inputs: object, suffix: str = "") -> Path:
    key = short_hash(MODULE_FLAGS, *inputs)
    return paths.stored("engines") / f"{'stock' if stock else 'dspark'}-{backend}-{key}{suffix}"


def gpu_engine_folder(backend: Backend, stock: bool = False) -> Path:
    ready = None if stock else ready_made_engine()
    if ready and has_module(ready, backend):
        return ready
    copied = ready and (str(ready), max(file.stat().st_mtime_ns for file in ready.glob("*llama*")))
    return _folder(stock, backend, engine_folder(stock).name, copied, architecture_flags(backend))


def gpu_work_folder(backend: Backend, stock: bool = False) -> Path:
    return _folder(stock, backend, work_folder(stock).name, tool_flags(backend), suffix=".work")


def ready_made_module(backend: Backend, stock: bool = False) -> list[Path]:
    ready = None if stock else ready_made_engine()
    return module_files(ready / MODULES_IN_WHEEL, backend) if ready else []


def is_compiled(backend: Backend, stock: bool = False) -> bool:
    return bool(ready_made_module(backend, stock)) or has_module(gpu_engine_folder(backend, stock), backend)


def require_buildable(backend: Backend, stock: bool = False) -> None:
    if not is_compiled(backend, stock):
        require_tools(backend)


def build_for_gpu(backend: Backend, stock: bool = False, reporter: Reporter = SILENT, retries: bool = True) -> Path:
    """Returns the folder that holds llama-server. Without `retries`, a build that has failed fails again at once."""
    engine = gpu_engine_folder(backend, stock)
    if has_module(engine, backend):
        return engine
    if module := ready_made_module(backend, stock):
        with exclusive(engine.with_suffix(".lock"), reporter, f"setting up the {backend} backend"):
            if not has_module(engine, backend):
                _install(build(), module, engine)
        return engine
    require_tools(backend)
    if warning := tool_warning(backend):
        reporter.note(f"Warning: {warning} To compile again after that, delete {engine}")
    base, work = build(stock, reporter), gpu_work_folder(backend, stock)
    if not any(base.glob("*ggml-base.*")):
        raise DsparkError(
            f"The engine in {base} is linked statically, as Zig builds it, and cannot load a GPU backend.",
            "Unset DSPARK_ENGINE."
            if ready_made_engine()
            else "Delete that folder, and the system's compiler builds it again.",
        )
    with exclusive(work.with_suffix(".lock"), reporter, f"compiling the {backend} backend"):
        if not has_module(engine, backend):
            _install(base, _compile(backend, stock, work, retries, reporter), engine)
            if stock:
                shutil.rmtree(work, ignore_errors=True)
    return engine


def _compile(backend: Backend, stock: bool, work: Path, retries: bool, reporter: Reporter) -> list[Path]:
    release, failure = engine_folder(stock).name, work / FAILURE
    if not retries and failure.is_file() and failure.read_text(encoding="utf-8") == release:
        raise DsparkError(
            f"The {backend} backend did not compile when it was last tried.",
            f"The log is {work.with_suffix('.log')}. To try again: dspark build --backend {backend}",
        )
    flags = [*cmake_flags(stock), *MODULE_FLAGS, f"-DGGML_{backend.upper()}=ON", *tool_flags(backend)]
    what = f"the {backend} backend, once; this takes minutes"
    try:
        binaries = compile_release(work, release, stock, flags, [f"ggml-{backend}"], what, reporter)
    except CompileError:
        failure.write_text(release, encoding="utf-8")
        raise
    failure.unlink(missing_ok=True)
    return module_files(binaries, backend)


def _install(base: Path, module: list[Path], engine: Path) -> None:
    """The library comes last, as it is the sign that the rest is there."""
    shutil.rmtree(engine, ignore_errors=True)
    left_out = shutil.ignore_patterns(MODULES_IN_WHEEL, FOLDER_IN_WHEEL)
    shutil.copytree(base, engine, symlinks=True, ignore=left_out, copy_function=_link_or_copy)
    for file in module:
        shutil.copy2(file, partial := engine / "partial")
        partial.replace(engine / file.name)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
