"""Records what we put in the Hub cache, which other programs share, so that only our own files are ever freed."""

import glob
import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.files import short_hash, whole_file

RECORD_VERSION = 1


@dataclass(frozen=True)
class Download:
    """One revision of one repository, in one cache."""

    cache: Path
    repo: str
    revision: str
    stamps: dict[str, list[int]] = field(default_factory=dict)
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
        return self.root / "blobs" / f"{self.revision}-{name}.incomplete"

    def partial_files(self) -> dict[str, Path]:
        """By the name that each was to get. huggingface_hub names its own after their hashes."""
        files = sorted((self.root / "blobs").glob(f"{glob.escape(self.revision)}-*.incomplete"))
        return {file.stem.removeprefix(f"{self.revision}-"): file for file in files}

    def own_files(self) -> dict[str, Path]:
        """By name. Leaves out a file that someone has since replaced or edited."""
        files = {name: self.folder / name for name in self.stamps}
        return {name: file for name, file in files.items() if file.is_file() and _stamp(file) == self.stamps[name]}

    def note(self, finished: str | None = None) -> None:
        """Call it with the lock held, and before a finished file gets its name: a crash then leaves no orphan."""
        stamps = earlier.stamps if (earlier := _read(self.record)) else {}
        if finished:
            stamps[finished] = _stamp(self.partial(finished))
        data = {"cache": str(self.cache.absolute()), "repo": self.repo, "revision": self.revision, "files": stamps}
        with whole_file(self.record) as partial:
            partial.write_text(json.dumps({"version": RECORD_VERSION} | data, indent=1), encoding="utf-8")

    def forget_if_gone(self) -> None:
        """A folder that holds someone else's files stays."""
        latest = _read(self.record) or self
        if latest.own_files() or latest.partial_files():
            return
        self.record.unlink(missing_ok=True)
        for folder in (self.folder, self.folder.parent, self.root / "blobs", self.root):
            with suppress(OSError):
                folder.rmdir()


def recorded_downloads() -> list[Download]:
    return [download for record in sorted(paths.home().glob("downloads/*.json")) if (download := _read(record))]


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _read(record: Path) -> Download | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        data = json.loads(record.read_bytes())
        if data["version"] == RECORD_VERSION:
            return Download(Path(data["cache"]), str(data["repo"]), str(data["revision"]), dict(data["files"]))
    return None
