"""Turns the name of a file, a folder or a wildcard into the files to read."""

import glob
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dspark.cli.documents.ignoring import IgnoreRules
from dspark.cli.documents.reading import is_binary, is_blank
from dspark.runtime.errors import DsparkError

NAMES_PER_REASON = 3


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)
    left_out: dict[Path, str] = field(default_factory=dict)
    """Each with its reason, in a word or two. A folder stands for all that is in it."""

    @property
    def note(self) -> str | None:
        """One line about what was left out."""
        groups = []
        for reason in sorted(set(self.left_out.values())):
            names = [" ".join(str(path).splitlines()) for path, why in self.left_out.items() if why == reason]
            more = f" and {len(names) - NAMES_PER_REASON} more" * (len(names) > NAMES_PER_REASON)
            groups.append(f"{len(names)} {reason} ({', '.join(names[:NAMES_PER_REASON])}{more})")
        return f"Left out: {'; '.join(groups)}." if groups else None


def find_files(name: str) -> Found:
    """At least one file, sorted by path. A file that is named itself is never left out."""
    return find_all([name])


def find_all(names: Iterable[str], are_matches: bool = False) -> Found:
    """The files of several names, in their order, and each once. `are_matches` says that a shell made the names."""
    found, names = Found(), list(names)
    for name in names:
        path = os.path.expanduser(name)
        if not os.path.exists(path):
            matches = _matches(name)
        elif are_matches or os.path.isdir(path):
            matches = [Path(path)]
        else:
            found.files.append(Path(path))
            continue
        for match in matches:
            if not match.is_dir():
                _add_file(found, match)
            elif "**" not in name:  # which matches the files inside as well
                _add_folder(found, match, match.resolve(), IgnoreRules.above(match.resolve()))
    first_names = {os.path.abspath(path): path for path in reversed(found.files)}
    found.files = list(dict.fromkeys(first_names[os.path.abspath(path)] for path in found.files))
    found.left_out = {path: why for path, why in found.left_out.items() if os.path.abspath(path) not in first_names}
    if not found.files:
        raise DsparkError(f"There is nothing to read in {', '.join(names)}.", found.note or "Check the path.")
    return found


def _matches(name: str) -> list[Path]:
    pattern = os.path.expanduser(name)
    if not set(pattern) & set("*?[{"):
        raise DsparkError(f"There is no file at {name}.", "Check the path.")
    # Square brackets are more often part of a folder's name than of a wildcard.
    found = glob.glob(pattern.replace("[", "[[]"), recursive=True) or glob.glob(pattern, recursive=True)
    if not found:
        raise DsparkError(
            f"No file matches {name}.",
            "Check the path. A wildcard can hold *, ? and [], and ** for folders at any depth, but not {}.",
        )
    return sorted(map(Path, found), key=lambda path: path.parts)


def _add_folder(found: Found, folder: Path, real_folder: Path, rules: IgnoreRules) -> None:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        found.left_out[folder] = "unreadable"
        return
    rules = rules.within(real_folder)
    for entry in entries:
        path, is_folder = folder / entry.name, entry.is_dir(follow_symlinks=False)
        if _is_hidden(entry):
            found.left_out[path] = "hidden"
        elif rules.ignores(real_folder / entry.name, is_folder):
            found.left_out[path] = "ignored by .gitignore"
        elif is_folder:
            _add_folder(found, path, real_folder / entry.name, rules)
        elif entry.is_symlink():  # it may lead in a circle, or to something private outside the folder
            found.left_out[path] = "linked"
        else:
            _add_file(found, path)


def _add_file(found: Found, path: Path) -> None:
    try:
        if not stat.S_ISREG(path.stat().st_mode) or is_binary(path):
            found.left_out[path] = "binary"
        elif is_blank(path):
            found.left_out[path] = "empty"
        else:
            found.files.append(path)
    except OSError:
        found.left_out[path] = "unreadable"


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    """Office keeps a file that starts with ~$ beside each open document."""
    attributes = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0) if os.name == "nt" else 0
    return entry.name.startswith((".", "~$")) or bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)
