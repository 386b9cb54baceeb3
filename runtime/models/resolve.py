"""What a MODEL argument names: a pinned model, a Hub repository, a checkpoint folder or a GGUF file."""

import difflib
import functools
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.lockfile import Lockfile, PinnedCheckpoint, load_lockfile
from dspark.runtime.models.download import fetch
from dspark.runtime.models.hub import REPO_NAME, pin_repository, with_all_files
from dspark.runtime.progress import SILENT, Reporter

DEFAULT_MODEL = "minicpm5-2b"
DEMO_DRAFT = "demo-dspark"


@dataclass(frozen=True)
class Source(ABC):
    name: str

    @property
    def origin(self) -> str:
        """As recorded in a converted file."""
        return self.name

    @property
    def is_gguf(self) -> bool:
        """Whether it runs as it is."""
        return False

    @abstractmethod
    def key(self) -> str:
        """Changes when the contents do. Costs no download and no hashing of weights."""

    @abstractmethod
    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        """The checkpoint folder or GGUF file."""


@dataclass(frozen=True)
class LocalSource(Source):
    path: Path

    @property
    def is_gguf(self) -> bool:
        return not self.path.is_dir()

    def key(self) -> str:
        files = sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]
        read = [file for file in files if file == self.path or file.suffix in (".json", ".jinja", ".safetensors")]
        stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in read if file.is_file()]
        return short_hash(str(self.path), stats)

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        yield self.path


@dataclass(frozen=True)
class HubSource(Source):
    pinned: PinnedCheckpoint
    notice: str | None = None
    lists_all_files: bool = True

    @property
    def origin(self) -> str:
        return f"{self.pinned.repo}@{self.pinned.revision}"

    def key(self) -> str:
        return short_hash(self.origin)

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        if self.notice:
            _note_once(self.notice, reporter)
        yield fetch(self.pinned if self.lists_all_files else with_all_files(self.pinned), reporter)


@functools.cache
def _note_once(text: str, reporter: Reporter) -> None:
    reporter.note(text)


@dataclass(frozen=True)
class HubGguf(HubSource):
    """One ready file of a repository."""

    @property
    def is_gguf(self) -> bool:
        return True

    def key(self) -> str:
        return short_hash(self.origin, *self.pinned.files)

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        with super().opened(reporter) as folder:
            yield folder.joinpath(*self.pinned.files)


@dataclass(frozen=True)
class DemoDraft(Source):
    def key(self) -> str:
        # A zip ends with its members' checksums.
        with (paths.DEMO_DRAFT / "weights.npz").open("rb") as file:
            file.seek(-8192, 2)
            return short_hash(file.read(), (paths.DEMO_DRAFT / "config.json").read_bytes())

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        from dspark.runtime.models.demo import unpack_draft

        with tempfile.TemporaryDirectory(dir=paths.stored("models")) as folder:
            unpack_draft(paths.DEMO_DRAFT, Path(folder))
            yield Path(folder)


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    draft: Source | None = None
    target: Source | None = None
    """Set if the model is itself a pinned draft."""


def gguf_path(source: Source) -> Path | None:
    return source.path if isinstance(source, LocalSource) and source.is_gguf else None


def find_model(argument: str, unquantized: bool = False) -> Model:
    """A pinned name wins over a folder of the same name, which `./NAME` reaches."""
    lock = load_lockfile()
    name = argument.lower()
    if pair := lock.pairs.get(name):
        target = pair.unquantized if unquantized and pair.unquantized else pair.target
        return Model(name, _pinned(lock, target), _pinned(lock, pair.draft))

    name = next((key for key, pinned in lock.checkpoints.items() if pinned.repo.lower() == name), name)
    if name in (*lock.checkpoints, DEMO_DRAFT) and not ("/" in argument and Path(argument).exists()):
        targets = [_pinned(lock, pair.target) for pair in lock.pairs.values() if pair.draft == name]
        return Model(name, _pinned(lock, name), target=targets[0] if targets else None)

    path = Path(argument).expanduser()
    if argument and path.exists():
        # A Hub cache keeps a file's name on a link, so only folders are resolved.
        path = path.resolve() if path.is_dir() else path.absolute()
        if path.suffix in (".safetensors", ".json") and not path.is_dir():
            raise DsparkError(f"{argument} is one file of a checkpoint.", f"Pass its folder: {path.parent}")
        name = path.name if path.is_dir() else path.stem
        return Model(name, LocalSource(name, path))
    if REPO_NAME.fullmatch(argument) and not argument.endswith(".gguf") and not path.parent.is_dir():
        return Model(argument, HubSource(re.sub(".*/", "", argument), pin_repository(argument)))

    names = [*lock.pairs, *lock.checkpoints]
    close = difflib.get_close_matches(name, names, n=1)
    raise DsparkError(
        f"'{argument}' is not a known model, and there is no such file or folder.",
        f"Did you mean {close[0]}?"
        if close
        else f"Pass a checkpoint folder, a GGUF file, a Hub repository (owner/name), or one of: {', '.join(names)}.",
    )


def _pinned(lock: Lockfile, name: str) -> Source:
    if name == DEMO_DRAFT:
        return DemoDraft(name)
    pinned = lock.checkpoints[name]
    kind = HubGguf if [Path(file).suffix for file in pinned.files] == [".gguf"] else HubSource
    return kind(name, pinned, lock.notices.get(name), name not in lock.incomplete)
