"""Runs the layer-by-layer rounding over a whole model, and keeps each finished layer so that it can go on later."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dspark.convert import blocks
from dspark.convert.blocks import Bytes, Floats
from dspark.convert.encodings import Encoding
from dspark.convert.quantize.importance import EMBEDDING
from dspark.convert.quantize.layer import MATRICES, Design, Layer
from dspark.convert.quantize.layerwise import States, round_layer
from dspark.convert.stored import StoredModel
from dspark.convert.weights import Weights
from dspark.convert.writer import FILE_TYPES, PlannedTensor, write_gguf
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size, require_space, whole_file
from dspark.runtime.host.limits import obtainable_memory
from dspark.runtime.progress import Reporter

TOKENS_PER_INPUT, MOST_TOKENS = 4, 16384
"""A covariance needs several tokens for each input of the widest matrix. The limit bounds the time and the memory."""
FIRST_STEP = "passages.json"

Passages = list[list[int]]


class _Plain(Weights):
    """The same values, rounded to the nearest code."""

    def __init__(self, source: Weights) -> None:
        self.name, self.shape, self._source = source.name, source.shape, source

    def values(self, rows: slice) -> Floats:
        return self._source.values(rows)


class _Finished(Weights):
    """A matrix whose blocks wait in a file."""

    def __init__(self, tensor: PlannedTensor, path: Path) -> None:
        self.name, self.shape, self._encoding, self._path = tensor.name, tensor.weights.shape, tensor.encoding, path

    def values(self, rows: slice) -> Floats:
        return self._encoding.decode(self.encode(rows, self._encoding))

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        return np.array(np.load(self._path, "r")[rows])


def _sizes(model: StoredModel) -> tuple[int, int, int]:
    """The tokens to calibrate on, the width of the states, and the most inputs that a matrix has."""
    widest = max(weights.shape[-1] for weights in model.weights.values())
    return min(MOST_TOKENS, TOKENS_PER_INPUT * widest), model.weights[EMBEDDING].shape[1], widest


def require_memory(model: StoredModel, title: str) -> None:
    """The peak holds the widest inputs, a few sets of states, and a few copies of a covariance."""
    n_tokens, width, widest = _sizes(model)
    if (needed := 4 * n_tokens * (widest + 4 * width) + 20 * widest**2) > (free := obtainable_memory()):
        raise DsparkError(
            f"{title} needs {human_size(needed)} of memory, but {human_size(free)} is free.",
            "Close other programs, or add --quick, which needs little and makes a less exact file.",
        )


def round_thoroughly(
    model: StoredModel,
    plan: Sequence[PlannedTensor],
    write_passages: Callable[[Path, int], Passages],
    kept: Path,
    title: str,
    reporter: Reporter,
) -> list[PlannedTensor]:
    """The plan, with its layers' matrices rounded. What `kept` holds from an earlier run of this plan is not redone."""
    tensors, design = {tensor.name: tensor for tensor in plan}, Design.of(model)
    n_layers, (n_tokens, width, _) = model.header.model_field("block_count"), _sizes(model)
    # The layers are kept until the output is whole, and two sets of states exist while one replaces the other.
    needed = 2 * sum(tensor.n_bytes for tensor in plan) + 16 * n_tokens * width
    require_space(kept, needed - sum(file.stat().st_size for file in kept.iterdir()), title, "write to another disk")

    if not (text := kept / FIRST_STEP).exists():
        rough = kept.with_name("rough.gguf")
        _write_rough(model, plan, rough, reporter)
        with whole_file(text) as partial:
            partial.write_text(json.dumps(write_passages(rough, n_tokens)), encoding="utf-8")
        rough.unlink()
    passages = json.loads(text.read_text(encoding="utf-8"))

    lengths = [len(passage) for passage in passages]
    if (saved := kept / "states.npz").exists():
        with np.load(saved) as arrays:
            n_done, states = int(arrays["n_done"]), States(arrays["exact"], arrays["rounded"], lengths)
        reporter.note(f"Going on from an earlier run, which finished {n_done} of {n_layers} layers.")
    else:
        n_done, states = 0, _first_states(tensors[EMBEDDING], design, passages)

    with reporter.task(title, n_layers) as update:
        for index in range(n_done, n_layers):
            update(index)
            _round_and_keep(tensors, f"blk.{index}.", design, states, kept)
            with whole_file(saved) as partial, partial.open("wb") as file:
                np.savez(file, n_done=index + 1, exact=states.exact, rounded=states.rounded)
        update(n_layers)
    return [
        replace(tensor, weights=_Finished(tensor, path)) if (path := kept / f"{tensor.name}.npy").exists() else tensor
        for tensor in plan
    ]


def _write_rough(model: StoredModel, plan: Sequence[PlannedTensor], path: Path, reporter: Reporter) -> None:
    """It writes the calibration text several times faster than the 16-bit model would."""
    tensors = [replace(each, weights=_Plain(each.weights)) if each.encoding.bits else each for each in plan]
    fields = model.fields({"general.file_type": FILE_TYPES["w4"]})
    write_gguf(path, model.architecture, fields, tensors, "Making a rough copy", reporter)


def _first_states(embedding: PlannedTensor, design: Design, passages: Passages) -> States:
    tokens, places = np.unique(np.concatenate(passages), return_inverse=True)
    rows = np.concatenate([embedding.weights.values(slice(token, token + 1)) for token in tokens.tolist()])
    exact = rows[places] * np.float32(design.embedding_scale)
    return States(exact, exact.copy(), [len(passage) for passage in passages])


def _round_and_keep(tensors: dict[str, PlannedTensor], prefix: str, design: Design, states: States, kept: Path) -> None:
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    values = {
        name: each.weights.values(slice(0, each.n_rows)).reshape(each.weights.shape) for name, each in own.items()
    }
    bits = {part: own[f"{part}.weight"].encoding.bits or 0 for part in MATRICES}
    for part, found in round_layer(Layer(design, values), bits, states).items():
        with whole_file(kept / f"{prefix}{part}.weight.npy") as partial, partial.open("wb") as file:
            np.save(file, blocks.pack(found, bits[part]))
