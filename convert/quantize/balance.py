"""Evens out the columns of a layer's matrices before they are rounded, without changing what the layer computes.

A group has one step size for 128 columns, whose inputs can differ a hundredfold. Multiplying a column by a factor gives
it finer steps, and dividing whatever produces its input by the same factor undoes the change.
"""

from dataclasses import dataclass, field

import numpy as np

from dspark.convert.blocks import BLOCK, Floats
from dspark.convert.quantize.importance import Importance
from dspark.convert.stored import StoredModel
from dspark.convert.weights import Weights
from dspark.runtime.progress import Reporter

ARCHITECTURES = ("llama", "granite", "lfm2", "qwen2", "qwen3")
"""The architectures whose layers are known to be wired as in LINKS."""
LINKS = {
    "attn_norm": ("attn_q", "attn_k", "attn_v", "shortconv.in_proj"),
    "attn_v": ("attn_output",),
    "ffn_norm": ("ffn_gate", "ffn_up"),
    "ffn_up": ("ffn_down",),
}
"""Parts of a layer whose outputs scale with their weights, and every part that reads those outputs."""
UNAFFECTED = ("attn_q_norm", "attn_k_norm", "shortconv.conv", "shortconv.out_proj")
KNOWN = {
    f"{part}.{kind}"
    for part in (*LINKS, *(reader for readers in LINKS.values() for reader in readers), *UNAFFECTED)
    for kind in ("weight", "bias")
}

# If errors were uniform noise, both powers would be 1/4. Lower ones allow for the little text behind the variances.
VARIANCE_POWER, WEIGHT_POWER = 0.2, 0.15
LARGEST_FACTOR = 4
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Balance:
    """The factors for each tensor's columns and rows, by its name. A vector counts as one row."""

    columns: dict[str, Floats] = field(default_factory=dict)
    rows: dict[str, Floats] = field(default_factory=dict)


def balance_layers(model: StoredModel, importance: Importance, reporter: Reporter) -> Balance:
    balance = Balance()
    if model.architecture not in ARCHITECTURES or not importance:
        return balance
    layers = sorted({name.split(".")[1] for name in model.weights if name.startswith("blk.")})
    with reporter.task("Balancing the layers", len(layers)) as update:
        for done, layer in enumerate(layers, 1):
            prefix = f"blk.{layer}."
            # Anything else, such as a router, might read a norm's output too.
            if all(name.removeprefix(prefix) in KNOWN for name in model.weights if name.startswith(prefix)):
                for writer in LINKS:
                    _balance_link(model, importance, prefix, writer, balance)
            update(done)
    return balance


def _balance_link(model: StoredModel, importance: Importance, prefix: str, part: str, balance: Balance) -> None:
    writer = model.weights.get(f"{prefix}{part}.weight")
    readers = [reader for name in LINKS[part] if (reader := model.weights.get(f"{prefix}{name}.weight"))]
    if not (writer and readers and readers[0].name in importance):
        return
    n_outputs, width = writer.shape[0], readers[0].shape[-1]
    if width % BLOCK or any(reader.shape[1:] != (width,) for reader in readers):
        return

    # Several query heads may read one value head, and then share its factors.
    run = n_outputs if width == n_outputs else model.header.model_field("attention.value_length")
    if part == "attn_v" and not run and type(n_heads := model.header.model_field("attention.head_count")) is int:
        run = width // n_heads
    if width % n_outputs or not run or n_outputs % run or (width != n_outputs and part != "attn_v"):
        return
    shared = (n_outputs // run, width // n_outputs, run)

    variance = importance[readers[0].name].variance.reshape(shared).mean(1)
    squares = np.sum([_column_squares(reader) for reader in readers], 0).reshape(shared).mean(1)
    ideal = variance**VARIANCE_POWER / np.maximum(squares, 1e-6) ** WEIGHT_POWER
    factors = (ideal / np.median(ideal)).clip(1 / LARGEST_FACTOR, LARGEST_FACTOR).astype(np.float32)

    for reader in readers:
        balance.columns[reader.name] = np.broadcast_to(factors[:, None], shared).ravel()
    (balance.columns if len(writer.shape) == 1 else balance.rows)[writer.name] = 1 / factors.ravel()
    if (bias := f"{prefix}{part}.bias") in model.weights:
        balance.columns[bias] = 1 / factors.ravel()


def _column_squares(weights: Weights) -> Floats:
    """Each column's mean square, after every row is scaled to the same size, as quantization will scale it."""
    total = np.zeros(weights.shape[1], np.float32)
    for start in range(0, weights.shape[0], ROWS_AT_ONCE):
        values = weights.values(slice(start, start + ROWS_AT_ONCE))
        squares = np.square(values.clip(-1e9, 1e9))  # what is larger is refused later, by name
        total += np.einsum("r,rc->c", 1 / np.maximum(squares.mean(1), 1e-30), squares)
    return total / np.float32(weights.shape[0])
