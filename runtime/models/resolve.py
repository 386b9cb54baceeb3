"""What a MODEL argument names: a pinned model, a Hub repository, a folder, a GGUF file or another program's model."""

import functools
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.files import short_hash
from dspark.runtime.lockfile import Lockfile, PinnedAdapter, PinnedCheckpoint, load_lockfile
from dspark.runtime.models.hub_names import HubName, matching_files, parse_hub_name
from dspark.runtime.models.local import ADAPTER_CONFIG, explain_absence, model_at, refuse_question
from dspark.runtime.progress import SILENT, Reporter

DEFAULT_MODEL = "minicpm5-2b"
DEMO_DRAFT = "demo-dspark"
OLLAMA, LM_STUDIO = "ollama:", "lmstudio:"


@dataclass(frozen=True)
class Source(ABC):
    name: str
    quantized_to: str | None = field(default=None, kw_only=True)
    """Its default type, if that is made by quantizing and not by converting."""

    @property
    def argument(self) -> str:
        """Its name as a command takes it."""
        return self.name

    @property
    def origin(self) -> str:
        """Its name as a converted file records it."""
        return self.name

    @property
    def is_gguf(self) -> bool:
        """Whether it runs as it is."""
        return False

    @property
    def place(self) -> Path | None:
        """Its path, if that is what it goes by."""
        return None

    @property
    def base(self) -> "Source | None":
        """For an adapter, the checkpoint that it is merged into."""
        return None

    def is_at_hand(self) -> bool:
        """Whether opening it needs no download."""
        return True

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

    @property
    def place(self) -> Path | None:
        return self.path

    def key(self) -> str:
        files = sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]
        files += sorted(self.path.glob("additional_chat_templates/*")) + sorted(self.path.glob("*_Pooling/*"))
        if self.path / "modules.json" in files:  # which may give the pooling's folder any name
            files += [file for file in sorted(self.path.glob("*/config.json")) if file not in files]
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
    hub_name: str | None = None
    """As it was typed, if models.lock does not list it."""

    @property
    def argument(self) -> str:
        return self.hub_name or self.name

    @property
    def origin(self) -> str:
        return f"{self.pinned.repo}@{self.pinned.revision}"

    def key(self) -> str:
        return short_hash(f"{self.pinned.repo}@{self.pinned.first_revision or self.pinned.revision}")

    def is_at_hand(self) -> bool:
        from dspark.runtime.models.download import is_cached

        return is_cached(self._complete())

    def _complete(self, reporter: Reporter = SILENT) -> PinnedCheckpoint:
        from dspark.runtime.models.hub import with_all_files

        return self.pinned if self.lists_all_files else with_all_files(self.pinned, reporter)

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        from dspark.runtime.models.download import fetch
        from dspark.runtime.models.preview import check_before_download

        if self.notice:
            _note_once(self.notice, reporter)
        # A pinned model is known to work, and an adapter is small.
        if self.hub_name and not isinstance(self.pinned, PinnedAdapter) and not self.is_at_hand():
            check_before_download(self.pinned, reporter)
        yield fetch(self._complete(reporter), reporter)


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


class Model(NamedTuple):
    name: str
    source: Source
    draft: Source | None = None
    target: Source | None = None
    """Set if the model is itself a pinned draft."""


def gguf_path(source: Source) -> Path | None:
    return source.path if isinstance(source, LocalSource) and source.is_gguf else None


def holds_adapter(source: Source) -> bool:
    """Whether it is a PEFT adapter, with no whole model beside it."""
    if isinstance(source, LocalSource) and os.path.isfile(source.path / ADAPTER_CONFIG):
        return not (os.path.isfile(source.path / "config.json") and any(source.path.glob("model*.safetensors")))
    return isinstance(source, HubSource) and isinstance(source.pinned, PinnedAdapter)


def may_be_borrowed(argument: str) -> bool:
    """Whether to look in Ollama's and LM Studio's stores: for a name with their prefix, or one that means nothing else."""
    if os.path.lexists(os.path.expanduser(argument)):
        return False
    if argument.lower().startswith((OLLAMA, LM_STUDIO)):
        return True
    lock = load_lockfile()
    is_pinned = argument.lower() in (*lock.pairs, *lock.checkpoints, DEMO_DRAFT)
    return not is_pinned and bool(re.fullmatch(r"\w[\w.:-]*", argument)) and not argument.endswith(".gguf")


def find_model(argument: str, unquantized: bool = False, reporter: Reporter = SILENT, base: str | None = None) -> Model:
    """`base` is for an adapter, in place of the one that it names. It also applies one that lies beside a whole model."""
    model = find_plain_model(argument, unquantized, reporter)
    if base and not takes_base(model.source):
        raise DsparkError(f"--base is for a PEFT adapter, and {argument} is not one.", "Leave out --base.")
    if base or holds_adapter(model.source):
        from dspark.runtime.models.adapters import adapted_model

        return adapted_model(model, base)
    return model


def takes_base(source: Source) -> bool:
    return holds_adapter(source) or bool(source.place and os.path.isfile(source.place / ADAPTER_CONFIG))


def find_plain_model(argument: str, unquantized: bool = False, reporter: Reporter = SILENT) -> Model:
    """A pinned name wins over a folder of the same name, which `./NAME` reaches."""
    lock = load_lockfile()
    name = argument.lower()
    if pair := lock.pairs.get(name):
        target = _pinned(lock, pair.unquantized if unquantized and pair.unquantized else pair.target)
        return Model(
            name, replace(target, quantized_to=None if unquantized else pair.quantize), _pinned(lock, pair.draft)
        )
    if name in (*lock.checkpoints, DEMO_DRAFT):
        return _pinned_model(lock, name)

    path = Path(os.path.expanduser(argument))
    if os.path.exists(os.path.expanduser(argument)):
        found = model_at(path, argument)
        name = found.name if found.is_dir() else (found if path.is_dir() else path).stem
        return Model(name, LocalSource(name, found))
    explain_absence(path, argument)
    known = [*lock.pairs, *lock.checkpoints]
    if may_be_borrowed(argument):
        from dspark.runtime.models.other_stores.lookup import borrowed_files, find_borrowed

        if borrowed := find_borrowed(argument):
            return borrowed
        known += borrowed_files()
    if hub_name := parse_hub_name(argument):
        if name_in_lock := pinned_name(lock, hub_name):
            return _pinned_model(lock, name_in_lock)
        if hub_name.has_host or not os.path.isdir(path.parent):  # or else it is a mistyped path
            return _hub_model(hub_name, argument, reporter)

    refuse_question(argument)
    raise DsparkError(
        f"'{argument}' is not a known model, and there is no such file or folder.",
        did_you_mean(name, known).strip()
        or "Pass a checkpoint folder, a GGUF file, a Hub repository (owner/name), or a name such as demo from "
        "dspark list --available.",
    )


def pinned_name(lock: Lockfile, hub_name: HubName) -> str | None:
    for name, pinned in lock.checkpoints.items():
        is_same = pinned.repo.lower() == hub_name.repo.lower() and hub_name.revision in ("main", pinned.revision)
        if is_same and (not hub_name.gguf or matching_files(hub_name.gguf, pinned.files)):
            return name
    return None


def _pinned_model(lock: Lockfile, name: str) -> Model:
    targets = [pair.target for pair in lock.pairs.values() if pair.draft == name and not pair.ordinary_draft]
    return Model(name, _pinned(lock, name), target=_pinned(lock, targets[0]) if targets else None)


def _pinned(lock: Lockfile, name: str) -> Source:
    if name == DEMO_DRAFT:
        return DemoDraft(name)
    pinned = lock.checkpoints[name]
    return _kind_of(pinned)(name, pinned, lock.notices.get(name), name not in lock.incomplete)


def _hub_model(hub_name: HubName, argument: str, reporter: Reporter) -> Model:
    from dspark.runtime.models.hub import pin_repository

    pinned = pin_repository(hub_name, reporter)
    return Model(str(hub_name), _kind_of(pinned)(hub_name.repo.partition("/")[2], pinned, hub_name=argument))


def _kind_of(pinned: PinnedCheckpoint) -> type[HubSource]:
    return HubGguf if [Path(file).suffix for file in pinned.files] == [".gguf"] else HubSource
