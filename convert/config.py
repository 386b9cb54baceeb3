"""A checkpoint's JSON files, with errors that name the file and the key."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError

GET_IT_AGAIN = "Restore the file from the model's repository."


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise DsparkError(
                f"{path} is a Git LFS pointer, not the file itself.",
                f"Run `git lfs pull` in {path.parent}, or download the model again.",
            )


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """Reads a JSON file. It may have a byte-order mark or be UTF-16, as Windows editors write it."""
    if not path.is_file():
        if required:
            raise DsparkError(f"{path.parent} has no {path.name}.", GET_IT_AGAIN)
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise DsparkError(f"{path} is not valid JSON: {error}.", GET_IT_AGAIN) from error
    if not isinstance(content, dict):
        raise DsparkError(f"{path} does not hold a JSON object.", GET_IT_AGAIN)
    return content


def own_or_inherited(name: str, folder: Path, base: Path | None) -> Path:
    """A folder's file. An adapter has its base's, unless it was saved with one of its own."""
    return base / name if base and not (folder / name).is_file() else folder / name


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]

    def wrong(self, key: str, wanted: str) -> DsparkError:
        found = f"is {json.dumps(self.values[key])}" if key in self.values else "is missing"
        return DsparkError(f"`{key}` in {self.path} {found}; it must be {wanted}.", GET_IT_AGAIN)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value != int(value):
            raise self.wrong(key, f"a whole number, at least {least}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38 or not math.isfinite(value):
            raise self.wrong(key, "a positive number")
        return float(value)

    def switch(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Config(self.path, value)
