"""Finds what we have stored, and frees it. Nothing is listed without evidence that dspark made it."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import ABANDONED_SECONDS
from dspark.runtime.lockfile import Lockfile
from dspark.runtime.modelfile.header import TARGET_KEY, read_header
from dspark.runtime.models import ownership
from dspark.runtime.models.checksums import checksum_path, has_full_length, is_recorded
from dspark.runtime.models.download_records import Download, recorded_downloads
from dspark.runtime.models.in_use import files_in_use

MODEL_FILE = re.compile(r"(.+)-[0-9a-f]{12}\.gguf")
PARTIAL_MODEL_FILE = re.compile(rf"\.(.+)-{ownership.KEY}\.gguf\.\d+\.partial")
CACHED_REPOSITORY = re.compile(r"models--(.+?)--(.+)")
ORIGIN = re.compile(r"([^/]+/[^/]+)@\w+")
CHECKPOINT, READY_FILE, UNFINISHED, UNREADABLE = "checkpoint", "gguf", "unfinished", "unreadable"
ENGINE = "engine"


@dataclass(frozen=True)
class Stored:
    name: str
    kind: str
    path: Path
    parts: tuple[Path, ...]
    """The files and folders that freeing it deletes."""
    repo: str | None = None
    download: Download | None = None
    locks: tuple[Path, ...] = ()
    """Held by a process that is writing or reading it."""
    made_for: str | None = None
    """For the 4-bit form of a GGUF draft, its target's name."""

    @property
    def size(self) -> int:
        return sum(map(size_of, self.parts))


def size_of(path: Path) -> int:
    """A link counts for nothing, since deleting it frees nothing."""
    with suppress(OSError):
        if not path.is_symlink():
            return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def stored_models(lock: Lockfile) -> list[Stored]:
    files = sorted(paths.home().glob("models/*.gguf"))
    return [
        model
        for file in files
        if (found := MODEL_FILE.fullmatch(file.name)) and (model := _model(file, found[1], lock))
    ]


def _model(file: Path, label: str, lock: Lockfile) -> Stored | None:
    """`label` is NAME or NAME-TYPE. A checksum's record shows that the file is the store's."""
    has_record = is_recorded(file)
    if file.is_symlink():
        if not has_record:
            return None
        if pinned := lock.checkpoints.get(label):
            return Stored(label, READY_FILE, file, (file,), pinned.repo)
        found = next(filter(None, map(CACHED_REPOSITORY.fullmatch, file.readlink().parts)), None)
        is_ours = found and found[2][:80] == label
        return Stored(name := f"{found[1]}/{found[2]}", READY_FILE, file, (file,), name) if found and is_ours else None
    try:
        fields = read_header(file, brief=True).fields
        if not {"dspark.source", "dspark.type"} <= fields.keys():
            fields = read_header(file).fields
    except (OSError, DsparkError):
        name = next((name for name in (label, label.rpartition("-")[0]) if name in lock.checkpoints), label)
        return Stored(name, UNREADABLE, file, (file,)) if has_record and file.is_file() else None
    if "dspark.source" not in fields or not (has_record or ownership.was_made_without_record(file)):
        return None

    source, kind = str(fields["dspark.source"]), str(fields.get("dspark.type", READY_FILE))
    shown = kind if has_full_length(file) else UNREADABLE
    repo = origin[1] if (origin := ORIGIN.fullmatch(source)) else None
    names = [name for name, pinned in lock.checkpoints.items() if pinned.repo == repo]
    name = next((name for name in names if label in (name, f"{name}-{kind}")), names[0] if names else repo or source)
    return Stored(name, shown, file, (file,), repo, made_for=fields.get(TARGET_KEY))


def downloads(lock: Lockfile) -> list[Stored]:
    """A downloaded GGUF file is a model in itself, and so stands apart from checkpoints."""
    conversions = tuple(paths.home().glob("locks/*.lock"))
    found = []
    for download in recorded_downloads():
        entries = {name: pinned.files for name, pinned in lock.checkpoints.items() if pinned.repo == download.repo}
        groups: dict[tuple[str, str, Path], list[Path]] = {}
        for file_name, file in (download.own_files() | download.partial_files()).items():
            name = next((name for name in entries if file_name in entries[name]), next(iter(entries), download.repo))
            if not file.is_relative_to(download.folder):
                group = (name, UNFINISHED, file)
            elif file.suffix == ".gguf":
                group = (name, READY_FILE, file)
            else:
                group = (name, CHECKPOINT, download.folder)
            groups.setdefault(group, []).append(file)
        locks = (download.lock, *conversions)
        found += [Stored(*group, tuple(files), download.repo, download, locks) for group, files in groups.items()]
    return found


def abandoned_work(lock: Lockfile) -> list[Stored]:
    """Partial files and temporary folders, which only a killed process leaves behind."""
    home = paths.home()
    names = {path: found[1] for path in home.glob("models/.*") if (found := PARTIAL_MODEL_FILE.fullmatch(path.name))}
    temporary = (*home.glob("models/tmp*"), *home.glob("sources/tmp*"))
    names |= {path: path.name for path in temporary if ownership.is_scratch(path, lock.engine.package)}
    locks = (*home.glob("locks/*.lock"), *home.glob("sources/download.lock"))
    return [
        Stored(name, UNFINISHED, path, (path,), locks=locks)
        for path, name in sorted(names.items())
        if time.time() - path.lstat().st_mtime > ABANDONED_SECONDS
    ]


def engines() -> list[Stored]:
    """Each with its log, and with its work folder if the build did not finish."""
    folder = paths.home() / "engines"
    parts: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*")):
        if found := ownership.BUILD.fullmatch(path.name):
            is_log = path.suffix == ".log" and ownership.is_build_log(path)
            parts.setdefault(found[1], []).extend([path] if is_log else ownership.parts_of_build(path))
    return [
        Stored(name, ENGINE, folder / name, tuple(files), locks=(folder / f"{name}.lock",))
        for name, files in parts.items()
        if files
    ]


def engine_sources(lock: Lockfile) -> list[Stored]:
    """Source archives, and the compilers that were downloaded for them."""
    folder = paths.home() / "sources"
    downloading, compiling = folder / "download.lock", paths.home().glob("engines/*.lock")
    current = folder / f"{lock.engine.package}-{lock.engine.version}.tar.gz"  # never freed, so it need not be hashed
    archives = [
        path for path in sorted(folder.glob("*.tar.gz")) if path == current or ownership.is_released_archive(path)
    ]
    compilers = list(filter(ownership.is_our_zig, sorted(folder.glob("zig*"))))
    locks = (downloading, *compiling)
    return [Stored(path.name, "source", path, (path,), locks=(downloading,)) for path in archives] + [
        Stored(path.name, "compiler", path, (path,), locks=locks) for path in compilers
    ]


def prompt_states() -> list[Stored]:
    folder = paths.home() / "prompts"
    files = list(filter(ownership.is_prompt_state, folder.glob("*")))
    return [Stored("prompts", "prompt state", folder, tuple(files))] if files else []


class InUse(DsparkError):
    pass


@contextmanager
def claimed(items: list[Stored]) -> Iterator[None]:
    """Keeps other dspark processes off these items, or raises InUse."""
    from filelock import FileLock, Timeout

    running = files_in_use()
    for item in items:
        if process := running.get(os.path.realpath(item.path)):
            raise InUse(f"{item.name} is in use by a running engine (process {process}).", "Stop it, then try again.")
    with ExitStack() as stack:
        for path, name in {path: item.name for item in items for path in item.locks}.items():
            try:
                stack.enter_context(FileLock(path).acquire(blocking=False))
            except Timeout as error:
                raise InUse(
                    f"Another dspark process may be working on {name}.", "Try again when it has finished."
                ) from error
        yield


def free(item: Stored) -> int:
    """Call it inside `claimed`. Returns the bytes that were freed."""
    freed = 0
    for path in item.parts:
        # Time has passed since it was listed, perhaps at a question.
        if item.download and path not in (item.download.own_files() | item.download.partial_files()).values():
            continue
        freed += size_of(path)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if item.kind == ENGINE:
        for folder in (item.path, item.path.with_suffix(".work")):
            with suppress(OSError):  # it stays if the user keeps something in it
                folder.rmdir()
    if item.path.parent == paths.home() / "models" and is_recorded(item.path):
        checksum_path(item.path).unlink(missing_ok=True)
    if item.download:
        item.download.forget_if_gone()
    return freed
