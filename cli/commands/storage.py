"""list, rm and clean."""

import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli.json_output import JsonOption, print_json
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.lockfile import Lockfile, load_lockfile
from dspark.runtime.modelfile.parts import SPLIT_PART, model_bytes
from dspark.runtime.models import catalog, inventory
from dspark.runtime.models.cleanup import free_all, old_builds, remove_models
from dspark.runtime.models.inventory import CHECKPOINT, READY_FILE, UNFINISHED, InUse, Stored
from dspark.runtime.models.other_stores.lookup import borrowed_files, closed_stores


def list_models(
    available: Annotated[
        bool, typer.Option("--available", help="Show the pinned models instead, with their sizes and licences.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the stored models and downloaded checkpoints, and Ollama's and LM Studio's models, with their sizes."""
    lock = load_lockfile()
    models, downloads = inventory.stored_models(lock), inventory.downloads(lock)
    linked = {model.path.resolve() for model in models}
    shown = [model for model in models if model.path.exists()]
    shown += [download for download in downloads if download.path.resolve() not in linked]
    names = {item.path: catalog.typed_names(lock, item, shown) for item in shown}
    if available:
        _list_available(lock, {name for item in shown if item.kind != UNFINISHED for name in names[item.path]}, as_json)
        return

    drafts = {pair.draft for pair in lock.pairs.values() if not pair.ordinary_draft}
    shown.sort(key=lambda item: (names[item.path][0].lower(), item.name in drafts))
    listed = [(names[item.path], item) for item in shown]
    listed += [([name], Stored(name, READY_FILE, file, parts=())) for name, file in borrowed_files().items()]
    for note in closed_stores():
        REPORTER.note(note)
    if as_json:
        print_json(
            [
                {
                    "models": typed,
                    "part": item.name,
                    "type": item.kind,
                    "bytes": _whole_size(item),
                    "path": item.path,
                }
                for typed, item in listed
            ]
        )
        return

    rows: list[tuple[str, ...]] = [("MODEL", "TYPE", "SIZE", "PART", "PATH")]
    for typed, item in listed:
        part = "-" if typed == [item.name] else item.name
        rows.append((",".join(typed), item.kind, human_size(_whole_size(item)), part, _short(item.path)))
    if listed:
        print(_table(rows), flush=True)
    else:
        REPORTER.note("No models are stored. To get a small one: dspark chat demo\ndspark list --available has more.")

    groups = {
        "models": models,
        "downloads": downloads,
        "engines": inventory.engines() + inventory.engine_sources(lock),
        "prompt state": inventory.prompt_states(),
    }
    if totals := [f"{name} {human_size(size)}" for name, items in groups.items() if (size := _size(items))]:
        REPORTER.note(f"\nIn all: {', '.join(totals)}.")


def _whole_size(item: Stored) -> int:
    """With what a link leads to, and with the files of a checkpoint that another program downloaded."""
    if SPLIT_PART.search(item.path.name):
        with suppress(DsparkError, OSError):
            return model_bytes(item.path)
    files = item.path.rglob("*") if item.kind == CHECKPOINT else [item.path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _list_available(lock: Lockfile, present: set[str], as_json: bool) -> None:
    if as_json:
        print_json([asdict(offer) | {"is_stored": offer.name in present} for offer in catalog.offers(lock)])
        return

    rows: list[tuple[str, ...]] = [("MODEL", "DOWNLOAD", "DRAFT", "STORED", "LICENCE")]
    for offer in catalog.offers(lock):
        marks = ["yes" if is_so else "-" for is_so in (offer.has_draft, offer.name in present)]
        rows.append((offer.name, human_size(offer.download_bytes), *marks, offer.licence))
    print(_table(rows), flush=True)
    REPORTER.note("\ndspark chat MODEL downloads one and runs it. MODEL can also be a Hub repository or a GGUF file.")


def remove(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="A name or a path that dspark list shows, or a folder.")
    ],
) -> None:
    """Free what dspark stored for a model: its GGUF files and its downloads. Your own files stay."""
    print(f"Freed {human_size(remove_models(models, load_lockfile(), REPORTER))}.")


def clean(yes: Annotated[bool, typer.Option("--yes", "-y", help="Free all of it without asking.")] = False) -> None:
    """Offer to free old builds, downloaded checkpoints and saved prompt state. Converted models keep running."""
    lock = load_lockfile()
    downloads = inventory.downloads(lock)
    groups = {
        "Old builds": old_builds(lock),
        "Downloaded checkpoints, needed only to convert": [item for item in downloads if item.kind == CHECKPOINT],
        "Unfinished files": [item for item in downloads if item.kind == UNFINISHED] + inventory.abandoned_work(lock),
        "Saved prompt state": inventory.prompt_states(),
    }
    converted = {model.repo for model in inventory.stored_models(lock) if model.kind != READY_FILE}
    offers = {title: idle for title, items in groups.items() if (idle := list(filter(_is_idle, items)))}
    if not offers:
        print("There is nothing to free.")
        return

    can_ask = bool(sys.stdin) and sys.stdin.isatty()
    freed = 0
    for title, items in offers.items():
        REPORTER.note(f"{title}:\n{_table([_offer(item, converted) for item in items])}")
        if yes or (can_ask and typer.confirm(f"Free {human_size(_size(items))}?", err=True)):
            freed += sum(free_all([item], REPORTER) for item in items)
    if not (yes or can_ask):
        raise DsparkError("Nothing was freed, as there is no terminal to ask in.", "To free all of it, add --yes.")
    print(f"Freed {human_size(freed)}.")


def _is_idle(item: Stored) -> bool:
    try:
        with inventory.claimed([item]):
            return True
    except InUse as error:
        REPORTER.note(f"{error.cause} It stays.")
        return False


def _offer(item: Stored, converted: set[str | None]) -> tuple[str, ...]:
    is_unused = item.kind == CHECKPOINT and item.repo not in converted
    return "", item.name, human_size(item.size), _short(item.path) + " (not converted yet)" * is_unused


def _size(items: list[Stored]) -> int:
    return sum(item.size for item in items)


def _short(path: Path) -> str:
    """The path with ~ for the home folder, where a shell would understand that."""
    home = os.path.expanduser("~")
    return f"~/{path.relative_to(home)}" if os.name != "nt" and path.is_relative_to(home) else str(path)


def _table(rows: list[tuple[str, ...]]) -> str:
    """One line a row, whatever the terminal's width, so that a path can be copied."""
    return table([list(map(printable, row)) for row in rows])
