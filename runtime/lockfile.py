"""models.lock, as frozen dataclasses."""

import functools
import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text


@dataclass(frozen=True)
class PinnedFile:
    size: int | None = None
    sha256: str | None = None
    git_sha1: str | None = None
    """The only hash that the Hub gives for a small file."""


@dataclass(frozen=True)
class PinnedCheckpoint:
    repo: str
    revision: str
    licence: str | None
    files: dict[str, PinnedFile]
    modelscope_repo: str | None = None
    first_revision: str | None = None
    """An earlier pin of the same weights. Stored files keep the names that it gave them."""


@dataclass(frozen=True, kw_only=True)
class PinnedAdapter(PinnedCheckpoint):
    """It has the name of its base, so that the merged file is found after the download has been freed."""

    base: str
    base_revision: str | None


class Pair(NamedTuple):
    target: str
    draft: str
    unquantized: str | None = None
    quantize: str | None = None
    """The type that the target is quantized to on first use."""
    ordinary_draft: bool = False
    """Whether the draft is a model that also answers alone."""


class EngineSource(NamedTuple):
    package: str
    version: str
    folder: str
    licence: str
    size: int
    sha256: str


class Lockfile(NamedTuple):
    engine: EngineSource
    pairs: dict[str, Pair]
    checkpoints: dict[str, PinnedCheckpoint]
    notices: dict[str, str]
    """By checkpoint: what a user must know of its licence before downloading it."""
    incomplete: frozenset[str]
    """The checkpoints that have more files than the lock lists."""
    sizes: dict[str, int]
    """By checkpoint: the bytes to download, as far as they are known."""


def _on_modelscope(repo: str, owners: dict[str, str]) -> str | None:
    owner, _, name = repo.partition("/")
    return f"{owners[owner]}/{name}" if owner in owners else None


@functools.lru_cache(1)
def _parsed(text: str) -> Lockfile:
    """A warm start looks at the lock a dozen times."""
    data = tomllib.loads(text)
    entries = data["checkpoints"]
    incomplete = frozenset(name for name, entry in entries.items() if entry.get("lists_all_files") is False)
    checkpoints = {
        name: PinnedCheckpoint(
            entry["repo"],
            entry["revision"],
            entry.get("licence"),
            {file: PinnedFile(**pin) for file, pin in entry["files"].items()},
            _on_modelscope(entry["repo"], data.get("modelscope", {})),
            entry.get("first_revision"),
        )
        for name, entry in entries.items()
    }
    pairs = {name: Pair(**pair) for name, pair in data.get("pairs", {}).items()}
    notices = {name: entry["notice"] for name, entry in entries.items() if "notice" in entry}
    sizes = {
        name: entries[name].get("about_size") or sum(file.size or 0 for file in pinned.files.values())
        for name, pinned in checkpoints.items()
    }
    return Lockfile(EngineSource(**data["engine"]), pairs, checkpoints, notices, incomplete, sizes)


def load_lockfile() -> Lockfile:
    """The packaged lock, or the file that DSPARK_LOCK names."""
    path = Path(os.environ.get("DSPARK_LOCK") or paths.LOCK)
    try:
        return _parsed(read_text(path))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DsparkError(
            f"Cannot read the lock file {path}: {type(error).__name__}: {error}",
            "Correct it, or unset DSPARK_LOCK to use the packaged one.",
        ) from error
