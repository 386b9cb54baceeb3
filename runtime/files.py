"""Writing files safely: room first, and the final name last."""

import errno
import glob
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

ABANDONED_SECONDS = 600


def human_size(size: float) -> str:
    for unit, step in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= step:
            return f"{size / step:.1f} {unit}"
    return f"{size:.0f} bytes"


def short_hash(*parts: object) -> str:
    """A cache key for these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def free_space(folder: Path) -> int:
    """The free bytes on the folder's disk. The folder need not exist yet."""
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def require_space(folder: Path, needed: int, purpose: str, other_way: str) -> None:
    if (free := free_space(folder)) < needed:
        raise DsparkError(
            f"{purpose} needs {human_size(needed)}, but {folder} has {human_size(free)} free.",
            f"Free some space, or {other_way}.",
        )


def write_error(path: Path, error: OSError) -> DsparkError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return DsparkError(
        f"Cannot write {path}: {error.strerror or error}.",
        "Free some space, then try again." if is_full else "Check that the folder exists and that you can write to it.",
    )


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds, and is removed if not."""
    # Only a killed process leaves its partial file behind.
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):
            process = leftover.stem.removeprefix(f".{path.name}.")
            if process.isdecimal() and time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                leftover.unlink()

    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def exclusive(path: Path, reporter: Reporter, activity: str) -> Iterator[None]:
    """Holds a lock file against other processes, and says so if it has to wait."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        reporter.note(f"Waiting for another dspark process that is {activity}.")
        while not lock.is_locked:
            reporter.waiting()
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
    try:
        yield
    finally:
        lock.release()


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
