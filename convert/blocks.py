"""The W4 and W6 blocks in NumPy: the reference for every kernel. docs/formats.md describes the layout."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BLOCK = 256
GROUP = 128

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Grouped:
    """Rows of weights `(code - zero) * scale`, with one zero and scale per group of equal length."""

    codes: Bytes
    zeros: Bytes
    scales: NDArray[np.float16]

    @property
    def group(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def regroup(self, group: int) -> "Grouped":
        """The same weights in smaller groups."""
        times = self.group // group
        return Grouped(self.codes, self.zeros.repeat(times, axis=1), self.scales.repeat(times, axis=1))

    def values(self) -> Floats:
        steps = self.codes.reshape(*self.scales.shape, -1).astype(np.float32) - self.zeros[..., None]
        return (steps * self.scales[..., None]).reshape(self.codes.shape).astype(np.float32, copy=False)


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + 6


def _swap_lanes_and_steps(codes: Bytes) -> Bytes:
    """[block, 256] to [block, 8, 32]: transposes the 8 by 8 words of each block, and so is its own inverse."""
    words = np.ascontiguousarray(codes).reshape(-1, BLOCK).view(np.uint32).reshape(-1, 8, 8)
    return np.ascontiguousarray(words.transpose(0, 2, 1)).view(np.uint8)


def pack(weights: Grouped, bits: int) -> Bytes:
    """W4 or W6 rows."""
    weights = weights.regroup(GROUP)
    steps = _swap_lanes_and_steps(weights.codes)
    parts = [steps[:, 0::2] & 15 | steps[:, 1::2] << 4]
    if bits == 6:
        high = steps >> 4
        parts.append(high[:, 0::4] | high[:, 1::4] << 2 | high[:, 2::4] << 4 | high[:, 3::4] << 6)
    parts += [np.ascontiguousarray(weights.scales, "<f2").view(np.uint8), weights.zeros]
    blocks = np.concatenate([part.reshape(len(steps), -1) for part in parts], axis=1, dtype=np.uint8)
    return blocks.reshape(len(weights.codes), -1)


def unpack(rows: Bytes, bits: int) -> Grouped:
    blocks = rows.reshape(-1, block_bytes(bits))
    steps = blocks[:, :128].reshape(-1, 4, 1, 32) >> np.array([[0], [4]], np.uint8) & 15
    if bits == 6:
        high = blocks[:, 128:192].reshape(-1, 2, 1, 32) >> np.array([[0], [2], [4], [6]], np.uint8) & 3
        steps |= high.reshape(steps.shape) << 4
    return Grouped(
        _swap_lanes_and_steps(steps.view(np.uint8)).reshape(len(rows), -1),
        blocks[:, -2:].reshape(len(rows), -1),
        np.ascontiguousarray(blocks[:, -6:-2]).view("<f2").reshape(len(rows), -1),
    )


def pack_q5_0(weights: Grouped) -> Bytes:
    """4-bit weights as llama.cpp's Q5_0, exactly: its codes have a fixed zero of 16, and room for every `q - z`."""
    weights = weights.regroup(32)
    codes = weights.codes.reshape(-1, 32) + 16 - weights.zeros.reshape(-1, 1)
    parts = [
        np.ascontiguousarray(weights.scales, "<f2").reshape(-1, 1).view(np.uint8),
        np.packbits(codes >> 4, axis=1, bitorder="little"),
        codes[:, :16] & 15 | codes[:, 16:] << 4,
    ]
    return np.concatenate(parts, axis=1, dtype=np.uint8).reshape(len(weights.codes), -1)


def pack_q8_0(weights: Grouped) -> Bytes:
    """Weights of up to 7 bits as llama.cpp's Q8_0, exactly."""
    weights = weights.regroup(32)
    codes = weights.codes.reshape(-1, 32) - weights.zeros.reshape(-1, 1)  # wraps to two's complement
    scales = np.ascontiguousarray(weights.scales, "<f2").reshape(-1, 1).view(np.uint8)
    return np.concatenate([scales, codes], axis=1, dtype=np.uint8).reshape(len(weights.codes), -1)


def quantize(values: Floats, bits: int) -> Grouped:
    """Rounds to nearest, then fits each scale to the codes that came out."""
    top = (1 << bits) - 1
    groups = values.reshape(len(values), -1, GROUP)
    low, high = np.minimum(groups.min(-1), 0), np.maximum(groups.max(-1), 0)
    # At 4 bits, finer steps for the many outweigh clipping the few.
    scales = np.maximum((high - low) / (top + (0.7 if bits == 4 else 0.0)), 1e-7)
    zeros = np.rint(top / 2 - (low + high) / 2 / scales).clip(0, top)

    steps = np.rint(groups * (1 / scales)[..., None])
    np.clip(steps, -zeros[..., None], top - zeros[..., None], out=steps)
    fitted = np.einsum("rgi,rgi->rg", steps, groups) / np.maximum(np.einsum("rgi,rgi->rg", steps, steps), 1)
    steps += zeros[..., None]
    return Grouped(steps.astype(np.uint8).reshape(values.shape), zeros.astype(np.uint8), fitted.astype(np.float16))
