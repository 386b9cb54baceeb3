"""Frees the stored files that belong to a model, and finds the builds that are out of date."""

import os
from collections.abc import Sequence
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.build import engine_folder, work_folder
from dspark.runtime.engine.gpu_build import gpu_engine_folder, gpu_work_folder
from dspark.runtime.engine.toolchain import system_compiler, zig_folder
from dspark.runtime.engine.web_app import app_folder
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.files import human_size
from dspark.runtime.host.backends import GPU_BACKENDS
from dspark.runtime.lockfile import Lockfile
from dspark.runtime.models import inventory
from dspark.runtime.models.hub import unpin_repository
from dspark.runtime.models.hub_names import matching_files, parse_hub_name
from dspark.runtime.models.inventory import CHECKPOINT, UNFINISHED, UNREADABLE, Stored
from dspark.runtime.models.other_stores.lookup import find_borrowed
from dspark.runtime.models.resolve import DEMO_DRAFT, may_be_borrowed
from dspark.runtime.progress import Reporter


def remove_models(models: Sequence[str], lock: Lockfile, reporter: Reporter) -> int:
    """Frees all that is stored for these models, or nothing if any of it is in use. Returns the bytes freed."""
    stored = inventory.stored_models(lock) + inventory.downloads(lock)
    leaving = [model.lower() for model in models]
    # A link and the downloaded file behind it are one model.
    targets = {item.path.resolve() for model in models for item in _stored_for(model, stored, lock, leaving)}
    items = [item for item in stored if item.path.resolve() in targets]

    freed = free_all(items, reporter)
    still_stored = {item.repo for item in stored if item not in items}
    for repo in {item.repo for item in items if item.repo} - still_stored:
        unpin_repository(repo)
    return freed


def free_all(items: list[Stored], reporter: Reporter) -> int:
    total = 0
    with inventory.claimed(items):
        for item in items:
            total += (freed := inventory.free(item))
            reporter.note(f"Removed {item.name} ({item.kind}, {human_size(freed)}).")
    return total


def _stored_for(argument: str, stored: list[Stored], lock: Lockfile, leaving: list[str]) -> list[Stored]:
    """As in other commands, a pinned name wins over a folder of the same name. Nothing here asks the Hub."""
    name, path = argument.lower(), Path(os.path.expanduser(argument))
    if name in lock.pairs:
        found = _stored_for_pair(name, stored, lock, leaving)
    elif name in lock.checkpoints:
        found = [item for item in stored if (item.name == name and _is_pinned(item)) or item.made_for == name]
    elif os.path.exists(os.path.expanduser(argument)):
        place = path.resolve()
        found = [item for item in stored if item.path.resolve() == place]
        source = place.name if path.is_dir() else path.stem
        found = found or [item for item in stored if (not item.repo and item.name == source) or item.made_for == source]
        if not found:
            raise DsparkError(
                f"dspark did not store {argument}, and has stored nothing for it.",
                "rm never deletes your own files. dspark list shows what it can free.",
            )
    elif not any(name in _names(item) for item in stored) and (borrowed := _borrowed_name(argument)):
        if not (found := [item for item in stored if item.path.stem.rpartition("-")[0] == f"{borrowed}-{item.kind}"]):
            raise DsparkError(
                f"{argument} belongs to another program, and dspark has stored nothing for it.",
                "rm never deletes from Ollama's or LM Studio's folders. Remove it in that program.",
            )
    elif hub_name := parse_hub_name(argument):
        found = [item for item in stored if (item.repo or "").lower() == hub_name.repo.lower()]
        if hub_name.gguf:
            found = [item for item in found if matching_files(Path(hub_name.gguf).name, [item.path.name])]
    else:
        found = [item for item in stored if name in _names(item)]
    if found:
        return found

    raise DsparkError(
        f"Nothing is stored for '{argument}'.",
        did_you_mean(name, {item.name for item in stored}) + "dspark list shows what is.",
    )


def _borrowed_name(argument: str) -> str | None:
    """What the files are called that dspark makes from a model of Ollama's or LM Studio's."""
    model = find_borrowed(argument) if may_be_borrowed(argument) else None
    return model.source.name[:80] if model else None


def _stored_for_pair(pair: str, stored: list[Stored], lock: Lockfile, leaving: list[str]) -> list[Stored]:
    """A model stays while it is half of another pair that is stored."""

    def is_stored(other: str) -> bool:
        present = {item.name for item in stored if is_part_of(lock, other, item)}
        return {lock.pairs[other].target, lock.pairs[other].draft} <= present

    staying = [other for other in lock.pairs if other not in leaving and is_stored(other)]
    parts = [item for item in stored if is_part_of(lock, pair, item) and _is_pinned(item)]
    return [item for item in parts if not any(is_part_of(lock, other, item) for other in staying)]


def _is_pinned(item: Stored) -> bool:
    """False for a file that came from the user's folder of the same name. The packaged draft has no repository."""
    return bool(item.repo) or item.kind == UNREADABLE or item.name == DEMO_DRAFT


def is_part_of(lock: Lockfile, pair_name: str, item: Stored) -> bool:
    pair = lock.pairs[pair_name]
    if item.made_for not in (None, pair.target):
        return False
    if pair.quantize and item.name == pair.target:
        return item.kind in (pair.quantize, CHECKPOINT, UNFINISHED, UNREADABLE)
    return item.name in (pair.target, pair.draft, pair.unquantized)


def _names(item: Stored) -> set[str]:
    return {name.lower() for name in (item.name, item.repo, item.path.name, item.path.stem) if name}


def old_builds(lock: Lockfile) -> list[Stored]:
    current = [engine_folder(stock=False), engine_folder(stock=True), work_folder(stock=False), app_folder()]
    for backend in GPU_BACKENDS:
        current += [gpu_engine_folder(backend), gpu_engine_folder(backend, stock=True), gpu_work_folder(backend)]
    current.append(paths.home() / "sources" / f"{lock.engine.package}-{lock.engine.version}.tar.gz")
    if not system_compiler():
        current.append(zig_folder())
    if chosen := os.environ.get("DSPARK_ENGINE"):
        current.append(Path(chosen))
    return [
        item
        for item in inventory.engines() + inventory.engine_sources(lock)
        if not any(path.resolve().is_relative_to(place.resolve()) for path in current for place in _places(item))
    ]


def _places(item: Stored) -> list[Path]:
    """An engine and its work folder go by one name."""
    return [item.path, item.path.with_name(f"{item.path.name}.work")]
