"""How many bytes a model takes: in a step, and for each weight. A split model counts with all its parts."""

import functools
import math
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from dspark.runtime.modelfile.header import damaged, read_header
from dspark.runtime.modelfile.parts import parts_of


class TensorSize(NamedTuple):
    n_weights: int
    n_bytes: int


def _tensor_sizes(model: Path) -> dict[str, TensorSize]:
    sizes: dict[str, TensorSize] = {}
    for part in parts_of(model):
        status = part.stat()
        sizes |= _sizes_in_file(part, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    return sizes


@functools.lru_cache(16)
def _sizes_in_file(file: Path, size: int, *version: int) -> dict[str, TensorSize]:
    """Planning memory asks several times, and a whole header costs tenths of a second."""
    tensors = sorted(read_header(file).tensors.items(), key=lambda named: named[1].offset)
    if tensors and tensors[-1][1].offset >= size:
        raise damaged(file)
    bounds = pairwise([*(tensor.offset for _, tensor in tensors), size])
    return {
        name: TensorSize(math.prod(tensor.shape), end - start)
        for (name, tensor), (start, end) in zip(tensors, bounds, strict=True)
    }


def embedding_bytes(model: Path) -> int:
    """The size of the table of which a step reads only its own tokens' rows. 0 if that is also the output head."""
    sizes = _tensor_sizes(model)
    return sizes["token_embd.weight"].n_bytes if {"token_embd.weight", "output.weight"} <= sizes.keys() else 0


def bytes_per_step(model: Path) -> int:
    """The bytes of weights that one step reads. It leaves out the embedding, unless that is also the output head."""
    header = read_header(model, brief=True)
    experts_used = (header.model_field("expert_used_count") or 1) / (header.model_field("expert_count") or 1)
    used = sum(size.n_bytes * (experts_used if "_exps." in name else 1) for name, size in _tensor_sizes(model).items())
    return round(used - embedding_bytes(model))


def count_weights(model: Path) -> int:
    return sum(size.n_weights for size in _tensor_sizes(model).values())


def bits_per_weight(model: Path) -> float:
    return 8 * sum(size.n_bytes for size in _tensor_sizes(model).values()) / count_weights(model)
