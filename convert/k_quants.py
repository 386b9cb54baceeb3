"""llama.cpp's Q4_K and Q6_K, made so that the codes of W4 and W6 weights carry over."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark.convert.blocks import BLOCK, GROUP, Bytes, Floats, Grouped

Halves = NDArray[np.float16]
Q6_K_GROUP = 16


def _multiples(wanted: Floats) -> tuple[Halves, Bytes]:
    """Each row of non-negative numbers, as nearly as it can be, as one F16 unit times integers up to 63.

    Giving the largest 63 would leave the others off by up to 1%. Some smaller integer usually fits their ratios better.
    """
    columns = np.ascontiguousarray(wanted.T)
    shares = columns / np.maximum(columns.max(0), 1e-30)
    best_top, least = np.zeros(len(wanted), np.float32), np.full(len(wanted), np.inf, np.float32)
    for top in np.arange(32, 64, dtype=np.float32):
        error = np.abs(np.rint(shares * top) / top - shares).sum(0)
        np.copyto(best_top, top, where=error <= least)
        np.minimum(least, error, out=least)
    counts = np.rint(shares * best_top)
    units = (counts * columns).sum(0) / np.maximum((counts * counts).sum(0), 1)
    return units.astype(np.float16), counts.T.astype(np.uint8)


def pack_q4_k(weights: Grouped) -> Bytes:
    """4-bit weights in groups of 128, with their codes as they are. Only scales and offsets are rounded."""
    weights = weights.regroup(GROUP)
    codes = weights.codes.reshape(-1, BLOCK // GROUP, GROUP)
    scales, zeros = (each.reshape(len(codes), -1).astype(np.float32) for each in (weights.scales, weights.zeros))
    if (is_negative := scales < 0).any():  # Q4_K's scales have no sign
        codes = np.where(is_negative[..., None], 15 - codes, codes)
        scales, zeros = np.abs(scales), np.where(is_negative, 15 - zeros, zeros)

    scale_unit, scale_counts = _multiples(scales)
    # The offset makes up for the scale's error at the group's mean.
    scale_errors = scale_unit[:, None].astype(np.float32) * scale_counts - scales
    offsets = scales * zeros + scale_errors * (codes.sum(-1, np.uint16) / np.float32(GROUP))
    offset_unit, offset_counts = _multiples(np.maximum(offsets, 0))

    # Eight 6-bit pairs, of which the first four are one group's.
    scale, offset = scale_counts.T, offset_counts.T
    pairs = [scale[0] | scale[1] >> 4 << 6, offset[0] | offset[1] >> 4 << 6, scale[1] & 15 | offset[1] << 4]
    runs = codes.reshape(-1, 4, 2, 32)
    parts = [
        np.stack([scale_unit, offset_unit], axis=1).astype("<f2").view(np.uint8),
        np.stack(pairs, axis=1).repeat(4, axis=1),
        (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(codes), -1),
    ]
    return np.concatenate(parts, axis=1, dtype=np.uint8).reshape(len(weights.codes), -1)


def _q6_steps(groups: Floats, scales: Floats) -> Floats:
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    return np.rint(groups * inverses).clip(-32, 31)


def pack_q6_k(values: Floats, earlier_scales: Halves | None = None) -> Bytes:
    """With the scales of the W6 groups that `values` came from, most keep their steps, and are not rounded twice."""
    groups = np.ascontiguousarray(values.reshape(-1, Q6_K_GROUP).T)  # NumPy is slow along short rows
    low, high = groups.min(0), groups.max(0)
    peaks = np.where(high > -low, high, low)
    # The codes reach one step further down than up, so the peak goes there.
    candidates = [peaks / steps for steps in np.arange(-32, -28, dtype=np.float32)]
    if earlier_scales is not None:
        earlier = earlier_scales.astype(np.float32).repeat(GROUP // Q6_K_GROUP)
        candidates.append(np.copysign(earlier, -peaks))

    scales, least = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for candidate in candidates:
        error = np.square(_q6_steps(groups, candidate) * candidate - groups).sum(0)
        np.copyto(scales, candidate, where=error < least)
        np.minimum(least, error, out=least)

    scales = scales.reshape(-1, BLOCK // Q6_K_GROUP)
    units = (np.abs(scales).max(1, keepdims=True) / 127).astype("<f2")
    counts = np.rint(np.divide(scales, units, out=np.zeros_like(scales), where=units > 0)).clip(-127, 127)
    codes = (_q6_steps(groups, (counts * units).reshape(-1)) + 32).astype(np.uint8).T.reshape(-1, 2, 4, 32)

    top = codes >> 4
    parts: list[NDArray[Any]] = [
        codes[:, :, :2] & 15 | codes[:, :, 2:] << 4,
        top[:, :, 0] | top[:, :, 1] << 2 | top[:, :, 2] << 4 | top[:, :, 3] << 6,
        counts.astype(np.int8).view(np.uint8),
        units.view(np.uint8),
    ]
    return np.concatenate([part.reshape(len(codes), -1) for part in parts], axis=1).reshape(len(values), -1)
