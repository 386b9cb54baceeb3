"""The order in which a benchmark found the backends, for one model. docs/formats.md has the file."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.files import whole_file
from dspark.runtime.host.backends import Backend

VERSION = 1


@dataclass(frozen=True)
class Ranking:
    model: str
    backends: Sequence[Backend]
    """The fastest first."""


def _read(path: Path) -> Ranking | None:
    """A damaged file only costs another benchmark."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        backends = [Backend(name) for name in stored["backends"] if name != Backend.auto]
        if stored["version"] == VERSION and backends:
            return Ranking(str(stored["model"]), backends)
    return None


def load_ranking(model_key: str) -> Ranking | None:
    return _read(paths.home() / "rankings" / f"{model_key}.json")


def all_rankings() -> list[Ranking]:
    return [ranking for path in sorted(paths.home().glob("rankings/*.json")) if (ranking := _read(path))]


def save_ranking(model_key: str, ranking: Ranking) -> None:
    stored = {"version": VERSION, "model": ranking.model, "backends": list(ranking.backends)}
    with whole_file(paths.stored("rankings") / f"{model_key}.json") as partial:
        partial.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
