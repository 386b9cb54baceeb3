"""A DSpark draft as GGUF metadata and tensors."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark.convert.adapters import Adapted
from dspark.convert.architectures import architecture_of
from dspark.convert.blocks import Floats
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.config import Config
from dspark.convert.encodings import BY_ID, BY_NAME, F32, Q4_0, Q4_K, Q8_0, W4, first_fitting
from dspark.convert.lora.merged import open_checkpoint
from dspark.convert.metadata.tokenizer import tokenizer_fields
from dspark.convert.sketch import HeadSketch
from dspark.convert.target import output_head
from dspark.convert.transformer import Dimensions
from dspark.convert.weights import GgufWeights, PlainWeights, RotaryWeights, Weights
from dspark.convert.writer import Plan
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.draft_match import (
    DRAFT_ARCHITECTURE,
    TargetTraits,
    check_draft_matches,
    require_target,
    traits_of,
)
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.modelfile.parts import parts_of
from dspark.runtime.progress import Reporter

CONFIDENCE = "confidence_head.proj"
TARGET_COPIES = {"embed_tokens.weight", "lm_head.weight"}
"""Some drafts carry these; the engine uses the target's."""
ROTATED = tuple(f"attn_{part}.weight" for part in ("q", "k", "q_norm", "k_norm"))


class HalfSplitWeights(RotaryWeights):
    """The opposite order, for a draft that rotates neighbouring rows: llama.cpp's drafts rotate a head's halves."""

    def _reordered(self, data: NDArray[np.generic]) -> NDArray[np.generic]:
        return data.reshape(-1, self._head_size // 2, 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)


class ResizedWeights(Weights):
    """A table with a row for each token, cut short or filled up with zeros."""

    def __init__(self, source: Weights, n_rows: int) -> None:
        self.name, self.shape, self._source = source.name, (n_rows, source.shape[1]), source

    def values(self, rows: slice) -> Floats:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.zeros((stop - start, self.shape[1]), np.float32)
        if (end := min(stop, self._source.shape[0])) > start:
            values[: end - start] = self._source.values(slice(start, end))
        return values


@dataclass(frozen=True)
class Target:
    """What a draft takes from its target."""

    name: str
    traits: TargetTraits
    tokenizer: dict[str, Any]
    head: Weights | None
    base_vocabulary: int | None = None
    """For a merged adapter, which may have added tokens: how many its base has."""

    @classmethod
    def open(cls, path: Path | Adapted, reporter: Reporter) -> "Target":
        if isinstance(path, Adapted) or path.is_dir():
            checkpoint = open_checkpoint(path)
            model = architecture_of(checkpoint)
            size = model.size
            traits = TargetTraits(size.width, size.vocabulary, size.layers, architecture=model.name)
            tokenizer = tokenizer_fields(checkpoint.folder, checkpoint.config, reporter, checkpoint.base_folder)
            base_vocabulary = checkpoint.base.config.count("vocab_size") if checkpoint.base else None
            return cls(str(checkpoint.folder), traits, tokenizer, output_head(checkpoint, size), base_vocabulary)

        header = read_header(path)
        require_target(path, header)
        return cls(
            str(path),
            traits_of(header),
            {key: value for key, value in header.fields.items() if key.startswith("tokenizer.")},
            _stored_head(path, header),
        )


def _stored_head(path: Path, header: Header) -> Weights | None:
    """None if its values cannot be read here. The engine then lends the draft the target's own head."""
    headers = {path: header} | {part: read_header(part) for part in parts_of(path)[1:]}
    parts = {name: part for part, each in headers.items() for name in each.tensors}
    name = "output.weight" if "output.weight" in parts else "token_embd.weight"
    if name not in parts or "output.scale" in parts:
        return None
    if (stored := headers[parts[name]].tensors[name]).type_id not in BY_ID:
        return None
    head = GgufWeights(parts[name], name, stored)
    try:
        head.values(slice(0, 1))
    except NotImplementedError:
        return None
    return head


def plan_draft(checkpoint: Checkpoint, target: Target, file_type: str, head: str | None) -> Plan:
    if file_type == "exact":
        raise DsparkError(
            f"--type exact holds the weights of a 4-bit AWQ checkpoint, and {checkpoint.folder} is a draft.",
            "For a draft that stock llama.cpp loads, use --type portable or q8_0.",
        )
    config = Config(
        checkpoint.config.path, checkpoint.config.values | checkpoint.config.section("dflash_config").values
    )
    size = Dimensions.read(config)
    _refuse_other_kinds(checkpoint, config, size)

    taps = config.get("target_layer_ids")
    if not (isinstance(taps, list) and taps and all(type(tap) is int and tap >= 0 for tap in taps)):
        raise config.wrong("target_layer_ids", "a list of layer numbers")
    n_target_layers = config.count("num_target_layers") if config.get("num_target_layers") else None
    trained_size = size
    if target.base_vocabulary == size.vocabulary and target.traits.vocabulary_size:
        size = replace(size, vocabulary=target.traits.vocabulary_size)
    expected = TargetTraits(size.width, size.vocabulary, n_target_layers)
    check_draft_matches(str(checkpoint.folder), expected, taps, target.name, target.traits)
    mask = config.count("mask_token_id", least=0)
    if mask >= size.vocabulary:
        raise config.wrong("mask_token_id", f"below {size.vocabulary}")

    has_confidence = config.get("enable_confidence_head") is True or f"{CONFIDENCE}.weight" in checkpoint.tensors
    fields = size.fields(DRAFT_ARCHITECTURE) | {
        "dflash.block_size": config.count("block_size"),
        "dflash.target_layers": [tap + 1 for tap in taps],  # llama.cpp reads the next layer's input
        "dflash.sample_from_anchor": config.get("sample_from_anchor", True) is True,
        "dflash.has_confidence_head": has_confidence,
        "dspark.target_block_count": target.traits.layers,
    }
    plan = Plan(DRAFT_ARCHITECTURE, file_type, fields, target.tokenizer | {"tokenizer.ggml.mask_token_id": mask})

    tensors = _tensors(trained_size, len(taps), config.count("markov_rank"), has_confidence)
    checkpoint.require(list(tensors))
    checkpoint.refuse_others({*tensors, *TARGET_COPIES})
    rotates_neighbours = not config.switch("rope_is_neox_style", True)
    for source, (name, shape) in tensors.items():
        usual = Q4_K if file_type == "portable" else BY_NAME[file_type]
        if len(shape) == 1 or (name == "conf_proj.weight" and usual.block > 1):
            usual = F32
        elif name.startswith("markov") and usual.block > 1:
            usual = Q8_0  # only a few rows are read per token
        weights: Weights = PlainWeights(checkpoint.tensor(source, shape))
        if name.startswith("markov") and size.vocabulary != trained_size.vocabulary:
            weights = ResizedWeights(weights, size.vocabulary)
        if rotates_neighbours and name.endswith(ROTATED):
            weights = HalfSplitWeights(weights, size.head_size)
        plan.add(name, weights, first_fitting(shape[-1], usual))

    # The head is the largest part of a round's drafting, and a rough copy proposes nearly the same tokens.
    if target.head and (head or file_type in ("w4", "portable")):
        choices = (BY_NAME[head],) if head else (W4 if file_type == "w4" else Q4_K, Q4_0)
        plan.add("output.weight", target.head, first_fitting(size.width, *choices))
    # A CPU reads a sketch of it instead. Stock llama.cpp would refuse those tensors, so other types go without.
    if target.head and file_type == "w4" and HeadSketch.suits(size.vocabulary, size.width):
        plan.tensors += HeadSketch(target.head).tensors()
    return plan


def _refuse_other_kinds(checkpoint: Checkpoint, config: Config, size: Dimensions) -> None:
    supported = {
        "markov_head_type": "vanilla",
        "draft_vocab_size": size.vocabulary,
        "use_sliding_window": False,
        "attention_bias": False,
    }
    others = [f"{key} {config.get(key)}" for key, value in supported.items() if config.get(key, value) != value]
    if size.rope_type != "default":
        others.append(f"{size.rope_type} position scaling")
    if others:
        raise DsparkError(
            f"{checkpoint.folder} is a kind of draft that dspark does not convert: it has {', '.join(others)}.",
            "Convert it with llama.cpp's converter, and pass the GGUF file as --draft.",
        )


def _tensors(size: Dimensions, n_taps: int, rank: int, has_confidence: bool) -> dict[str, tuple[str, tuple[int, ...]]]:
    """By name in the checkpoint: the GGUF name and the shape."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {
        "fc.weight": ("fc.weight", (size.width, size.width * n_taps)),
        "hidden_norm.weight": ("enc.output_norm.weight", (size.width,)),
        "norm.weight": ("output_norm.weight", (size.width,)),
        "markov_head.markov_w1.weight": ("markov_w1.weight", (size.vocabulary, rank)),
        "markov_head.markov_w2.weight": ("markov_w2.weight", (size.vocabulary, rank)),
    }
    if has_confidence:
        tensors[f"{CONFIDENCE}.weight"] = ("conf_proj.weight", (1, size.width + rank))
        tensors[f"{CONFIDENCE}.bias"] = ("conf_proj.bias", (1,))
    parts = size.layer_tensors() | size.head_norms()
    for layer in range(size.layers):
        for part, (name, shape) in parts.items():
            tensors[f"layers.{layer}.{part}.weight"] = (f"blk.{layer}.{name}.weight", shape)
    return tensors
