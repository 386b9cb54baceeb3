"""The one error that users are meant to see."""

from collections.abc import Iterable
from typing import Any


class DsparkError(Exception):
    """What went wrong, and what to do next."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        """For pickle, whose default calls the constructor with the message alone."""
        return _rebuilt, (type(self), *self.args), vars(self)


def _rebuilt(kind: type[DsparkError], *args: object) -> DsparkError:
    return kind.__new__(kind, *args)


def did_you_mean(word: str, choices: Iterable[str], likeness: float = 0.6) -> str:
    """Gives "Did you mean X? " for the closest choice, or nothing if no choice is alike enough."""
    import difflib

    return "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(word, list(choices), 1, likeness))
