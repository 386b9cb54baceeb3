"""Chooses each group's scale and zero point for the least error in a matrix's outputs."""

import numpy as np

from dspark.convert.blocks import GROUP, Floats, Grouped
from dspark.convert.quantize.importance import Inputs

SPANS = {4: np.linspace(0, 3.5, 8).tolist(), 6: np.linspace(-0.5, 3, 6).tolist()}
"""For each bit width, the spans to try: the steps by which a group's range exceeds the codes' and is clipped."""
LEANS = (-0.3, 0.3)
"""Shifts of the zero point. It is an integer, so one end is clipped more, and candidates favour each end in turn."""
SMALLEST_SCALE = 1e-7


def search(values: Floats, inputs: Inputs, bits: int) -> Grouped:
    """Keeps each row's `sum(variance * error**2) + sum(mean * error)**2` low: its output's mean square error.

    The search of each group sees to the first term. For the second, the groups take turns, and each is first shifted
    to take up its share of what the earlier ones left. The last is left uncorrected, so small means come last.
    """
    n_rows = len(values)
    groups = values.reshape(n_rows, -1, GROUP)
    variances, means = inputs.variance.reshape(-1, GROUP), inputs.mean.reshape(-1, GROUP)
    order = np.argsort(-np.square(means).sum(1), kind="stable")
    leverage = means / variances
    leverage_left = (means * leverage).sum(1)[order][::-1].cumsum()[::-1]

    found = Grouped(
        np.empty(values.shape, np.uint8), np.empty(groups.shape[:2], np.uint8), np.empty(groups.shape[:2], np.float16)
    )
    offset = np.zeros(n_rows, np.float32)
    for group, left in zip(order, leverage_left, strict=True):
        # With a group to a column, every operation runs along whole rows, which NumPy does several times faster.
        exact = np.ascontiguousarray(groups[:, group].T)
        # Inputs that hardly varied would take up any amount, and fail on the first text where they do vary.
        limit = np.ptp(exact, axis=0) / (2 << bits)
        shifted = exact - np.maximum(np.minimum(np.outer(leverage[group] / (1 + left), offset), limit), -limit)
        steps, zeros, scales = _search_columns(shifted, variances[group, :, None] / variances[group].max(), bits)
        offset += np.einsum("i,ir->r", means[group], steps * scales - exact)
        found.codes.reshape(groups.shape)[:, group] = (steps + zeros).astype(np.uint8).T
        found.zeros[:, group], found.scales[:, group] = zeros, scales
    return found


def _search_columns(values: Floats, importance: Floats, bits: int) -> tuple[Floats, Floats, Floats]:
    """Quantizes each column. Returns its codes minus its zero point, that zero point, and its scale rounded to F16."""
    top = (1 << bits) - 1
    low, high = np.minimum(values.min(0), 0), np.maximum(values.max(0), 0)
    if (high - low).max() / top > np.finfo(np.float16).max:
        raise FloatingPointError("overflow in a scale")  # as NumPy would, had einsum not hidden it
    steps, weighted = np.empty_like(values), np.empty_like(values)
    best = np.full((3, values.shape[1]), -1, np.float32)
    best_gain, best_scale, best_zero = best

    def round_to(scale: Floats, zero: Floats) -> None:
        np.rint(np.multiply(values, 1 / scale, out=steps), out=steps)
        np.minimum(np.maximum(steps, -zero, out=steps), top - zero, out=steps)

    def attempt(scale: Floats, zero: Floats) -> None:
        """Rounds, refits the scale by least squares, and keeps the result if its error is the lowest so far."""
        round_to(scale, zero)
        np.multiply(steps, importance, out=weighted)
        overlap = np.einsum("ir,ir->r", weighted, values)
        fitted = overlap / np.maximum(np.einsum("ir,ir->r", weighted, steps), 1e-20)
        gain = fitted * overlap
        np.copyto(best, (gain, np.maximum(fitted, SMALLEST_SCALE), zero), where=gain > best_gain)

    for index, span in enumerate(SPANS[bits]):
        scale = np.maximum((high - low) / (top + span), SMALLEST_SCALE)
        attempt(scale, np.rint(top / 2 + LEANS[index % len(LEANS)] - (low + high) / 2 / scale).clip(0, top))
    attempt(best_scale, best_zero)

    stored = best_scale.astype(np.float16).astype(np.float32)
    round_to(stored, best_zero)
    return steps, best_zero, stored
