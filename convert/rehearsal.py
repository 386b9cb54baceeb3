"""Plans a conversion from the headers of the weights alone, so that a refusal can come before their download."""

from pathlib import Path
from typing import Any

import numpy as np

from dspark.convert.adapters import refuse_unmerged
from dspark.convert.checkpoint import INDEX, SINGLE_FILE, Checkpoint, Tensor
from dspark.convert.config import Config, read_json
from dspark.convert.conversion import default_type
from dspark.convert.target import plan_target
from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import SILENT


class _Outline(Checkpoint):
    """A checkpoint whose weights are all zero. They share one buffer, which takes no memory while it is only read."""

    def __init__(self, folder: Path, headers: dict[str, Any]) -> None:
        self.folder, self.unread_files, self.tensors = folder, [], {}
        self.config = Config(folder / "config.json", read_json(folder / "config.json"))
        zeros = np.zeros(0, np.uint8)
        for file in _files_read(folder, list(headers)):
            try:
                for name, entry in headers[file].items():
                    if name != "__metadata__":
                        start, end = entry["data_offsets"]
                        zeros = zeros if end - start <= len(zeros) else np.zeros(end - start, np.uint8)
                        raw = zeros[: end - start]
                        self.tensors[name] = Tensor(name, entry["dtype"], tuple(entry["shape"]), folder / file, raw)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise DsparkError(
                    f"{folder / file} is missing, or is not a safetensors file.", "Name another repository."
                ) from error
        refuse_unmerged(folder, self.tensors)


def _files_read(folder: Path, present: list[str]) -> list[str]:
    """As conversion chooses them."""
    listed = Config(folder / INDEX, read_json(folder / INDEX, required=False)).section("weight_map").values.values()
    if SINGLE_FILE in present and SINGLE_FILE not in listed:
        return [SINGLE_FILE]
    return sorted({Path(str(name)).name for name in listed}) or present


def rehearse(folder: Path, headers: dict[str, Any]) -> None:
    """Raises what converting would. `folder` has all but the weights, and `headers` has their JSON by file name."""
    outline = _Outline(folder, headers)
    if not outline.is_draft:  # a draft's plan needs its target
        plan_target(outline, default_type(outline), None, SILENT)
