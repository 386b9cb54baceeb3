"""One layer of a Llama-like model in NumPy, so that it can run while its matrices are being rounded."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dspark.convert.blocks import Floats
from dspark.convert.stored import StoredModel
from dspark.runtime.modelfile.embedding import embedding_of

ROTATES_NEIGHBOURS = {"llama": True, "granite": True, "qwen2": False, "qwen3": False}
"""The architectures that run here, and whether each pairs neighbouring query rows or the halves of a head."""
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
NEEDED = {f"{part}.weight" for part in (*MATRICES, "attn_norm", "ffn_norm")}
OPTIONAL = {"attn_q_norm.weight", "attn_k_norm.weight", *(f"{part}.bias" for part in MATRICES)}
FREQUENCY_DIVISORS = "rope_freqs.weight"
LEAST_CONTEXT = 1024
"""It holds the longest passage of the calibration text."""


def obstacle(model: StoredModel) -> str | None:
    """What keeps the model from writing a text and running it through these layers, if anything."""
    field = model.header.model_field
    if model.architecture not in ROTATES_NEIGHBOURS:
        return f"its architecture is {model.architecture}"
    if embedding_of(model.header):
        return "it writes no text"
    if (field("context_length") or LEAST_CONTEXT) < LEAST_CONTEXT:
        return f"its context is shorter than {LEAST_CONTEXT} tokens"
    for index in range(field("block_count")):
        prefix = f"blk.{index}."
        parts = {name.removeprefix(prefix) for name in model.weights if name.startswith(prefix)}
        if unknown := sorted(parts - NEEDED - OPTIONAL):
            return f"it has {prefix}{unknown[0]}"
        if missing := sorted(NEEDED - parts):
            return f"it lacks {prefix}{missing[0]}"
    if (scaling := field("rope.scaling.type")) not in (None, "none", "linear"):
        return f"it scales positions with {scaling}"
    if "rope_factors_long.weight" in model.weights:
        return "it scales positions with longrope"
    if type(field("attention.head_count")) is not int:
        return "its layers differ in their heads"
    return None


@dataclass(frozen=True)
class Design:
    """What all layers of a model share."""

    head_size: int
    norm_epsilon: float
    frequencies: NDArray[np.float64]
    rotates_neighbours: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float

    @classmethod
    def of(cls, model: StoredModel) -> "Design":
        field = model.header.model_field
        head_size = model.weights["blk.0.attn_q.weight"].shape[0] // field("attention.head_count")
        rotated = field("rope.dimension_count") or head_size
        frequencies = (field("rope.freq_base") or 10000.0) ** -(np.arange(0, rotated, 2) / rotated)
        if field("rope.scaling.type") != "none":
            frequencies /= field("rope.scaling.factor") or 1
        if divisors := model.weights.get(FREQUENCY_DIVISORS):
            frequencies /= divisors.values(slice(0, 1))[0]
        return cls(
            head_size,
            field("attention.layer_norm_rms_epsilon") or 0.0,
            frequencies,
            ROTATES_NEIGHBOURS[model.architecture],
            field("attention.scale") or head_size**-0.5,
            field("embedding_scale") or 1.0,
            field("residual_scale") or 1.0,
        )


class Layer:
    """Its methods take one passage, with a row for each token."""

    def __init__(self, design: Design, tensors: Mapping[str, Floats]) -> None:
        """`tensors` are named as within a block, such as `attn_q.weight`."""
        self.design, self.tensors = design, dict(tensors)

    def normed(self, part: str, values: Floats) -> Floats:
        squares = np.einsum("...i,...i->...", values, values)[..., None] / values.shape[-1]
        scaled: Floats = values / np.sqrt(squares + self.design.norm_epsilon) * self.tensors[f"{part}.weight"]
        return scaled

    def product(self, part: str, inputs: Floats) -> Floats:
        outputs = inputs @ self.tensors[f"{part}.weight"].T
        if (bias := self.tensors.get(f"{part}.bias")) is not None:
            outputs += bias
        return outputs

    def attended(self, states: Floats) -> Floats:
        """The inputs of `attn_output`."""
        normed, n_tokens = self.normed("attn_norm", states), len(states)
        queries, keys = (self._rotated(self._heads(part, normed)) for part in ("attn_q", "attn_k"))
        queries *= self.design.attention_scale
        values = self._heads("attn_v", normed)
        future = np.triu(np.full((n_tokens, n_tokens), -np.inf, np.float32), 1)
        mixed = np.empty_like(queries)
        for head in range(n_heads := queries.shape[1]):
            shared = head * keys.shape[1] // n_heads
            scores = queries[:, head] @ keys[:, shared].T
            scores += future
            scores -= scores.max(1, keepdims=True)
            # Smaller weights would be subnormal numbers, which many processors multiply very slowly.
            np.exp(np.maximum(scores, -60, out=scores), out=scores)
            mixed[:, head] = scores @ values[:, shared] / scores.sum(1, keepdims=True)
        return mixed.reshape(n_tokens, -1)

    def gated(self, states: Floats) -> Floats:
        """The inputs of `ffn_down`."""
        normed = self.normed("ffn_norm", states)
        gates, hidden = self.product("ffn_gate", normed), self.product("ffn_up", normed)
        hidden *= gates
        np.exp(np.minimum(np.negative(gates, out=gates), 60, out=gates), out=gates)
        hidden /= np.add(gates, 1, out=gates)
        return hidden

    def _heads(self, part: str, normed: Floats) -> Floats:
        heads = self.product(part, normed).reshape(len(normed), -1, self.design.head_size)
        return self.normed(f"{part}_norm", heads) if f"{part}_norm.weight" in self.tensors else heads

    def _rotated(self, heads: Floats) -> Floats:
        angles = np.outer(np.arange(len(heads)), self.design.frequencies)[:, None]
        cosines, sines, half = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), angles.shape[-1]
        if self.design.rotates_neighbours:
            first, second = heads[..., 0 : 2 * half : 2], heads[..., 1 : 2 * half : 2]
        else:
            first, second = heads[..., :half], heads[..., half : 2 * half]
        first[:], second[:] = first * cosines - second * sines, first * sines + second * cosines
        return heads
