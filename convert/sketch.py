"""A sketch of an output head: half a bit per weight, from which the engine picks the tokens that a draft scores.

The head's rows are centred, and its columns scaled alike. The 16 directions in which they then vary most, and the 16 in
which they vary least (where hidden states are largest), get a 4-bit code each. Of what is left, each group of 8 columns
keeps only which is largest, and its sign. No text is needed, so no language is favoured.

docs/formats.md has the layout.
"""

import threading
from dataclasses import dataclass

import numpy as np

from dspark.convert.blocks import Bytes, Floats
from dspark.convert.encodings import BY_NAME, F32, Encoding
from dspark.convert.weights import Weights
from dspark.convert.writer import PlannedTensor
from dspark.runtime.modelfile.header import SKETCH, SKETCH_BASIS

BLOCK_TOKENS, N_DIRECTIONS, GROUP = 32, 32, 8
MIDDLE_CODE, LARGEST_ENTRY = 7.5, 63
FEWEST_TOKENS = 8192
"""A smaller head is cheap as it is."""
SAMPLE_RUNS = 512
"""The sample has this many runs of BLOCK_TOKENS rows, spread over the vocabulary."""
BLOCKS_AT_ONCE = 4
TINY = np.float32(1e-20)


def block_bytes(width: int) -> int:
    return BLOCK_TOKENS * (4 + (N_DIRECTIONS + width // GROUP) // 2)


def pack(codes: Bytes, scales: Floats) -> Bytes:
    """`codes` has a row for each token, in whole blocks."""
    pairs = (codes[:, 0::2] | codes[:, 1::2] << 4).reshape(-1, 2, BLOCK_TOKENS // 2, codes.shape[1] // 2)
    interleaved = pairs.transpose(0, 3, 2, 1).reshape(len(pairs), -1)
    return np.hstack([scales.astype("<f4").reshape(len(pairs), -1).view(np.uint8), interleaved])


def estimate(blocks: Bytes, basis: Floats, hidden: Floats) -> Floats:
    """The logits that a sketch gives each hidden state, less a constant, rounded as the engine's tables are."""
    scales = blocks[:, : 4 * BLOCK_TOKENS].copy().view("<f4").reshape(-1)
    pairs = blocks[:, 4 * BLOCK_TOKENS :].reshape(len(blocks), -1, BLOCK_TOKENS // 2, 2).transpose(0, 3, 2, 1)
    codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(scales), -1)
    steps, groups = codes[:, :N_DIRECTIONS], codes[:, N_DIRECTIONS:]
    chosen = np.hstack([steps == code for code in range(16)])
    signs = np.hstack([(groups == member).astype(np.int8) - (groups == member + GROUP) for member in range(GROUP)])

    along, rest = _split(hidden * basis[0], basis[1:])
    tables = np.hstack([(code - MIDDLE_CODE) * along for code in range(16)])
    return np.asarray(_rounded(tables) @ chosen.T + _rounded(rest) @ signs.T * scales)


def _rounded(tables: Floats) -> Floats:
    unit = np.abs(tables).max(1, keepdims=True) / LARGEST_ENTRY + TINY
    return np.asarray(np.rint(tables / unit) * unit)


def _split(rows: Floats, directions: Floats) -> tuple[Floats, Floats]:
    """The rows' products with the directions, and what the directions leave of the rows."""
    along = rows @ directions.T
    return along, rows - along / np.square(directions).sum(1) @ directions


@dataclass(frozen=True)
class _Fit:
    mean: Floats
    basis: Floats

    @classmethod
    def of(cls, head: Weights) -> "_Fit":
        starts = np.unique(np.linspace(0, head.shape[0] - BLOCK_TOKENS, SAMPLE_RUNS).astype(int))
        sample = np.vstack([head.values(slice(start, start + BLOCK_TOKENS)) for start in starts])
        mean = sample.mean(0)
        sample -= mean
        column_scales = np.sqrt(np.einsum("ij,ij->j", sample, sample) / len(sample)) + TINY
        sample /= column_scales
        vectors = np.linalg.eigh(sample.T @ sample)[1].T
        directions = np.vstack([vectors[: N_DIRECTIONS // 2], vectors[-N_DIRECTIONS // 2 :]])
        steps = np.maximum(np.abs(sample @ directions.T).max(0) / MIDDLE_CODE, 1e-3)
        return cls(mean, np.vstack([column_scales, directions * steps[:, None]]).astype(np.float32))

    def encode(self, rows: Floats) -> Bytes:
        directions = self.basis[1:]
        along, rest = _split((rows - self.mean) / self.basis[0], directions)
        steps = np.rint(along / np.square(directions).sum(1) + MIDDLE_CODE).clip(0, 15)

        # A float's bits sort by magnitude, so one maximum finds the largest member along with its code.
        bits = rest.view(np.uint32).reshape(len(rows), GROUP, -1)
        largest = (bits & 0x7FFFFFF0 | bits >> 31 << 3 | np.arange(GROUP, dtype=np.uint32)[:, None]).max(1)
        # With this scale, the estimate is right for a hidden state that points along the row.
        scales = np.einsum("ij,ij->i", rest, rest) / (largest.view(np.float32).sum(1) + TINY)
        return pack(np.hstack([steps.astype(np.uint8), (largest & 15).astype(np.uint8)]), scales)


class HeadSketch:
    """Reads no weights until one of its tensors is written."""

    def __init__(self, head: Weights) -> None:
        self.head = head
        self._fit: _Fit | None = None
        self._lock = threading.Lock()

    @staticmethod
    def suits(vocabulary: int, width: int) -> bool:
        return vocabulary >= FEWEST_TOKENS and width >= 4 * N_DIRECTIONS and width % (2 * GROUP) == 0

    def tensors(self) -> list[PlannedTensor]:
        return [
            PlannedTensor(SKETCH_BASIS, _Basis(self), F32),
            PlannedTensor(SKETCH, _Blocks(self), BY_NAME["i8"]),
        ]

    def basis(self) -> Floats:
        return self._fitted().basis

    def blocks(self, first: int, end: int) -> Bytes:
        fit, parts = self._fitted(), []
        for block in range(first, end, BLOCKS_AT_ONCE):
            last_token = min(min(block + BLOCKS_AT_ONCE, end) * BLOCK_TOKENS, self.head.shape[0])
            rows = self.head.values(slice(block * BLOCK_TOKENS, last_token))
            missing = -len(rows) % BLOCK_TOKENS
            parts.append(fit.encode(np.pad(rows, ((0, missing), (0, 0))) if missing else rows))
        return np.vstack(parts)

    def _fitted(self) -> _Fit:
        with self._lock:  # the writer encodes on several threads
            self._fit = self._fit or _Fit.of(self.head)
            return self._fit


class _Basis(Weights):
    def __init__(self, sketch: HeadSketch) -> None:
        self.name, self.shape, self._sketch = sketch.head.name, (1 + N_DIRECTIONS, sketch.head.shape[1]), sketch

    def values(self, rows: slice) -> Floats:
        return self._sketch.basis()[rows]


class _Blocks(Weights):
    def __init__(self, sketch: HeadSketch) -> None:
        vocabulary, width = sketch.head.shape
        self.name, self._sketch = sketch.head.name, sketch
        self.shape = (-(-vocabulary // BLOCK_TOKENS), block_bytes(width))

    def values(self, rows: slice) -> Floats:
        return self._sketch.blocks(rows.start, rows.stop).astype(np.float32)

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        return self._sketch.blocks(rows.start, rows.stop)
