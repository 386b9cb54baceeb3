"""list, rm and clean."""

import difflib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli.console import REPORTER, printable
from dspark.cli.sources import DEMO_DRAFT
from dspark.runtime import inventory, paths
from dspark.runtime.backends import GPU_BACKENDS
from dspark.runtime.build import engine_folder, work_folder
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.gpu_build import gpu_engine_folder, gpu_work_folder
from dspark.runtime.hub import unpin_repository
from dspark.runtime.inventory import CHECKPOINT, READY_FILE, UNFINISHED, UNREADABLE, InUse, Stored
from dspark.runtime.lock import Lock, load_lock
from dspark.runtime.toolchain import system_compiler, zig_folder


def list_models() -> None:
    """Show the stored models and downloaded checkpoints, with their sizes."""
    lock = load_lock()
    models, downloads = inventory.stored_models(lock), inventory.downloads(lock)
    linked = {model.path.resolve() for model in models}
    shown = [model for model in models if model.path.exists()]
    shown += [download for download in downloads if download.path.resolve() not in linked]

    rows: list[tuple[str, ...]] = [("MODEL", "TYPE", "SIZE", "PART OF", "PATH")]
    for item in sorted(shown, key=lambda item: item.name.lower()):
        pairs = ",".join(name for name in lock.pairs if item.name in _members(lock, name))
        size = item.size or inventory.size_of(item.path.resolve())
        rows.append((item.name, item.kind, human_size(size), pairs or "-", _short(item.path)))
    if shown:
        print(_table(rows), flush=True)
    else:
        REPORTER.note("No models are stored. To get a small one: dspark chat demo")

    groups = {
        "models": models,
        "downloads": downloads,
        "engines": inventory.engines() + inventory.engine_sources(lock),
        "prompt state": inventory.prompt_states(),
    }
    if totals := [f"{name} {human_size(size)}" for name, items in groups.items() if (size := _size(items))]:
        REPORTER.note(f"\nIn all: {', '.join(totals)}.")


def remove(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="A name or a path that dspark list shows, or a folder.")
    ],
) -> None:
    """Free what dspark stored for a model: its GGUF files and its downloads. Your own files stay."""
    lock = load_lock()
    stored = inventory.stored_models(lock) + inventory.downloads(lock)
    leaving = [model.lower() for model in models]
    chosen = {item.path: item for model in models for item in _stored_for(model, stored, lock, leaving)}
    # A link and the downloaded file behind it are one model.
    targets = {path.resolve() for path in chosen}
    items = [item for item in stored if item.path.resolve() in targets]

    with inventory.claimed(items):
        freed = sum(map(_free, items))
    still_stored = {item.repo for item in stored if item not in items}
    for repo in {item.repo for item in items if item.repo} - still_stored:
        unpin_repository(repo)
    print(f"Freed {human_size(freed)}.")


def _stored_for(argument: str, stored: list[Stored], lock: Lock, leaving: list[str]) -> list[Stored]:
    """As in other commands, a pinned name wins over a folder of the same name. Nothing here asks the Hub."""
    name, path = argument.lower(), Path(os.path.expanduser(argument))
    if name in lock.pairs:
        found = _stored_for_pair(name, stored, lock, leaving)
    elif name in lock.checkpoints:
        found = [item for item in stored if item.name == name and _is_pinned(item)]
    elif argument and path.exists():
        place = path.resolve()
        found = [item for item in stored if item.path.resolve() == place]
        source = place.name if path.is_dir() else path.stem
        found = found or [item for item in stored if not item.repo and item.name == source]
        if not found:
            raise DsparkError(
                f"dspark did not store {argument}, and has stored nothing for it.",
                "rm never deletes your own files. dspark list shows what it can free.",
            )
    else:
        found = [item for item in stored if name in _names(item)]
    if found:
        return found

    close = difflib.get_close_matches(name, {item.name for item in stored}, n=1)
    raise DsparkError(
        f"Nothing is stored for '{argument}'.",
        printable(f"Did you mean {close[0]}? " if close else "") + "dspark list shows what is.",
    )


def _stored_for_pair(pair: str, stored: list[Stored], lock: Lock, leaving: list[str]) -> list[Stored]:
    """A draft stays while another stored model uses it."""
    present = {item.name for item in stored}
    staying = [name for name, other in lock.pairs.items() if name not in leaving and other.target in present]
    names = _members(lock, pair).difference(*(_members(lock, name) for name in staying))
    return [item for item in stored if item.name in names and _is_pinned(item)]


def _is_pinned(item: Stored) -> bool:
    """False for a file that came from the user's folder of the same name. The packaged draft has no repository."""
    return bool(item.repo) or item.kind == UNREADABLE or item.name == DEMO_DRAFT


def _members(lock: Lock, name: str) -> set[str]:
    pair = lock.pairs[name]
    return {member for member in (pair.target, pair.draft, pair.unquantized) if member}


def _names(item: Stored) -> set[str]:
    return {name.lower() for name in (item.name, item.repo, item.path.name, item.path.stem) if name}


def clean(yes: Annotated[bool, typer.Option("--yes", "-y", help="Free all of it without asking.")] = False) -> None:
    """Offer to free old builds, downloaded checkpoints and saved prompt state. Converted models keep running."""
    lock = load_lock()
    downloads = inventory.downloads(lock)
    groups = {
        "Old builds": _old_builds(lock),
        "Downloaded checkpoints, needed only to convert": [item for item in downloads if item.kind == CHECKPOINT],
        "Unfinished files": [item for item in downloads if item.kind == UNFINISHED] + inventory.abandoned_conversions(),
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
            for item in items:
                with inventory.claimed([item]):
                    freed += _free(item)
    if not (yes or can_ask):
        raise DsparkError("Nothing was freed, as there is no terminal to ask in.", "To free all of it, add --yes.")
    print(f"Freed {human_size(freed)}.")


def _old_builds(lock: Lock) -> list[Stored]:
    current = [engine_folder(stock=False), engine_folder(stock=True), work_folder(stock=False)]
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
        if not any(
            path.resolve().is_relative_to(part.resolve()) for path in current for part in (item.path, *item.parts)
        )
    ]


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


def _free(item: Stored) -> int:
    freed = inventory.free(item)
    REPORTER.note(f"Removed {item.name} ({item.kind}, {human_size(freed)}).")
    return freed


def _size(items: list[Stored]) -> int:
    return sum(item.size for item in items)


def _short(path: Path) -> str:
    """As a shell would take it."""
    home = os.path.expanduser("~")
    return f"~/{path.relative_to(home)}" if os.name != "nt" and path.is_relative_to(home) else str(path)


def _table(rows: list[tuple[str, ...]]) -> str:
    """One line a row, whatever the terminal's width, so that a path can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(printable("  ".join(map(str.ljust, row, widths)).rstrip()) for row in rows)
