"""Makes a wheel for this platform that holds the engine, a GPU backend and the chat app: its users compile nothing."""

import argparse
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PATCHED_FLAGS, PROGRAMS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.gpu_build import MODULES_IN_WHEEL
from dspark.runtime.engine.gpu_toolchain import require_tools, tool_flags, tool_warning
from dspark.runtime.engine.source import copy_licences, update_tree
from dspark.runtime.engine.toolchain import zig_flags
from dspark.runtime.engine.web_app import FOLDER_IN_WHEEL, build_app
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend, module_files

ROOT = Path(__file__).resolve().parent.parent
MACOS = "13.0"
VARIANTS = ("x64", "haswell", "alderlake", "icelake", "armv8.0_1", "armv8.2_2", "armv8.6_1", "apple_m1", "apple_m2_m3")
"""llama.cpp's names for the least processor of each of our kernels. A build takes those of its own architecture."""
FLAGS = (
    *PATCHED_FLAGS,
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    f"-DGGML_CPU_VARIANTS={';'.join(VARIANTS)}",
    f"-DCMAKE_OSX_DEPLOYMENT_TARGET={MACOS}",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}",
)
WINDOWS_ON_ARM = ("--target=aarch64-windows-gnu", "-mcpu=cortex_a76")
"""For Zig. llama.cpp has no CPU variants there, so the engine is for the least processor with dot products."""


def plan() -> tuple[list[str], Backend | None]:
    """CMake's flags, and the GPU backend."""
    if sysconfig.get_platform() == "win-arm64":  # Zig links statically, so its engine cannot load a backend
        return [*PATCHED_FLAGS, "-DGGML_NATIVE=OFF", *zig_flags(REPORTER, *WINDOWS_ON_ARM)], None
    backend = Backend.metal if sys.platform == "darwin" else Backend.vulkan
    require_tools(backend)
    if warning := tool_warning(backend):
        raise DsparkError(warning, "A wheel would give all its users those kernels.")
    return [*FLAGS, f"-DGGML_{backend.upper()}=ON", *tool_flags(backend)], backend


def platform_tag() -> str:
    library, version = platform.libc_ver()
    if library == "glibc":
        tag = f"manylinux_{version}_{platform.machine()}"
    else:
        tag = f"macosx_{MACOS}_{platform.machine()}" if sys.platform == "darwin" else sysconfig.get_platform()
    return tag.replace(".", "_").replace("-", "_")


def module(*arguments: str | Path) -> str:
    return subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def write_wheel(work: Path, backend: Backend | None, app: Path, output: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        module("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ROOT)
        module("wheel", "unpack", "--dest", scratch / "open", next(scratch.glob("*.whl")))
        (contents,) = (scratch / "open").iterdir()
        engine = contents / "dspark" / paths.ENGINE.name
        shutil.copytree(work / "build" / "bin", engine)
        if backend:
            (library,) = module_files(engine, backend)
            (engine / MODULES_IN_WHEEL).mkdir()
            library.rename(engine / MODULES_IN_WHEEL / library.name)
        shutil.copytree(app, engine / FOLDER_IN_WHEEL)
        copy_licences(work / "source", engine)

        (record,) = contents.glob("*.dist-info/WHEEL")
        text = record.read_text(encoding="utf-8").replace("py3-none-any", f"py3-none-{platform_tag()}")
        record.write_text(text.replace("Root-Is-Purelib: true", "Root-Is-Purelib: false"), encoding="utf-8")
        output.mkdir(parents=True, exist_ok=True)
        print(module("wheel", "pack", "--dest-dir", output, contents), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("engine-work/wheel"))
    parser.add_argument("--output", type=Path, default=Path("dist"))
    arguments = parser.parse_args()

    try:
        work, (flags, backend), app = arguments.work, plan(), build_app(REPORTER)
        update_tree(work / "source", is_patched=True, reporter=REPORTER)
        compile_tree(work, flags, PROGRAMS, work / "build.log", REPORTER)
    except DsparkError as error:
        raise SystemExit(str(error)) from error
    write_wheel(work, backend, app, arguments.output)


if __name__ == "__main__":
    main()
