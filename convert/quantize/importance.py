"""Importance matrices, as llama-imatrix writes them: how large each input of each matrix tends to be."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dspark.convert.blocks import Floats
from dspark.convert.checkpoint import name_some
from dspark.convert.encodings import F32
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import Header, is_gguf, read_header

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MAKE_ONE = "Pass a file that llama-imatrix wrote for this model, or make one from a text with --calibrate."
MEAN_TRUST = 0.95
"""The factor that shrinks each mean, so that an input which was constant in the short text still has a weight."""
DAMPING = 0.02
"""Every input gains this share of the median variance, for the same reason."""


@dataclass(frozen=True)
class Inputs:
    """The statistics of one matrix's inputs, for each column. Variances are positive, and only ratios matter."""

    variance: Floats
    mean: Floats

    @classmethod
    def unknown(cls, width: int) -> "Inputs":
        return cls(np.ones(width, np.float32), np.zeros(width, np.float32))

    @classmethod
    def measured(cls, mean_square: Floats, mean: Floats) -> "Inputs":
        unit = float(mean_square.max())
        if not unit:
            return cls.unknown(len(mean_square))
        trusted = mean * MEAN_TRUST / math.sqrt(unit)
        variance = np.maximum(mean_square / unit - trusted**2, 0)
        return cls(variance + max(DAMPING * float(np.median(variance)), 1e-12), trusted)

    def divided(self, factors: Floats) -> "Inputs":
        return Inputs(self.variance / factors**2, self.mean / factors)


Importance = dict[str, Inputs]
"""The inputs of each tensor, by its name. The experts of one tensor follow one another."""


def read_importance(path: Path) -> Importance:
    if not is_gguf(path):
        raise DsparkError(
            f"{path} is not an importance matrix in GGUF format.",
            f"{MAKE_ONE}\nllama.cpp converts one of its .dat files: llama-imatrix -m MODEL.gguf --in-file OLD.dat -o NEW.gguf",
        )
    try:
        with np.errstate(all="ignore"):
            moments = _read_moments(path)
    except (DsparkError, KeyError, ValueError) as error:
        raise DsparkError(f"{path} is not an importance matrix, or is cut short.", MAKE_ONE) from error
    if not moments:
        raise DsparkError(f"{path} is not an importance matrix: it has no entries.", MAKE_ONE)
    for name, (mean_square, mean) in moments.items():
        if not (mean_square.size and np.isfinite([mean_square, mean]).all() and mean_square.min() >= 0):
            raise DsparkError(f"{path} holds impossible values for {name}.", MAKE_ONE)
    return {name: Inputs.measured(*pair) for name, pair in moments.items()}


def fitted_to(model: Header, model_name: str, importance: Importance, path: Path) -> Importance:
    """The importance under this model's names. Refuses one that was made for another model."""
    # A tied head is measured under either name, depending on whether its file had a copy of the embedding.
    head = HEAD if HEAD in model.tensors else EMBEDDING
    renamed = {head if name in (EMBEDDING, HEAD) else name: inputs for name, inputs in importance.items()}

    differences = []
    for name, inputs in renamed.items():
        if not (stored := model.tensors.get(name)):
            differences.append(f"{name}, which the model lacks")
        elif len(inputs.mean) != (expected := math.prod(stored.shape[:-2]) * stored.shape[-1]):
            differences.append(f"{len(inputs.mean)} inputs for {name}, not {expected}")
    if differences:
        raise DsparkError(f"{path} was not made for {model_name}: it has {name_some(differences)}.", MAKE_ONE)
    return renamed


def _read_moments(path: Path) -> dict[str, tuple[Floats, Floats]]:
    """The mean squares and the means of each tensor's inputs. Older files have no means."""
    tensors = read_header(path).tensors

    def read(name: str, n_experts: int) -> Floats:
        stored = tensors[name]
        if stored.type_id != F32.type_id:
            raise ValueError(name)
        return np.array(np.memmap(path, "<f4", "r", stored.offset, stored.shape)).reshape(n_experts, -1)

    moments = {}
    for name in [name.removesuffix(".in_sum2") for name in tensors if name.endswith(".in_sum2")]:
        counts = read(f"{name}.counts", 1).T
        squares = read(f"{name}.in_sum2", len(counts))
        sums = read(f"{name}.in_sum", len(counts)) if f"{name}.in_sum" in tensors else np.zeros_like(squares)
        mean_square, mean = np.stack([squares, sums]) / np.maximum(counts, 1)
        moments[name] = (mean_square.ravel(), mean.ravel())
    return moments
