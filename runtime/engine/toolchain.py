"""The compiler: the system's, or else the one in the ziglang package."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space
from dspark.runtime.progress import Reporter

COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
ZIG_VERSION = "0.17.1"
ZIG_BYTES = 600_000_000
INSTALL_COMPILER = {
    "darwin": "Apple's compiler, with: xcode-select --install",
    "win32": "MinGW-w64's g++",
}.get(sys.platform, "g++, for example with: sudo apt install g++")


def system_compiler() -> str | None:
    if chosen := os.environ.get("CXX", "").strip():
        return shutil.which(chosen) or shutil.which(chosen.split()[0])
    found = [path for name in ("c++", "g++", "clang++", "cl") if (path := shutil.which(name))]
    # Without the developer tools, a Mac's own only offer to install them.
    may_be_stubs = sys.platform == "darwin" and all(path.startswith("/usr/bin/") for path in found)
    if may_be_stubs and subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True, check=False).returncode:
        return None
    return next(iter(found), None)


def compiler_flags(reporter: Reporter) -> list[str]:
    """For CMake. Downloads Zig if that is needed."""
    if system_compiler():
        return []
    if chosen := os.environ.get("CXX", "").strip():
        raise DsparkError(f"The engine needs a C++ compiler, and CXX={chosen} is none.", "Correct it, or unset it.")
    zig = (_zig_package(reporter) / ("zig.exe" if os.name == "nt" else "zig")).as_posix()
    rules = (paths.PATCHES / "overlay/cmake/dspark-zig.cmake").as_posix()
    return [
        f"-DCMAKE_C_COMPILER={zig};cc",
        f"-DCMAKE_CXX_COMPILER={zig};c++",
        f"-DCMAKE_ASM_COMPILER={zig};cc",
        f"-DCMAKE_AR={zig}",
        f"-DCMAKE_USER_MAKE_RULES_OVERRIDE={rules}",
        # Zig gives each shared library a C++ runtime of its own, and they do not mix.
        "-DBUILD_SHARED_LIBS=OFF",
        "-DCMAKE_POSITION_INDEPENDENT_CODE=ON",
        "-DDSPARK_BINDINGS_LIBRARY=ON",
        "-DGGML_CCACHE=OFF",  # Zig has a cache of its own
    ]


def zig_folder() -> Path:
    return paths.stored("sources") / f"zig-{ZIG_VERSION}"


def _zig_package(reporter: Reporter) -> Path:
    installed = importlib.util.find_spec("ziglang")
    if installed and installed.origin:
        return Path(installed.origin).parent

    folder = zig_folder()
    with exclusive(folder.with_name("download.lock"), reporter, "downloading"):
        if not folder.is_dir():
            require_space(folder, ZIG_BYTES, "The Zig compiler", "set DSPARK_HOME to a folder on another disk")
            reporter.note(f"No C++ compiler is on the PATH. Downloading one (ziglang {ZIG_VERSION}).")
            shutil.rmtree(partial := folder.with_name("zig.partial"), ignore_errors=True)
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
            command += ["--only-binary", ":all:", "--target", str(partial), f"ziglang=={ZIG_VERSION}"]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                raise DsparkError(
                    "\n".join(
                        ["The engine needs a C++ compiler, and pip could not get ziglang."]
                        + result.stderr.splitlines()[-2:]
                    ),
                    f"Check the connection and pip's settings, or install {INSTALL_COMPILER}",
                )
            partial.rename(folder)
    return folder / "ziglang"
