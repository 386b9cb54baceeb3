"""Rounds a model's layers in order, each on the inputs that the rounded layers before it really give.

The calibration text runs through two models at once: the exact one, and the one that is rounded so far. Each matrix is
first refitted to give the exact model's outputs from the rounded model's inputs, so it undoes part of the earlier errors.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from dspark.convert.blocks import Floats, Grouped
from dspark.convert.quantize.feedback import Covariance, token_factors
from dspark.convert.quantize.layer import Layer

TOKENS_AT_ONCE = 2048
"""Where tokens do not see each other. BLAS rearranges the weights for every product, which a passage is too short to repay."""


@dataclass
class States:
    """What enters the next layer in each model, with a row for each token."""

    exact: Floats
    rounded: Floats
    lengths: Sequence[int]
    """Of the passages, which follow one another."""

    @property
    def passages(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.lengths, initial=0))]

    @property
    def batches(self) -> list[slice]:
        return [slice(start, start + TOKENS_AT_ONCE) for start in range(0, len(self.exact), TOKENS_AT_ONCE)]


def round_layer(exact: Layer, bits: Mapping[str, int], states: States) -> dict[str, Grouped]:
    """Rounds each matrix to its `bits`, and moves `states` past the layer."""
    rounded = Layer(exact.design, exact.tensors)
    found: dict[str, Grouped] = {}

    def settle(part: str, covariance: Covariance, overlap: Floats) -> None:
        found[part] = covariance.round(covariance.fit(exact.tensors[f"{part}.weight"], overlap), bits[part])
        rounded.tensors[f"{part}.weight"] = found[part].values()

    def settle_readers(norm: str, *parts: str) -> None:
        inputs = rounded.normed(norm, states.rounded)
        covariance, shared = Covariance(inputs), inputs.T @ exact.normed(norm, states.exact)
        for part in parts:
            settle(part, covariance, shared @ exact.tensors[f"{part}.weight"].T)

    def settle_writer(part: str, inputs_of: Callable[[Layer, Floats], Floats], pieces: Sequence[slice]) -> None:
        """The matrix adds to the states, so it aims at the whole gap between the two models."""
        scale = np.float32(exact.design.residual_scale)
        inputs = np.empty((len(states.exact), exact.tensors[f"{part}.weight"].shape[1]), np.float32)
        for piece in pieces:
            states.exact[piece] += scale * exact.product(part, inputs_of(exact, states.exact[piece]))
            inputs[piece] = inputs_of(rounded, states.rounded[piece])
        bias = exact.tensors.get(f"{part}.bias", np.zeros(1, np.float32))
        inputs *= (factors := token_factors(inputs))
        settle(part, Covariance(inputs), inputs.T @ (((states.exact - states.rounded) / scale - bias) * factors))
        inputs /= factors
        states.rounded += scale * rounded.product(part, inputs)

    settle_readers("attn_norm", "attn_q", "attn_k", "attn_v")
    settle_writer("attn_output", Layer.attended, states.passages)
    settle_readers("ffn_norm", "ffn_gate", "ffn_up")
    settle_writer("ffn_down", Layer.gated, states.batches)
    return found
