"""A prompt that names a row's columns as {column}."""

import json
import re
from collections.abc import Collection
from typing import Any

from dspark.runtime.errors import DsparkError, did_you_mean

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
"""Not str.format, to which a dot or a colon in a column's name means something."""
NAMES_SHOWN = 20


def cell_text(value: Any) -> str:
    """Text stays as it is, null is empty, and any other value is written as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        placeholders = [found for found in PLACEHOLDER.finditer(text) if found[1] is not None]
        self.columns = list(dict.fromkeys(found[1].strip() for found in placeholders))
        self._spellings: dict[str, str] = {}
        """A column's own name, where the template has it in another case."""
        self._prefix_end = placeholders[0].start() if placeholders else len(text)

    @property
    def prefix(self) -> str:
        """What every row's prompt starts with."""
        return Template(self.text[: self._prefix_end]).fill({})

    def match(self, columns: Collection[str], source: str) -> None:
        """Finds a column for each name, or refuses."""
        named = [f"{{{column}}}" for column in columns if column]
        listed = ", ".join(named[:NAMES_SHOWN]) + ", ..." * (len(named) > NAMES_SHOWN)
        if not self.columns:
            raise DsparkError(
                "The template names no column, so every row would get the same prompt.",
                f"Add one of the columns of {source}: {listed}.",
            )
        for name in self.columns:
            if len(alike := [column for column in columns if column.casefold() == name.casefold()]) == 1:
                self._spellings[name] = alike[0]
        if unknown := [name for name in self.columns if not name or self._spellings.get(name, name) not in columns]:
            raise DsparkError(
                f"The template names {{{unknown[0]}}}, and {source} has no such column. It has: {listed}.",
                f"{did_you_mean(unknown[0], columns)}The first row of a CSV file must name the columns, with no title "
                "above it. For a brace that is part of the prompt, write {{ or }}.",
            )

    def fill(self, cells: dict[str, Any]) -> str:
        cells = cells | {name: cells[column] for name, column in self._spellings.items() if column in cells}
        if missing := [name for name in self.columns if name not in cells]:
            raise DsparkError(f"The row has no {missing[0]}.", "Add it to the input.")
        return PLACEHOLDER.sub(
            lambda found: found[0][0] if found[1] is None else cell_text(cells[found[1].strip()]), self.text
        )
