"""llama-cpp-python's bindings, taken from the pinned source archive and loaded on our engine's libraries."""

import importlib.util
import os
import shutil
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from dspark.runtime import paths
from dspark.runtime.engine.build import build
from dspark.runtime.engine.source import fetch_source, unpack
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive
from dspark.runtime.host.cpu import default_threads
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.draft_match import require_target
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server.command import DEFAULT_CONTEXT

PACKAGE = "llama_cpp"
LIBRARY_VARIABLE = "LLAMA_CPP_LIB_PATH"
_IMPORTING = threading.Lock()


def open_llama(path: Path, reporter: Reporter = SILENT, **settings: Any) -> Any:
    """A `llama_cpp.Llama` for a GGUF file. `settings` go to its constructor, and win over ours."""
    require_target(path, read_header(path, brief=True))
    bindings = import_bindings(reporter)
    threads = settings.pop("n_threads", None) or default_threads()
    # Our attention kernel is behind flash_attn, which the bindings leave off.
    ours = {"n_ctx": DEFAULT_CONTEXT, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    try:
        return bindings.Llama(str(path), **ours | {"verbose": False} | settings)
    except ValueError as error:
        raise DsparkError(
            f"The engine cannot load {path}: {error}",
            "If memory is short, use a smaller context. If the file is damaged, convert or download it again.",
        ) from error


def import_bindings(reporter: Reporter = SILENT) -> ModuleType:
    """Makes ours this process's `llama_cpp`. An installed copy is left alone, as its library lacks our types."""
    engine = build(reporter=reporter).resolve()
    with _IMPORTING:
        if PACKAGE not in sys.modules:
            _import(_unpacked(reporter) / PACKAGE, engine)
    module = sys.modules[PACKAGE]
    libraries = getattr(sys.modules.get(f"{PACKAGE}.llama_cpp"), "_base_path", None)
    if libraries is None or Path(libraries).resolve() != engine:
        raise DsparkError(
            f"Another llama_cpp is already imported, from {getattr(module, '__file__', None)}, "
            f"and it does not use dspark's engine in {engine}.",
            "Call load_llama before the first `import llama_cpp`, or use the other one in a process of its own.",
        )
    return module


def _import(package: Path, engine: Path) -> None:
    spec = importlib.util.spec_from_file_location(PACKAGE, package / "__init__.py")
    assert spec and spec.loader
    earlier = os.environ.get(LIBRARY_VARIABLE)
    os.environ[LIBRARY_VARIABLE] = str(engine)
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[PACKAGE])
        if any(engine.glob("*ggml-cpu-*")):  # a wheel's CPU variants, which ggml would look for beside Python
            ggml = sys.modules[f"{PACKAGE}._ctypes_extensions"].load_shared_library("ggml", engine)
            ggml.ggml_backend_load_all_from_path(os.fsencode(engine))
    except BaseException as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]
        if not isinstance(error, Exception):
            raise
        raise DsparkError(
            f"The Python bindings in {package} do not load on the engine in {engine}: {error}",
            f"Delete {package.parent}, and use an engine from dspark build, which has the shared libraries.",
        ) from error
    finally:
        # The bindings read it once, and a child process may use an installed copy.
        del os.environ[LIBRARY_VARIABLE]
        if earlier is not None:
            os.environ[LIBRARY_VARIABLE] = earlier


def _unpacked(reporter: Reporter) -> Path:
    """The folder that holds the package and its licence. It has its name only when complete."""
    pin = load_lockfile().engine
    folder = paths.stored("sources") / f"bindings-{pin.sha256[:12]}"
    if folder.is_dir():
        return folder
    with exclusive(folder.with_suffix(".lock"), reporter, "unpacking the Python bindings"):
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            unpack(fetch_source(pin, reporter), {name: partial / name for name in (PACKAGE, "LICENSE.md")})
            partial.rename(folder)
    return folder
