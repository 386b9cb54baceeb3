"""Rounds a matrix a column at a time, and lets the columns that are left make up for each error.

This is GPTQ (arXiv 2210.17323), in the form that needs one Cholesky factor and no inverse.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from dspark.convert.blocks import GROUP, Floats, Grouped
from dspark.convert.quantize.importance import Inputs
from dspark.convert.quantize.search import search

OWN_DAMPING, SHARED_DAMPING = 0.1, 0.3
"""Each input's variance gains these shares of itself and of the median, or chance correlations would be trusted."""
RIDGE = 1.0
"""The same for a fit, which has a parameter for every weight, and with less would learn the calibration text."""
PANEL, STRIP = 256, 16
"""Errors are carried in one product for each panel of columns, and within a panel for each strip."""
ROWS_AT_ONCE = 512
LARGEST_TOKEN = 20
"""As a multiple of the median token's inputs."""


def token_factors(inputs: Floats) -> Floats:
    """Tames tokens with huge inputs, as a text's first one has. Every weight would otherwise be bent to suit them."""
    sizes = np.sqrt(np.einsum("ti,ti->t", inputs, inputs))[:, None] + np.float32(1e-20)
    factors: Floats = np.minimum(1, LARGEST_TOKEN * np.median(sizes) / sizes)
    return factors


def _factor_in_place(matrix: Floats, added_diagonal: Floats) -> Floats:
    """Leaves the Cholesky factor in the lower panels. NumPy's own works in double precision, at a fifth of the speed."""
    matrix[np.diag_indices_from(matrix)] += added_diagonal
    for start in range(0, len(matrix), PANEL):
        panel = slice(start, start + PANEL)
        columns = matrix[start:, panel] - matrix[start:, :start] @ matrix[panel, :start].T
        matrix[panel, panel] = np.linalg.cholesky(columns[:PANEL])
        matrix[panel.stop :, panel] = columns[PANEL:] @ np.linalg.inv(matrix[panel, panel]).T
    return matrix


class Covariance:
    """How the inputs of a matrix move together."""

    def __init__(self, inputs: Floats) -> None:
        """`inputs` has a row for each token."""
        moments = inputs.T @ inputs
        squares = moments.diagonal().copy()
        variances = np.maximum(squares - len(inputs) * inputs.mean(0) ** 2, 0)
        least = 1e-4 * squares + 1e-9 * squares.max() + 1e-20  # keeps float32's errors from making it indefinite
        damping = OWN_DAMPING * variances + SHARED_DAMPING * np.median(variances) + least
        self._ridge = damping + RIDGE * (variances + np.median(variances))
        # Columns are rounded from the last to the first, so the largest inputs have the most others to help them.
        self._order = np.argsort(squares, kind="stable")
        self._places = np.argsort(self._order)
        moments = moments.take(self._order, 0).take(self._order, 1)
        self._factor = _factor_in_place(moments.copy(), damping[self._order])
        self._ridge_factor = _factor_in_place(moments, self._ridge[self._order])

    def fit(self, weights: Floats, overlap: Floats) -> Floats:
        """The weights, near `weights`, that best give the wanted outputs. `overlap` is `inputs.T @ wanted`."""
        factor, solved = self._ridge_factor, (overlap + self._ridge[:, None] * weights.T)[self._order]
        panels = [slice(start, start + PANEL) for start in range(0, len(factor), PANEL)]
        inverses = [np.linalg.inv(factor[panel, panel]) for panel in panels]
        for panel, inverse in zip(panels, inverses, strict=True):
            solved[panel] = inverse @ (solved[panel] - factor[panel, : panel.start] @ solved[: panel.start])
        for panel, inverse in zip(panels[::-1], inverses[::-1], strict=True):
            solved[panel] = inverse.T @ (solved[panel] - factor[panel.stop :, panel].T @ solved[panel.stop :])
        fitted: Floats = solved[self._places].T
        return fitted

    def round(self, weights: Floats, bits: int) -> Grouped:
        """Scales and zero points are fixed first, so that columns can be taken in any order."""
        grid = self._grid(weights, bits)
        scales = np.ascontiguousarray(grid.scales.T, np.float32)
        inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
        lowest = -np.ascontiguousarray(grid.zeros.T, np.float32)
        highest = lowest + ((1 << bits) - 1)

        factor, groups = self._factor, self._order // GROUP
        errors = weights.T[self._order]  # a row holds a column's weights until it is rounded
        codes = np.empty(errors.shape, np.uint8)
        for panel in range(len(factor) - PANEL, -1, -PANEL):
            end = panel + PANEL
            carried = factor[end:, panel:end].T @ errors[end:]
            for strip in range(end - STRIP, panel - 1, -STRIP):
                stop = strip + STRIP
                carried[strip - panel : stop - panel] += factor[stop:end, strip:stop].T @ errors[stop:end]
                for column in range(stop - 1, strip - 1, -1):
                    group = groups[column]
                    owed = carried[column - panel] + factor[column + 1 : stop, column] @ errors[column + 1 : stop]
                    steps = np.rint((errors[column] + owed / factor[column, column]) * inverses[group])
                    np.minimum(np.maximum(steps, lowest[group], out=steps), highest[group], out=steps)
                    codes[column] = steps - lowest[group]
                    errors[column] -= steps * scales[group]
        return Grouped(np.ascontiguousarray(codes[self._places].T), grid.zeros, grid.scales)

    def _grid(self, weights: Floats, bits: int) -> Grouped:
        """A column's error costs only the part of its input that the columns after it cannot stand in for."""
        unexplained = self._factor.diagonal()[self._places] ** 2
        inputs = Inputs(unexplained / unexplained.max(), np.zeros_like(unexplained))
        pieces = (weights[start : start + ROWS_AT_ONCE] for start in range(0, len(weights), ROWS_AT_ONCE))
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(partial(search, inputs=inputs, bits=bits), pieces))
        return Grouped(
            *(np.concatenate([getattr(each, part) for each in found]) for part in ("codes", "zeros", "scales"))
        )
