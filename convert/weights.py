"""Weights that are read and encoded a few rows at a time."""

import math
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dspark.convert.blocks import Bytes, Floats
from dspark.convert.checkpoint import Tensor
from dspark.convert.encodings import BF16, BY_ID, Encoding, widen_bf16
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import StoredTensor


def not_finite(tensor: Tensor) -> DsparkError:
    return DsparkError(
        f"{tensor.name} in {tensor.file} holds NaN or infinite values.", "The checkpoint is damaged: download it again."
    )


class Weights(ABC):
    """A matrix `[outputs, inputs]`, or a vector, which counts as one row."""

    name: str
    shape: tuple[int, ...]
    least_rows = 128
    """The fewest rows that are worth encoding together."""

    @abstractmethod
    def values(self, rows: slice) -> Floats: ...

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        values = self.values(rows)
        try:
            with np.errstate(over="raise"):
                return self.round(values, encoding)
        except FloatingPointError as error:
            raise DsparkError(
                f"{self.name} holds values too large for {encoding.name}.",
                "Use another type: dspark convert MODEL --type bf16",
            ) from error

    def round(self, values: Floats, encoding: Encoding) -> Bytes:
        return encoding.encode(values)


class PlainWeights(Weights):
    def __init__(self, tensor: Tensor) -> None:
        self.name, self.shape, self._tensor = tensor.name, tensor.shape, tensor

    def _checked(self, rows: slice) -> NDArray[np.generic]:
        data = self._tensor.rows(rows)
        if not ((data & 0x7FFF).max() < 0x7F80 if self._tensor.dtype == "BF16" else np.isfinite(data).all()):
            raise not_finite(self._tensor)
        return data

    def values(self, rows: slice) -> Floats:
        data = self._checked(rows)
        return widen_bf16(data.view(np.uint16)) if self._tensor.dtype == "BF16" else data.astype(np.float32)

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if encoding == BF16 and self._tensor.dtype == "BF16":
            return self._checked(rows).view(np.uint8)
        return super().encode(rows, encoding)


class ComputedVector(Weights):
    def __init__(self, name: str, vector: Floats) -> None:
        self.name, self.shape, self._vector = name, vector.shape, vector

    def values(self, rows: slice) -> Floats:
        return self._vector[None]


class GgufWeights(Weights):
    def __init__(self, path: Path, name: str, stored: StoredTensor) -> None:
        self.name, self.shape, self.encoding = name, stored.shape, BY_ID[stored.type_id]
        shape = (math.prod(stored.shape[:-1]), self.encoding.row_bytes(stored.shape[-1]))
        if stored.offset + shape[0] * shape[1] > path.stat().st_size:
            raise DsparkError(f"{path} is cut short.", "Download or convert it again.")
        self._path, self._offset, self._stored_shape = path, stored.offset, shape

    def stored(self, rows: slice) -> Bytes:
        """Each reading has a mapping of its own, so that a whole model never counts as this process's memory."""
        return np.memmap(self._path, np.uint8, "r", self._offset, self._stored_shape).view(np.ndarray)[rows]

    def values(self, rows: slice) -> Floats:
        return self.encoding.decode(self.stored(rows))


class RotaryWeights(Weights):
    """A query or key projection, reordered for GGUF's `llama`: rows i and i + half of each head become neighbours."""

    def __init__(self, source: Weights, head_size: int) -> None:
        self.name, self.shape, self._source, self._head_size = source.name, source.shape, source, head_size

    def _reordered(self, data: NDArray[np.generic]) -> NDArray[np.generic]:
        return data.reshape(-1, 2, self._head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)

    def values(self, rows: slice) -> Floats:
        if len(self.shape) == 1:
            return self._reordered(self._source.values(rows)[0])[None].view(np.float32)
        return self._reordered(self._source.values(self._whole_heads(rows)))[self._within(rows)].view(np.float32)

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if len(self.shape) == 1:
            return super().encode(rows, encoding)
        # Whole encoded rows move, so scales and zero points go with them.
        return self._reordered(self._source.encode(self._whole_heads(rows), encoding))[self._within(rows)].view(
            np.uint8
        )

    def _whole_heads(self, rows: slice) -> slice:
        return slice(rows.start - rows.start % self._head_size, rows.stop + -rows.stop % self._head_size)

    def _within(self, rows: slice) -> slice:
        skipped = rows.start % self._head_size
        return slice(skipped, skipped + rows.stop - rows.start)
