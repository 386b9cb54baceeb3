"""A PEFT adapter as a model: which base it is merged into, and which draft comes with that."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.lockfile import PinnedAdapter, load_lockfile
from dspark.runtime.models.hub_names import parse_hub_name
from dspark.runtime.models.resolve import (
    HubSource,
    LocalSource,
    Model,
    Source,
    find_plain_model,
    holds_adapter,
    pinned_name,
)
from dspark.runtime.progress import SILENT, Reporter

NAME_THE_BASE = "Name the model that it was trained on with --base: a pinned name, a Hub repository or a folder."
CACHED_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\](\w+)[/\\]?$")


@dataclass(frozen=True)
class AdapterSource(Source):
    adapter: Source
    base_name: str | None
    """As a MODEL argument."""

    @property
    def argument(self) -> str:
        return self.adapter.argument

    @property
    def origin(self) -> str:
        return self.adapter.origin

    @property
    def place(self) -> Path | None:
        return self.adapter.place

    @property
    def base(self) -> Source:
        return self._found_base

    @functools.cached_property
    def _found_base(self) -> Source:
        """Looked for only when needed, since the model's name is also asked for where --base is not known."""
        if not self.base_name:
            raise DsparkError(f"The adapter {self.name} does not say what its base is.", NAME_THE_BASE)
        try:
            base = find_plain_model(self.base_name, unquantized=True).source
        except DsparkError as error:
            raise DsparkError(
                f"The base of the adapter {self.name}, {self.base_name}, was not found. {error.cause}", NAME_THE_BASE
            ) from error
        if base.is_gguf or holds_adapter(base):
            raise DsparkError(
                f"The base of {self.name}, {self.base_name}, is {'a GGUF file' if base.is_gguf else 'an adapter too'}, "
                "and merging needs a whole checkpoint.",
                NAME_THE_BASE,
            )
        return base

    def is_at_hand(self) -> bool:
        return self.adapter.is_at_hand() and self.base.is_at_hand()

    def key(self) -> str:
        return short_hash(self.adapter.key(), self.base.key())

    @contextmanager
    def opened(self, reporter: Reporter = SILENT) -> Iterator[Path]:
        """The adapter's own folder. What cannot be merged is refused here, before the base is downloaded."""
        from dspark.convert.lora.adapter import Adapter

        with self.adapter.opened(reporter) as folder:
            yield Adapter(folder).folder


def adapted_model(adapter: Model, base: str | None) -> Model:
    base = base or _own_base(adapter.source)
    source = AdapterSource(adapter.source.name, adapter.source, base)
    return Model(adapter.name, source, _draft_of(base) if base else None)


def _own_base(adapter: Source) -> str | None:
    """The base that the adapter names. Only an adapter on this computer can mean a folder here."""
    if isinstance(adapter, HubSource) and isinstance(adapter.pinned, PinnedAdapter):
        name, revision = adapter.pinned.base, adapter.pinned.base_revision
    elif isinstance(adapter, LocalSource):
        from dspark.convert.adapters import ADAPTER_CONFIG, named_base
        from dspark.convert.config import read_json

        name, revision = named_base(read_json(adapter.path / ADAPTER_CONFIG))
        # A relative path starts where the training ran, which is usually above the adapter.
        places = [folder / os.path.expanduser(name) for folder in (*adapter.path.parents, Path.cwd()) if name]
        if found := next((place for place in places if os.path.isfile(place / "config.json")), None):
            return str(found)
    else:
        return None
    if snapshot := CACHED_SNAPSHOT.search(name):
        name, revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        return f"hf.co/{name}/tree/{revision}" if revision else f"hf.co/{name}"
    return name if name and isinstance(adapter, LocalSource) else None


def _draft_of(base: str) -> Source | None:
    """The draft of the pinned pair that the base is, or is the target of."""
    lock, name = load_lockfile(), base.lower()
    if name not in (*lock.pairs, *lock.checkpoints) and not os.path.exists(base) and (on_hub := parse_hub_name(base)):
        name = pinned_name(lock, replace(on_hub, revision="main")) or name
    for pair_name, pair in lock.pairs.items():
        if name == pair_name or (name in (pair.target, pair.unquantized) and not pair.ordinary_draft):
            return find_plain_model(pair_name).draft
    return None
