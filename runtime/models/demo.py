"""The demo's draft, which ships as 8-bit integers with a `NAME:scale` array beside each."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from dspark.convert.encodings import BF16


def unpack_draft(packed: Path, folder: Path) -> None:
    """Writes it to `folder` as a checkpoint in the vendor's layout, rounded to BF16 like the vendor's."""
    shutil.copyfile(packed / "config.json", folder / "config.json")  # first, as `clean` knows the folder by it
    with np.load(packed / "weights.npz") as archive:
        arrays = dict(archive)
    weights = {
        name: BF16.decode(BF16.encode((array * arrays.get(f"{name}:scale", 1)).astype(np.float32)))
        for name, array in arrays.items()
        if ":" not in name
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
