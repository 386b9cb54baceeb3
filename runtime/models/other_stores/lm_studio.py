"""LM Studio's store: GGUF files in folders named PUBLISHER/REPOSITORY."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.parts import SPLIT_PART, is_later_part
from dspark.runtime.text import read_text

HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
HOME_POINTER = "~/.lmstudio-home-pointer"


def store_folders() -> list[Path]:
    if chosen := os.environ.get("DSPARK_LMSTUDIO_MODELS"):
        return [_path(chosen)]
    with suppress(OSError, DsparkError):
        if home := read_text(_path(HOME_POINTER)).strip():
            return [_models_folder(_path(home))]
    return [_models_folder(_path(home)) for home in HOMES]


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _models_folder(home: Path) -> Path:
    with suppress(OSError, ValueError, KeyError, TypeError):
        if chosen := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
            return _path(chosen)
    return home / "models"


def _files() -> dict[str, Path]:
    """By PUBLISHER/REPOSITORY/FILE, without the file's ending. A repository may have a subfolder for each type."""
    found: dict[str, Path] = {}
    for folder in store_folders():
        with suppress(OSError):
            for file in sorted(file for depth in (2, 3) for file in folder.glob("*/" * depth + "[!.]*.gguf")):
                if not (is_later_part(file.name) or re.search("mmproj|imatrix", file.name, re.IGNORECASE)):
                    found.setdefault(_without_ending(file.relative_to(folder).as_posix()), file)
    return {name: file for name, file in found.items() if os.path.isfile(file)}


def _without_ending(name: str) -> str:
    return SPLIT_PART.sub("", name).removesuffix(".gguf")


def lm_studio_models() -> dict[str, Path]:
    """Each goes by its file's name, and also by its folders if another file has the same."""
    files = _files()
    counts = Counter(Path(name).name.lower() for name in files)
    return {Path(name).name if counts[Path(name).name.lower()] == 1 else name: file for name, file in files.items()}


def find_in_lm_studio(name: str) -> Path | None:
    """`name` is a file's or a repository's, with or without the folders before it."""
    wanted, files = f"/{_without_ending(name).lower()}", _files()
    matches = [each for each in files if f"/{each.lower()}".endswith(wanted)]
    matches = matches or [each for each in files if f"/{'/'.join(each.lower().split('/')[:2])}".endswith(wanted)]
    if len(matches) > 1:
        raise DsparkError(
            f"LM Studio has {len(matches)} files for {name}.",
            f"Name one of them: {', '.join(f'lmstudio:{each}' for each in matches)}",
        )
    return files[matches[0]] if matches else None
