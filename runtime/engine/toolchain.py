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
from dspark.runtime.proxies import normalize_proxy_variables

COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
ZIG_VERSION = "0.17.1"
ZIG_SHA256 = {
    "macos_arm64": "09953b6af7f64168b915180a42774f520f92d86ef6331b28e33915c7e1f0bb23",
    "macos_x86_64": "4e0b4b9c02b8d0d220e9948010f860b62ff11d96abb39762eca5fa2ef3f7bc97",
    "linux_i686": "d0549d5db63961ad9ed83ef628a45e3309542410dbcb6010116f4f2a3274d966",
    "linux_x86_64": "ea6cc5d87b033cf0aedfbc8f9549a908cae6c50ac31f1698188fa48a74524b54",
    "linux_aarch64": "b7c5f02fccd40f89b999ee16a1f5ddced56e6182370f8affe494bcf8a28cf07e",
    "linux_armv7l": "7ec229ead4a08f3bc537ed33fa8c0f811739b81a0d05afbea89db30afb4df1cc",
    "linux_ppc64le": "d3bf27478d4593f2df7daf5c59b616a543b8f9e2cc9235bef84d8e54862a4334",
    "linux_s390x": "87f24e5cdca55f5d47c1e20570eebb61a53957fafe4c35c69740e13affe407ba",
    "linux_riscv64": "d65ae4223b0c351cb3b4596262b8d9773acc9ca94ef8ea9b5fe3ddfa07dd204f",
    "win32": "ae28f1f1150b95c8b1bb5e185d18e6c542877dc480e2476ccc81dac41f191b71",
    "win_amd64": "69c3dfc3aff6a297ec4017aa904782c0e450eb988982d7f675d83edce27526fb",
    "win_arm64": "27a8da5f8eaa0e76ebbc7c2594130ed4646c1101ada2ce0aa86fe580c74154b9",
}
"""Of each platform's wheel. pip chooses the wheel, and refuses one whose hash is not here."""
ZIG_BYTES = 600_000_000
INSTALL_COMPILER = {
    "darwin": "Apple's compiler, with: xcode-select --install",
    "win32": "MinGW-w64's g++",
}.get(sys.platform, "g++, for example with: sudo apt install g++")


def system_compiler() -> str | None:
    if chosen := os.environ.get("CXX", "").strip():
        return shutil.which(chosen) or shutil.which(chosen.split()[0])
    # On Windows, MSVC would leave out the VNNI kernels, and a clang++ needs MSVC's headers. Zig needs nothing.
    names = ("c++", "g++") if sys.platform == "win32" else ("c++", "g++", "clang++")
    found = [path for name in names if (path := shutil.which(name))]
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
    return zig_flags(reporter)


def zig_program(reporter: Reporter) -> Path:
    return _zig_package(reporter) / ("zig.exe" if os.name == "nt" else "zig")


def zig_flags(reporter: Reporter, *options: str) -> list[str]:
    """For CMake. `options` name another system or processor than this one."""
    zig = zig_program(reporter).as_posix()
    rules = (paths.PATCHES / "overlay/cmake/dspark-zig.cmake").as_posix()
    return [
        *(
            f"-DCMAKE_{language}_COMPILER={';'.join([zig, driver, *options])}"
            for language, driver in (("C", "cc"), ("CXX", "c++"), ("ASM", "cc"))
        ),
        f"-DCMAKE_RC_COMPILER={zig}",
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
            partial.mkdir()
            hashes = " ".join(f"--hash=sha256:{sha256}" for sha256 in ZIG_SHA256.values())
            (requirement := partial / "requirement.txt").write_text(f"ziglang=={ZIG_VERSION} {hashes}\n")
            command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
            command += ["--only-binary", ":all:", "--target", str(partial), "--requirement", str(requirement)]
            normalize_proxy_variables()
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode:
                shutil.rmtree(partial)
                raise DsparkError(
                    "\n".join(
                        ["The engine needs a C++ compiler, and pip could not get ziglang with its pinned hash."]
                        + result.stderr.strip().splitlines()[-2:]
                    ),
                    "Check the connection and pip's settings. If the hash differs, the pin may be wrong. "
                    f"Either way, you can install {INSTALL_COMPILER}",
                )
            partial.rename(folder)
    return folder / "ziglang"
