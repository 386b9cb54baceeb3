"""The files that make up a model: one, or those that llama-gguf-split made of it."""

import re
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import read_header

SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def is_later_part(name: str) -> bool:
    return bool((found := SPLIT_PART.search(name)) and int(found[1]) > 1)


def parts_of(model: Path) -> list[Path]:
    """The engine is given the first, and finds the others beside it by their names."""
    found = SPLIT_PART.search(model.name)
    # The fields of a split come last, where a brief header may have ended.
    fields = read_header(model, brief=not found).fields
    if (count := fields.get("split.count", 1)) <= 1:
        return [model]

    number = fields.get("split.no", 0) + 1
    if not found or (int(found[1]), int(found[2])) != (number, count):
        raise DsparkError(
            f"{model} is part {number} of a model in {count} files, and has been renamed.",
            f"Keep the parts in one folder, with names like NAME-00001-of-{count:05}.gguf, and pass the first.",
        )
    stem = model.name[: found.start()]
    parts = [model.with_name(f"{stem}-{index + 1:05}-of-{count:05}.gguf") for index in range(count)]
    if number > 1:
        raise DsparkError(f"{model} is part {number} of a model in {count} files.", f"Pass the first: {parts[0]}")
    if missing := [part.name for part in parts if not part.is_file()]:
        raise DsparkError(
            f"{model} is one of {count} files, and its folder lacks {', '.join(missing)}.",
            "Download all the parts into one folder.",
        )
    return parts


def model_bytes(model: Path) -> int:
    return sum(part.stat().st_size for part in parts_of(model))
