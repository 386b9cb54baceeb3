"""A checkpoint folder: its config, and its tensors mapped from safetensors files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from dspark.convert.adapters import refuse_adapter_alone, refuse_unmerged
from dspark.convert.config import Config, read_json, refuse_lfs_pointer
from dspark.runtime.errors import DsparkError

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I32": "<u4"}
DOWNLOAD_AGAIN = "Download the checkpoint again, with all its files."


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    raw: NDArray[np.uint8]

    @property
    def array(self) -> NDArray[Any]:
        """The tensor as an array. BF16 comes as 16-bit integers, since NumPy has no such type."""
        return self.raw.view(NUMPY_TYPES[self.dtype]).reshape(self.shape)

    def rows(self, rows: slice) -> NDArray[Any]:
        """Part of `array`. A vector counts as one row."""
        return np.atleast_2d(self.array)[rows]


def name_some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


class Checkpoint:
    base: "Checkpoint | None" = None
    """Set if `folder` holds an adapter, which is merged into this one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # The dot leaves out the "._" files that macOS puts beside each file on foreign disks.
        present = sorted(path for path in folder.glob("[!.]*.safetensors") if not path.name.startswith("adapter_model"))
        if not present:
            _explain_missing_weights(folder)
        self.config = Config(folder / "config.json", read_json(folder / "config.json"))
        files = _weight_files(folder, present)
        self.unread_files = [file for file in present if file not in files]
        self.tensors: dict[str, Tensor] = {}
        for file in files:
            for tensor in map_file(file):
                if earlier := self.tensors.get(tensor.name):
                    raise DsparkError(
                        f"{tensor.name} is in both {earlier.file} and {file.name}.",
                        "Keep one set of weight files in the folder.",
                    )
                self.tensors[tensor.name] = tensor
        refuse_unmerged(folder, self.tensors)

    @property
    def architecture(self) -> str:
        names = self.config.get("architectures")
        if not (isinstance(names, list) and names and isinstance(names[0], str)):
            raise self.config.wrong("architectures", 'a list such as ["LlamaForCausalLM"]')
        return names[0]

    @property
    def base_folder(self) -> Path | None:
        return self.base.folder if self.base else None

    @property
    def is_draft(self) -> bool:
        return "DSpark" in self.architecture or any("markov_head." in name for name in self.tensors)

    @property
    def is_quantized(self) -> bool:
        return any(name.endswith(".qweight") for name in self.tensors)

    def require(self, names: list[str]) -> None:
        if missing := [name for name in names if name not in self.tensors]:
            raise DsparkError(f"{self.folder} lacks the tensors {name_some(missing)}.", DOWNLOAD_AGAIN)

    def refuse_others(self, known: set[str]) -> None:
        """Refuses tensors that were not converted, since the model would load without them and answer wrongly."""
        if others := [name for name in self.tensors if name not in known and not name.endswith("rotary_emb.inv_freq")]:
            raise DsparkError(
                f"{self.folder} holds tensors that its config.json has no place for: {name_some(others)}.",
                "Check that config.json belongs to these weights.",
            )

    def tensor(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = ("BF16", "F16", "F32")) -> Tensor:
        self.require([name])
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise DsparkError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}.",
                "Check that config.json belongs to these weights.",
            )
        if tensor.dtype not in dtypes:
            raise DsparkError(
                f"{name} in {tensor.file} is stored as {tensor.dtype}, not as {' or '.join(dtypes)}.",
                "Convert the model's BF16 or 4-bit AWQ checkpoint instead.",
            )
        return tensor


def _explain_missing_weights(folder: Path) -> None:
    """A trainer's output folder holds an adapter, or a subfolder for each checkpoint."""
    refuse_adapter_alone(folder)
    inner = sorted(path.parent.name for path in folder.glob("*/config.json"))
    if inner and not (folder / "config.json").exists():
        raise DsparkError(f"{folder} has no config.json.", f"Pass one of the folders inside it: {name_some(inner)}.")


def _weight_files(folder: Path, present: list[Path]) -> list[Path]:
    # transformers also prefers the single file. Shards beside it are usually left from an earlier save.
    listed = Config(folder / INDEX, read_json(folder / INDEX, required=False)).section("weight_map").values
    if folder / SINGLE_FILE in present and SINGLE_FILE not in listed.values():
        return [folder / SINGLE_FILE]
    if listed:
        files = sorted({folder / Path(str(name)).name for name in listed.values()})
        if missing := [file.name for file in files if not file.is_file()]:
            raise DsparkError(f"{folder} lacks {name_some(missing)}, which {INDEX} lists.", DOWNLOAD_AGAIN)
        return files
    if not present:
        raise DsparkError(
            f"{folder} holds no .safetensors file.",
            "Download the model's safetensors weights; .bin files are not read.",
        )
    return [path for path in present if re.match(r"model[.-]", path.name)] or present


def map_file(file: Path) -> list[Tensor]:
    refuse_lfs_pointer(file)
    try:
        # The library checks the header against the file's length. It cannot hand BF16 to NumPy, hence the map below.
        with safetensors.safe_open(file, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise DsparkError(f"{file} is truncated or damaged ({error}).", "Download it again.") from error

    data = np.memmap(file, np.uint8, "r").view(np.ndarray)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return [
        Tensor(name, entry["dtype"], tuple(entry["shape"]), file, data[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    ]
