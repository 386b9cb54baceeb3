"""Records what we put in the Hub cache, which other programs share, so that only our own files are ever freed."""

import glob
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from dspark.runtime import paths
from dspark.runtime.files import short_hash
from dspark.runtime.records import read_record, write_record

RECORD_VERSION = 1


@dataclass(frozen=True)
class Download:
    """One revision of one repository, in one cache."""

    cache: Path
    repo: str
    revision: str
    files: dict[str, list[int]] = field(default_factory=dict)
    """By file name: the size and the modification time that it had when we finished it."""

    @property
    def root(self) -> Path:
        return self.cache / f"models--{self.repo.replace('/', '--')}"

    @property
    def folder(self) -> Path:
        return self.root / "snapshots" / self.revision

    @property
    def lock(self) -> Path:
        return self.cache / ".locks" / self.root.name / "dspark.lock"

    @property
    def record(self) -> Path:
        return paths.stored("downloads") / f"{short_hash(str(self.folder.absolute()))}.json"

    def partial(self, name: str) -> Path:
        return self.root / "blobs" / f"{self.revision}-{quote(name, safe='')}.incomplete"

    def partial_files(self) -> dict[str, Path]:
        """By the name that each was to get. huggingface_hub names its own after their hashes."""
        files = sorted((self.root / "blobs").glob(f"{glob.escape(self.revision)}-*.incomplete"))
        return {unquote(file.stem.removeprefix(f"{self.revision}-")): file for file in files}

    def own_files(self) -> dict[str, Path]:
        """By name. Leaves out a file that someone has since replaced or edited."""
        files = {name: self.folder / name for name in self.files}
        return {name: file for name, file in files.items() if file.is_file() and _stamp(file) == self.files[name]}

    def note(self, stamps: dict[str, list[int]] | None = None) -> None:
        """Call it with the lock held."""
        earlier = _read(self.record) or self
        latest = replace(self, cache=self.cache.absolute(), files=earlier.files | (stamps or {}))
        write_record(self.record, latest, RECORD_VERSION)

    def finish(self, name: str) -> None:
        """Gives a verified partial file its name. The record comes first, so that a crash leaves no orphan."""
        self.note({name: _stamp(self.partial(name))})
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        self.partial(name).replace(self.folder / name)

    def forget_if_gone(self) -> None:
        """A folder that holds someone else's files stays."""
        latest = _read(self.record) or self
        if latest.own_files() or latest.partial_files():
            return
        self.record.unlink(missing_ok=True)
        inner = {
            folder for name in latest.files for folder in (self.folder / name).parents if self.folder in folder.parents
        }
        for folder in (*sorted(inner, reverse=True), self.folder, self.folder.parent, self.root / "blobs", self.root):
            with suppress(OSError):
                folder.rmdir()


def recorded_downloads() -> list[Download]:
    return [download for record in sorted(paths.home().glob("downloads/*.json")) if (download := _read(record))]


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _read(record: Path) -> Download | None:
    return read_record(record, Download, RECORD_VERSION)
