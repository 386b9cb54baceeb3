"""A Llama checkpoint, plain or AWQ, as GGUF metadata and tensors."""

import math
from typing import Any

import numpy as np

from dspark.convert import awq
from dspark.convert.awq import AwqWeights
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.encodings import BY_NAME, F32, Q5_0, Q8_0, W4, W6, Encoding, first_fitting
from dspark.convert.tokenizer import tokenizer_fields
from dspark.convert.transformer import Dimensions
from dspark.convert.weights import ComputedVector, PlainWeights, RotaryWeights, Weights
from dspark.convert.writer import Plan
from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def read_target(checkpoint: Checkpoint) -> Dimensions:
    if checkpoint.architecture != "LlamaForCausalLM":
        raise DsparkError(
            f"{checkpoint.folder} holds a {checkpoint.architecture}, and a target must be a LlamaForCausalLM.",
            "Convert it with llama.cpp's converter, and pass the GGUF file.",
        )
    return Dimensions.read(checkpoint.config)


def is_tied(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("tie_word_embeddings", False) is True


def output_head(checkpoint: Checkpoint, size: Dimensions) -> Weights:
    return PlainWeights(checkpoint.tensor(EMBEDDING if is_tied(checkpoint) else HEAD, (size.vocabulary, size.width)))


def plan_target(checkpoint: Checkpoint, file_type: str, head: str | None, reporter: Reporter) -> Plan:
    size = read_target(checkpoint)
    awq.check_quantization(checkpoint)
    if file_type in ("w4", "portable") and not checkpoint.is_quantized:
        raise DsparkError(
            f"--type {file_type} holds the weights of a 4-bit AWQ checkpoint, and {checkpoint.folder} is not one.",
            "Use --type q8_0, bf16 or f16.",
        )
    _check_names(checkpoint, size)

    plan = Plan("llama", file_type, size.fields("llama"))
    _add_rope_scaling(plan, size)
    plan.tokenizer = tokenizer_fields(checkpoint.folder, checkpoint.config, reporter)

    usual = Q8_0 if file_type in ("w4", "portable") else BY_NAME[file_type]
    embedding_type = first_fitting(size.width, BY_NAME[head] if head else usual)
    head_type = first_fitting(size.width, W6) if file_type == "w4" and not head else embedding_type
    embedding = PlainWeights(checkpoint.tensor(EMBEDDING, (size.vocabulary, size.width)))
    plan.add("token_embd.weight", embedding, embedding_type)

    n_portable = 0
    for layer in range(size.layers):
        for part, (name, shape) in size.layer_tensors().items():
            stem = f"model.layers.{layer}.{part}"
            weights, encoding = _layer_weights(checkpoint, stem, shape, file_type, usual)
            n_portable += file_type == "w4" and encoding == Q5_0
            tensors = {"weight": (weights, encoding)}
            if f"{stem}.bias" in checkpoint.tensors:
                tensors["bias"] = (PlainWeights(checkpoint.tensor(f"{stem}.bias", shape[:1])), F32)
            for suffix, (weights, encoding) in tensors.items():
                rotary = RotaryWeights(weights, size.head_size) if name in ("attn_q", "attn_k") else weights
                plan.add(f"blk.{layer}.{name}.{suffix}", rotary, encoding)
    if n_portable:
        reporter.note(f"{n_portable} tensors take the portable form: w4 needs widths of 256 and groups of 128.")

    plan.add("output_norm.weight", PlainWeights(checkpoint.tensor(NORM, (size.width,))), F32)
    # A tied head gets a copy when its type is coarser: only a few rows of the embedding are read per step.
    if not is_tied(checkpoint) or head_type != embedding_type:
        plan.add("output.weight", output_head(checkpoint, size), head_type)
    return plan


def _layer_weights(
    checkpoint: Checkpoint, stem: str, shape: tuple[int, ...], file_type: str, usual: Encoding
) -> tuple[Weights, Encoding]:
    if len(shape) == 1 or f"{stem}.qweight" not in checkpoint.tensors:
        plain = PlainWeights(checkpoint.tensor(f"{stem}.weight", shape))
        return plain, F32 if len(shape) == 1 else first_fitting(shape[1], usual)
    weights = AwqWeights(checkpoint, stem, (shape[0], shape[1]))
    if file_type not in ("w4", "portable"):
        return weights, usual
    return weights, W4 if file_type == "w4" and weights.fits_w4 else Q5_0


def _check_names(checkpoint: Checkpoint, size: Dimensions) -> None:
    required = [EMBEDDING, NORM] if is_tied(checkpoint) else [EMBEDDING, HEAD, NORM]
    optional = {HEAD}
    for layer in range(min(size.layers, len(checkpoint.tensors))):
        for part, (_, shape) in size.layer_tensors().items():
            stem = f"model.layers.{layer}.{part}"
            is_packed = checkpoint.is_quantized and len(shape) == 2 and f"{stem}.weight" not in checkpoint.tensors
            required += [f"{stem}.{suffix}" for suffix in (awq.PARTS if is_packed else ("weight",))]
            if len(shape) == 2:
                optional.add(f"{stem}.bias")
    checkpoint.require(required)
    checkpoint.refuse_others({*required, *optional})


def _add_rope_scaling(plan: Plan, size: Dimensions) -> None:
    if size.rope_type == "linear":
        scaling: dict[str, Any] = {"type": "linear", "factor": size.rope.number("factor")}
        plan.fields |= {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}
    elif size.rope_type == "llama3":
        # Frequencies that turn less than `low` times over the first context are slowed fully, and past `high` not at all.
        low, high = size.rope.number("low_freq_factor"), size.rope.number("high_freq_factor")
        frequencies = size.rope_base ** -(np.arange(0, size.head_size, 2) / size.head_size)
        turns = size.rope.count("original_max_position_embeddings") * frequencies / math.tau
        kept = np.interp(turns, [low, high], [0, 1])
        divisors = 1 / (kept + (1 - kept) / size.rope.number("factor"))
        plan.add("rope_freqs.weight", ComputedVector("rope_freqs", divisors.astype(np.float32)), F32)
    elif size.rope_type != "default":
        raise DsparkError(
            f"{size.rope.path} scales positions with {size.rope_type}; dspark converts only linear and llama3 scaling.",
            "Convert it with llama.cpp's converter, and pass the GGUF file.",
        )
