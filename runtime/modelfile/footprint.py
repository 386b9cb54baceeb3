"""How many bytes a model takes: in a step, and for each weight."""

import math
from itertools import pairwise
from pathlib import Path

from dspark.runtime.modelfile.header import Header, read_header


def _tensor_bytes(model: Path, header: Header) -> dict[str, int]:
    names = sorted(header.tensors, key=lambda name: header.tensors[name].offset)
    bounds = [*(header.tensors[name].offset for name in names), model.stat().st_size]
    return {name: end - start for name, (start, end) in zip(names, pairwise(bounds), strict=True)}


def _embedding_bytes(sizes: dict[str, int]) -> int:
    return sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0


def embedding_bytes(model: Path) -> int:
    """The size of the table of which a step reads only its own tokens' rows. 0 if that is also the output head."""
    return _embedding_bytes(_tensor_bytes(model, read_header(model)))


def bytes_per_step(model: Path) -> int:
    """The bytes of weights that one step reads. It leaves out the embedding, unless that is also the output head."""
    header = read_header(model)
    sizes = _tensor_bytes(model, header)
    experts_used = (header.model_field("expert_used_count") or 1) / (header.model_field("expert_count") or 1)
    used = sum(size * (experts_used if "_exps." in name else 1) for name, size in sizes.items())
    return round(used - _embedding_bytes(sizes))


def bits_per_weight(model: Path) -> float:
    tensors = read_header(model).tensors.values()
    stored = model.stat().st_size - min(tensor.offset for tensor in tensors)
    return 8 * stored / sum(math.prod(tensor.shape) for tensor in tensors)
