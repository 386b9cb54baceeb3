"""How many bytes a model takes: in a step, and for each weight."""

import math
from pathlib import Path

from dspark.runtime.modelfile.header import read_header


def bytes_per_step(model: Path) -> int:
    """The bytes of weights that one step reads. It leaves out the embedding, unless that is also the output head."""
    header = read_header(model)
    names = sorted(header.tensors, key=lambda name: header.tensors[name].offset)
    starts = [header.tensors[name].offset for name in names]
    sizes = {
        name: end - start for name, start, end in zip(names, starts, [*starts[1:], model.stat().st_size], strict=True)
    }
    if "output.weight" in sizes:
        sizes.pop("token_embd.weight", None)
    experts_used = (header.model_field("expert_used_count") or 1) / (header.model_field("expert_count") or 1)
    return round(sum(size * (experts_used if "_exps." in name else 1) for name, size in sizes.items()))


def bits_per_weight(model: Path) -> float:
    tensors = read_header(model).tensors.values()
    stored = model.stat().st_size - min(tensor.offset for tensor in tensors)
    return 8 * stored / sum(math.prod(tensor.shape) for tensor in tensors)
