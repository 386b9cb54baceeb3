"""What Git would ignore in a folder."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from dspark.runtime.text import decode_text

if TYPE_CHECKING:
    from dulwich.ignore import IgnoreFilter


@dataclass(frozen=True)
class IgnoreRules:
    filters: tuple[tuple[Path, "IgnoreFilter"], ...] = ()
    """Each with the folder that its patterns are relative to. The innermost comes first, and wins."""

    @classmethod
    def above(cls, folder: Path) -> Self:
        """The rules that a folder inherits in its repository. One that is ignored, and named anyway, inherits none."""
        lineage = [folder, *folder.parents]
        if not (root := next((each for each in lineage if os.path.exists(each / ".git")), None)):
            return cls()
        rules = cls()._with_file(root, root / ".git/info/exclude")
        for inner in reversed(lineage[: lineage.index(root)]):
            if (rules := rules.within(inner.parent)).ignores(inner, is_folder=True):
                return cls()
        return rules

    def within(self, folder: Path) -> Self:
        return self._with_file(folder, folder / ".gitignore")

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for base, rules in self.filters:
            name = os.fsencode(path.relative_to(base).as_posix())
            for pattern in reversed(rules.patterns):
                if pattern.matches(name, is_folder):
                    return pattern.is_exclude
        return False

    def _with_file(self, base: Path, file: Path) -> Self:
        if not os.path.isfile(file):
            return self
        from dulwich.ignore import IgnoreFilter, read_ignore_patterns

        lines = io.BytesIO(os.fsencode(decode_text(file.read_bytes(), errors="replace")))
        return type(self)(((base, IgnoreFilter(read_ignore_patterns(lines))), *self.filters))
