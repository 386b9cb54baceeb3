"""Makes a wheel for this platform that holds the engine and the chat app, so that its users compile nothing."""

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
from dspark.runtime.engine.source import copy_licences, update_tree
from dspark.runtime.engine.web_app import FOLDER_IN_WHEEL, build_app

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


def platform_tag() -> str:
    library, version = platform.libc_ver()
    if library == "glibc":
        tag = f"manylinux_{version}_{platform.machine()}"
    else:
        tag = f"macosx_{MACOS}_{platform.machine()}" if sys.platform == "darwin" else sysconfig.get_platform()
    return tag.replace(".", "_").replace("-", "_")


def module(*arguments: str | Path) -> str:
    return subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("engine-work/wheel"))
    parser.add_argument("--output", type=Path, default=Path("dist"))
    arguments = parser.parse_args()

    work, app = arguments.work, build_app(REPORTER)
    update_tree(work / "source", is_patched=True, reporter=REPORTER)
    binaries = compile_tree(work, FLAGS, PROGRAMS, work / "build.log", REPORTER)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        module("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ROOT)
        module("wheel", "unpack", "--dest", scratch / "open", next(scratch.glob("*.whl")))
        (contents,) = (scratch / "open").iterdir()
        engine = contents / "dspark" / paths.ENGINE.name
        shutil.copytree(binaries, engine)
        shutil.copytree(app, engine / FOLDER_IN_WHEEL)
        copy_licences(work / "source", engine)

        (record,) = contents.glob("*.dist-info/WHEEL")
        text = record.read_text(encoding="utf-8").replace("py3-none-any", f"py3-none-{platform_tag()}")
        record.write_text(text.replace("Root-Is-Purelib: true", "Root-Is-Purelib: false"), encoding="utf-8")
        arguments.output.mkdir(parents=True, exist_ok=True)
        print(module("wheel", "pack", "--dest-dir", arguments.output, contents), end="")


if __name__ == "__main__":
    main()
