"""A target checkpoint, plain or AWQ, as GGUF metadata and tensors."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dspark.convert import awq
from dspark.convert.architectures import USE_STOCK_CONVERTER, Llama, architecture_of
from dspark.convert.awq import AwqWeights
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.encoders.bert import ENCODERS, plan_encoder
from dspark.convert.encodings import BY_NAME, F32, Q4_K, Q5_0, Q6_K, Q8_0, W4, W6, Encoding, first_fitting
from dspark.convert.metadata.sampling import sampling_fields
from dspark.convert.metadata.tokenizer import tokenizer_fields
from dspark.convert.transformer import Dimensions
from dspark.convert.weights import ComputedVector, PlainWeights, RotaryWeights, Weights
from dspark.convert.writer import Plan
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import AWQ_FILE_TYPES
from dspark.runtime.progress import Reporter

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def output_head(checkpoint: Checkpoint, size: Dimensions) -> Weights:
    name = EMBEDDING if shares_head(checkpoint, architecture_of(checkpoint)) else HEAD
    return PlainWeights(checkpoint.tensor(name, (size.vocabulary, size.width)))


def shares_head(checkpoint: Checkpoint, model: Llama) -> bool:
    """As in transformers, a stored head that differs from the embedding wins over a config that ties them."""
    if not model.is_tied or HEAD not in checkpoint.tensors:
        return model.is_tied
    shape = (model.size.vocabulary, model.size.width)
    embedding, head = (PlainWeights(checkpoint.tensor(name, shape)) for name in (EMBEDDING, HEAD))
    parts = (slice(start, start + 1024) for start in range(0, shape[0], 1024))
    return all(np.array_equal(embedding.values(rows), head.values(rows)) for rows in parts)


def plan_target(checkpoint: Checkpoint, file_type: str, head: str | None, reporter: Reporter) -> Plan:
    if checkpoint.architecture in ENCODERS:
        return plan_encoder(checkpoint, file_type, head)
    model = architecture_of(checkpoint)
    size = model.size
    awq.check_quantization(checkpoint)
    if file_type in AWQ_FILE_TYPES and not checkpoint.is_quantized:
        raise DsparkError(
            f"--type {file_type} holds the weights of a 4-bit AWQ checkpoint, and {checkpoint.folder} is not one.",
            "Use --type q8_0, bf16 or f16, or round it to 4 bits with dspark quantize --type w4.",
        )
    _check_names(checkpoint, model)
    _check_biases(checkpoint, reporter)
    is_shared = shares_head(checkpoint, model)
    if model.is_tied and not is_shared:
        reporter.note(f"Warning: {model.config.path} ties {HEAD} to the embedding, but they differ. Both are kept.")

    sampling = sampling_fields(checkpoint.folder, checkpoint.config, reporter, checkpoint.base_folder)
    plan = Plan(model.name, file_type, model.fields() | sampling)
    _add_rope_scaling(plan, model)
    plan.tokenizer = tokenizer_fields(checkpoint.folder, checkpoint.config, reporter, checkpoint.base_folder)

    usual = Q8_0 if file_type in AWQ_FILE_TYPES else BY_NAME[file_type]
    head_type = first_fitting(size.width, BY_NAME[head] if head else {"w4": W6, "portable": Q6_K}.get(file_type, usual))
    # In Q6_K, one tensor serves a tied model for both.
    is_as_head = head or (is_shared and head_type == Q6_K)
    embedding_type = head_type if is_as_head else first_fitting(size.width, usual)
    embedding = PlainWeights(checkpoint.tensor(EMBEDDING, (size.vocabulary, size.width)))
    plan.add("token_embd.weight", embedding, embedding_type)

    n_widened = 0
    for layer in range(size.layers):
        for part, (name, shape) in model.layer_tensors(layer).items():
            stem = f"model.layers.{layer}.{part}"
            weights, encoding = _layer_weights(checkpoint, stem, shape, file_type, usual)
            n_widened += file_type != "exact" and encoding == Q5_0
            tensors = {"weight": (weights, encoding)}
            if f"{stem}.bias" in checkpoint.tensors:
                tensors["bias"] = (PlainWeights(checkpoint.tensor(f"{stem}.bias", shape[:1])), F32)
            for suffix, (weights, encoding) in tensors.items():
                is_reordered = model.rotates_neighbours and name in ("attn_q", "attn_k")
                rotary = RotaryWeights(weights, size.head_size) if is_reordered else weights
                plan.add(f"blk.{layer}.{name}.{suffix}", rotary, encoding)
    if n_widened:
        reporter.note(f"{n_widened} tensors are stored as Q5_0: {file_type} needs widths of 256 and groups of 128.")

    norm, name = model.final_norm
    plan.add(name, PlainWeights(checkpoint.tensor(norm, (size.width,))), F32)
    # A tied head gets a copy when its type is coarser: only a few rows of the embedding are read per step.
    if not is_shared or head_type != embedding_type:
        plan.add("output.weight", output_head(checkpoint, size), head_type)
    return plan


def _layer_weights(
    checkpoint: Checkpoint, stem: str, shape: tuple[int, ...], file_type: str, usual: Encoding
) -> tuple[Weights, Encoding]:
    if len(shape) == 3:
        # A convolution's kernels, one per channel. llama.cpp takes them as a matrix, and in F32 only.
        return PlainWeights(replace(checkpoint.tensor(f"{stem}.weight", shape), shape=(shape[0], shape[2]))), F32
    if len(shape) == 1 or f"{stem}.qweight" not in checkpoint.tensors:
        plain = PlainWeights(checkpoint.tensor(f"{stem}.weight", shape))
        return plain, F32 if len(shape) == 1 else first_fitting(shape[1], usual)
    weights = AwqWeights(checkpoint, stem, (shape[0], shape[1]))
    if file_type not in AWQ_FILE_TYPES:
        return weights, usual
    return weights, {"w4": W4, "portable": Q4_K}.get(file_type, Q5_0) if weights.fits_w4 else Q5_0


def _check_names(checkpoint: Checkpoint, model: Llama) -> None:
    norm, _ = model.final_norm
    required = [EMBEDDING, norm] if model.is_tied else [EMBEDDING, HEAD, norm]
    optional = {HEAD}
    for layer in range(min(model.size.layers, len(checkpoint.tensors))):
        for part, (_, shape) in model.layer_tensors(layer).items():
            stem = f"model.layers.{layer}.{part}"
            is_packed = checkpoint.is_quantized and len(shape) == 2 and f"{stem}.weight" not in checkpoint.tensors
            required += [f"{stem}.{suffix}" for suffix in (awq.PARTS if is_packed else ("weight",))]
            if len(shape) == 2 and model.takes_biases:
                optional.add(f"{stem}.bias")
    if [name for name in required if name not in checkpoint.tensors] == [HEAD]:
        raise DsparkError(
            f"{checkpoint.folder} lacks {HEAD}, and its config.json does not tie it to the embedding.",
            "If the model shares them, set tie_word_embeddings to true. Otherwise download the checkpoint again.",
        )
    checkpoint.require(required)
    checkpoint.refuse_others({*required, *optional})


def _check_biases(checkpoint: Checkpoint, reporter: Reporter) -> None:
    config = checkpoint.config
    for key, block in (("attention_bias", ".self_attn."), ("mlp_bias", ".mlp.")):
        has_biases = any(block in name and name.endswith(".bias") for name in checkpoint.tensors)
        if has_biases != config.switch(key, False):
            found = "have such biases, which are kept" if has_biases else "have no such biases"
            reporter.note(
                f"Warning: {key} is {'off' if has_biases else 'on'} in {config.path}, but the weights {found}."
            )


def _add_rope_scaling(plan: Plan, model: Llama) -> None:
    size = model.size
    if size.rope_type not in ("default", *model.rope_scalings):
        raise DsparkError(
            f"{size.rope.path} scales positions with {size.rope_type}; "
            f"dspark converts only {' and '.join(model.rope_scalings)} scaling.",
            USE_STOCK_CONVERTER,
        )
    if size.rope_type == "linear":
        scaling: dict[str, Any] = {"type": "linear", "factor": size.rope.number("factor")}
        plan.fields |= {f"{model.name}.rope.scaling.{key}": value for key, value in scaling.items()}
    elif size.rope_type == "llama3":
        # Frequencies that turn less than `low` times over the first context are slowed fully, and past `high` not at all.
        low, high = size.rope.number("low_freq_factor"), size.rope.number("high_freq_factor")
        frequencies = size.rope_base ** -(np.arange(0, size.head_size, 2) / size.head_size)
        turns = size.rope.count("original_max_position_embeddings") * frequencies / math.tau
        kept = np.interp(turns, [low, high], [0, 1])
        divisors = 1 / (kept + (1 - kept) / size.rope.number("factor"))
        plan.add("rope_freqs.weight", ComputedVector("rope_freqs", divisors.astype(np.float32)), F32)
