"""Writes a twin of MiniCPM5-2B and its draft: their shapes and types, with random weights and a made-up vocabulary.

python tools/bench/twin.py FOLDER [--layers N]
"""

import argparse
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dspark.convert import sketch
from dspark.convert.blocks import Bytes, Floats
from dspark.convert.config import Config
from dspark.convert.encodings import BF16, F32, Q4_0, Q4_K, Q6_K, Q8_0, W4, W6, Encoding
from dspark.convert.transformer import Dimensions
from dspark.convert.weights import ComputedVector, Weights
from dspark.convert.writer import PlannedTensor, write_gguf
from dspark.runtime.console import REPORTER

TARGET = Dimensions(42, 2048, 6144, 16, 2, 128, 130560, 131072, 1e-6, 5e6, Config(Path(), {}))
DRAFT_LAYERS, RANK, MASK = 5, 256, 75982
TAPS = (2, 11, 21, 31, 40)
VENDOR_RATES = "0.88,0.78,0.70,0.63,0.56,0.51,0.46"
DISTINCT_ROWS = 509
LOGIT_SPREAD = 6.3
"""Makes logits as peaked as a real model's. Flat ones cost the sampler far more."""


class RandomWeights(Weights):
    """The blocks of a few rows in ever new combinations, which is quick to write."""

    least_rows = 1 << 14

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.name, self.shape = name, shape

    def values(self, rows: slice) -> Floats:
        if len(self.shape) == 1:
            return np.full((1, *self.shape), LOGIT_SPREAD if self.name == "output_norm" else 1, np.float32)
        if self.name == "conf_proj":  # a confidence that says nothing, as acceptance is simulated
            return np.zeros(self.shape, np.float32)
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), rows.start])
        shape = (min(DISTINCT_ROWS, rows.stop - rows.start), self.shape[1])
        return rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        encoded = self._random_k_quant(encoding) if encoding in (Q4_K, Q6_K) else super().encode(rows, encoding)
        blocks = encoded.reshape(len(encoded), -1, encoding.row_bytes(max(encoding.block, 32)))
        n_rows, n_blocks = rows.stop - rows.start, blocks.shape[1]
        picks = np.random.default_rng(rows.start).integers(0, len(blocks), (n_rows, n_blocks))
        mixed: Bytes = blocks[picks, np.arange(n_blocks)].reshape(n_rows, -1)
        return mixed

    def _random_k_quant(self, encoding: Encoding) -> Bytes:
        """The gguf package cannot round to these types. Any bytes will do, but for a block's F16 scales."""
        shape = (DISTINCT_ROWS, self.shape[1] // encoding.block, encoding.block_bytes)
        blocks = np.random.default_rng(zlib.crc32(self.name.encode())).integers(0, 256, shape, np.uint8)
        if encoding == Q6_K:
            blocks[..., -2:] = np.array([2**-16], "<f2").view(np.uint8)
        else:
            blocks[..., :4] = np.array([2**-14, 7.5 * 2**-14], "<f2").view(np.uint8)
        return blocks.reshape(DISTINCT_ROWS, -1)


class RandomSketch(sketch.HeadSketch):
    """Costs the engine what a fitted one does, and is quick to write."""

    def basis(self) -> Floats:
        return RandomWeights("basis", (1 + sketch.N_DIRECTIONS, self.head.shape[1])).values(slice(0, DISTINCT_ROWS))

    def blocks(self, first: int, end: int) -> Bytes:
        shape = ((end - first) * sketch.BLOCK_TOKENS, sketch.N_DIRECTIONS + self.head.shape[1] // sketch.GROUP)
        return sketch.pack(np.random.default_rng(first).integers(0, 16, shape, np.uint8), np.ones(shape[0], np.float32))


def _tokenizer(size: Dimensions) -> dict[str, Any]:
    """Printable ASCII, and then words, so that every reply has text."""
    tokens = ["<s>", "</s>", "Ġ", "Ċ", *map(chr, range(33, 127)), "Ġw"]
    tokens += [f"Ġw{number}" for number in range(size.vocabulary - len(tokens))]
    kinds = [gguf.TokenType.CONTROL.value] * 2 + [gguf.TokenType.NORMAL.value] * (len(tokens) - 2)
    fields = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1, "merges": ["Ġ w"]}
    return {f"tokenizer.ggml.{key}": value for key, value in (fields | {"tokens": tokens, "token_type": kinds}).items()}


def _tensors(shapes: dict[str, tuple[int, ...]], usual: Encoding, others: dict[str, Encoding]) -> list[PlannedTensor]:
    return [
        PlannedTensor(f"{name}.weight", RandomWeights(name, shape), others.get(name, usual) if len(shape) > 1 else F32)
        for name, shape in shapes.items()
    ]


def _layers(size: Dimensions, has_head_norms: bool) -> dict[str, tuple[int, ...]]:
    parts = size.layer_tensors() | (size.head_norms() if has_head_norms else {})
    return {f"blk.{layer}.{name}": shape for layer in range(size.layers) for name, shape in parts.values()}


def _write_target(path: Path, size: Dimensions, usual: Encoding, others: dict[str, Encoding]) -> None:
    table = (size.vocabulary, size.width)
    shapes = {"token_embd": table, "output": table, "output_norm": (size.width,)} | _layers(size, False)
    fields = size.fields("llama") | _tokenizer(size)
    write_gguf(path, "llama", fields, _tensors(shapes, usual, others), f"Writing {path.name}", REPORTER)


def _write_draft(
    path: Path, target: Dimensions, usual: Encoding, others: dict[str, Encoding], added: Sequence[PlannedTensor] = ()
) -> None:
    size = replace(target, layers=min(target.layers, DRAFT_LAYERS))
    taps = sorted({max(1, tap * target.layers // TARGET.layers) for tap in TAPS})
    shapes: dict[str, tuple[int, ...]] = {
        "fc": (size.width, size.width * len(taps)),
        "conf_proj": (1, size.width + RANK),
    }
    shapes |= dict.fromkeys(["markov_w1", "markov_w2"], (size.vocabulary, RANK))
    shapes |= {"enc.output_norm": (size.width,), "output_norm": (size.width,)} | _layers(size, True)
    fields = size.fields("dflash") | {"dflash.block_size": 7, "dflash.target_layers": taps}
    fields |= _tokenizer(size) | {"tokenizer.ggml.mask_token_id": MASK % size.vocabulary}
    write_gguf(path, "dflash", fields, [*_tensors(shapes, usual, others), *added], f"Writing {path.name}", REPORTER)


def write_bf16_draft(folder: Path, layers: int) -> Path:
    """The draft as the vendor's GGUF file has it: in BF16, with neither a head nor a sketch."""
    draft = folder / f"twin-draft-{layers}-{TARGET.vocabulary}-bf16.gguf"
    if not draft.exists():
        bias = PlannedTensor("conf_proj.bias", ComputedVector("bias", np.zeros(1, np.float32)), F32)
        _write_draft(draft, replace(TARGET, layers=layers), BF16, {}, [bias])
    return draft


def write_q4_k_m_twin(folder: Path, layers: int) -> Path:
    """The target in the mix of types that the vendor's GGUF file has."""
    target, eighth = folder / f"twin-target-{layers}-{TARGET.vocabulary}-q4_k_m.gguf", layers // 8
    if not target.exists():
        finer = [n for n in range(layers) if not eighth <= n < 7 * layers // 8 or (n - eighth) % 3 == 2]
        names = ["output", *(f"blk.{layer}.{part}" for layer in finer for part in ("attn_v", "ffn_down"))]
        _write_target(target, replace(TARGET, layers=layers), Q4_K, dict.fromkeys(names, Q6_K))
    return target


def write_twin(
    folder: Path, is_stock: bool, layers: int, vocabulary: int = TARGET.vocabulary, has_sketch: bool = True
) -> tuple[Path, Path]:
    """The target and the draft, in the types that dspark or llama.cpp's Q4_0 gives them. Files that exist are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    size = replace(TARGET, layers=layers, vocabulary=vocabulary)
    usual, table = Q4_0 if is_stock else W4, (size.vocabulary, size.width)
    target, draft = (folder / f"twin-{role}-{layers}-{vocabulary}-{usual.name}.gguf" for role in ("target", "draft"))
    draft = draft if has_sketch else draft.with_stem(f"{draft.stem}-unsketched")

    if not target.exists():
        _write_target(target, size, usual, {"output": Q6_K} if is_stock else {"output": W6, "token_embd": Q8_0})
    if not draft.exists() and is_stock:
        _write_draft(draft, size, usual, {"conf_proj": F32})
    elif not draft.exists():
        head = RandomWeights("output", table)
        added = [PlannedTensor("output.weight", head, usual)]
        added += RandomSketch(head).tensors() if has_sketch and sketch.HeadSketch.suits(*table) else []
        _write_draft(draft, size, usual, {"conf_proj": F32, "markov_w1": Q8_0, "markov_w2": Q8_0}, added)
    return target, draft


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=TARGET.layers)
    arguments = parser.parse_args()
    for stock in (False, True):
        print(*write_twin(arguments.folder, stock, arguments.layers), sep="\n")
    for write in (write_q4_k_m_twin, write_bf16_draft):
        print(write(arguments.folder, arguments.layers))
