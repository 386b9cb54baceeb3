"""The evidence that dspark made a file. DSPARK_HOME may be any folder, so a name that looks like ours is not enough."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.web_app import APP_SOURCE
from dspark.runtime.files import sha256_of
from dspark.runtime.host.backends import GPU_BACKENDS

KEY = r"(?!\d{12})[0-9a-f]{12}"
"""A hash in a name. Twelve digits are more likely a date and time that someone gave to a copy."""
BUILD = re.compile(rf"((?:(?:dspark|stock)-(?:cpu|{'|'.join(GPU_BACKENDS)})|ui)-{KEY})(\.work|\.log)?")
ENGINE_PART = re.compile(
    r"(lib)?(llama|ggml|mtmd)[\w-]*(\.(exe|metal|metallib))?|.+\.(so[.\d]*|dylib|dll)|LICENSE|licenses|partial"
)
WORK_PART = re.compile(r"source(\.partial)?|build|zig|(release|failure)\.txt")
ZIG_FOLDER = re.compile(r"zig(-[\d.]+|\.partial)")
SCRATCH_FOLDER = re.compile(r"tmp[a-z0-9_]{8}")
PROMPT_FILE = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.(prompt|partial)")
SLOT_MAGIC = b"qsgg"
"""A prompt file begins with llama.cpp's slot file, and has our own mark only once it is complete."""
RELEASED_ARCHIVES = {
    "llama-cpp-python-0.3.38.tar.gz": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f",
}
"""The SHA-256 of each source archive that a release has pinned."""


def _start(file: Path, size: int = 4096) -> bytes:
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(size)
    return b""


def _entries(folder: Path) -> list[Path]:
    """A link to a folder is the user's doing."""
    with suppress(OSError):
        return [] if folder.is_symlink() else sorted(folder.iterdir())
    return []


def was_made_without_record(model: Path) -> bool:
    """A baseline's file has only the lock that it was made under. A copy of a recorded file shares that file's lock."""
    home, key = paths.home(), model.stem.rpartition("-")[2]
    return (home / "locks" / f"{key}.lock").is_file() and not any(home.glob(f"checksums/*-{key}.json"))


def parts_of_build(path: Path) -> list[Path]:
    """What a build put in this folder of `engines/`, whose name matches BUILD. Nothing if it is no build."""
    entries = _entries(path)
    names = {entry.name for entry in entries}
    has_licence = b"The ggml authors" in _start(path / "LICENSE")
    if path.name.startswith("ui-"):
        is_app = (path / APP_SOURCE).is_dir() if path.suffix == ".work" else "_app" in names
        return entries if is_app and has_licence else []
    if path.suffix == ".work":
        is_work = any((path / source / "ggml").is_dir() for source in ("source", "source.partial"))
        return [entry for entry in entries if is_work and WORK_PART.fullmatch(entry.name)]
    is_engine = has_licence or bool(names & {"llama-server", "llama-server.exe"})
    return [entry for entry in entries if is_engine and ENGINE_PART.fullmatch(entry.name)]


def is_build_log(file: Path) -> bool:
    """It begins with what CMake or npm says."""
    return not file.is_symlink() and bool(re.search(rb"(?m)^(-- |CMake |npm |added \d+ packages)", _start(file)))


def is_released_archive(file: Path) -> bool:
    is_named_so = file.name in RELEASED_ARCHIVES and file.is_file() and not file.is_symlink()
    return is_named_so and sha256_of(file) == RELEASED_ARCHIVES[file.name]


def is_our_zig(folder: Path) -> bool:
    is_named_so = ZIG_FOLDER.fullmatch(folder.name) and not folder.is_symlink()
    return bool(is_named_so) and _is_requirement(folder, "ziglang")


def _is_requirement(folder: Path, package: str) -> bool:
    """Whether it has the file with which we made pip check a package's hash."""
    pattern = rf"{re.escape(package)}==\S+( --hash=sha256:[0-9a-f]{{64}})+\s*"
    return bool(re.fullmatch(pattern.encode(), _start(folder / "requirement.txt")))


def is_scratch(folder: Path, package: str) -> bool:
    """Whether it is the temporary folder of the demo's draft, of a baseline's input, or of `package`'s download."""
    if not SCRATCH_FOLDER.fullmatch(folder.name) or not (entries := _entries(folder)):
        return False
    if _start(folder / "config.json") == _start(paths.DEMO_DRAFT / "config.json"):
        expected = r"config\.json|model\.safetensors|\.tmp\w+"
    elif _is_requirement(folder, package):
        expected = r"requirement\.txt|llama.*\.tar\.gz|pip-.+"
    elif b"dspark.source" in _start(folder / "readable.gguf"):
        expected = r"readable\.gguf"
    else:
        expected = r"\.readable\.gguf\.\d+\.partial"
    return all(re.fullmatch(expected, entry.name) for entry in entries)


def is_prompt_state(file: Path) -> bool:
    if not PROMPT_FILE.fullmatch(file.name) or file.is_symlink():
        return False
    with suppress(OSError), file.open("rb") as stream:
        if file.suffix == ".partial":
            return SLOT_MAGIC.startswith(stream.read(4))
        stream.seek(-32, os.SEEK_END)
        return stream.read().startswith(b"dspark-prompt ")
    return False
