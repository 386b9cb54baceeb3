"""The order in which a benchmark found the backends, for one model. docs/formats.md has the file."""

from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.host.backends import Backend
from dspark.runtime.records import read_record, write_record

VERSION = 1


@dataclass(frozen=True)
class Ranking:
    model: str
    backends: list[Backend]
    """The fastest first."""


def _read(path: Path) -> Ranking | None:
    """A damaged file only costs another benchmark."""
    ranking = read_record(path, Ranking, VERSION)
    return ranking if ranking and ranking.backends and Backend.auto not in ranking.backends else None


def load_ranking(model_key: str) -> Ranking | None:
    return _read(paths.home() / "rankings" / f"{model_key}.json")


def all_rankings() -> list[Ranking]:
    return [ranking for path in sorted(paths.home().glob("rankings/*.json")) if (ranking := _read(path))]


def forget_rankings() -> None:
    for path in filter(_read, list(paths.home().glob("rankings/*.json"))):
        path.unlink()


def save_ranking(model_key: str, ranking: Ranking) -> None:
    write_record(paths.stored("rankings") / f"{model_key}.json", ranking, VERSION)
