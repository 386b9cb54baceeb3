"""Whether a launch fits in memory, judged before anything is loaded."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.host.backends import WITHOUT_OUR_KERNELS
from dspark.runtime.host.cpu import has_our_kernels
from dspark.runtime.host.limits import available_memory, obtainable_memory
from dspark.runtime.modelfile.draft_match import is_ordinary_draft
from dspark.runtime.modelfile.footprint import embedding_bytes
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.modelfile.parts import model_bytes
from dspark.runtime.server import arguments
from dspark.runtime.server.command import KvType, Launch

WORKING_BYTES = 200_000_000
"""Buffers for a step, the vocabulary and the program."""
DRAFT_CELLS = 4352
"""The most that a draft keeps for one request: its window and two batches."""
CONTEXT_STEP = 256
SMALLEST_AUTO_CONTEXT = 2048
Q8_0_BLOCK = 32
BYTES_PER_VALUE = {KvType.f16: 2, KvType.q8_0: (Q8_0_BLOCK + 2) / Q8_0_BLOCK}
CONTEXT_FLAGS = {"-c", "--ctx-size"}
FLAGS_THAT_CHANGE_THE_PLAN = CONTEXT_FLAGS | {"-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}
FLAGS_THAT_KEEP_F16 = {"-ctk", "--cache-type-k", "-ctv", "--cache-type-v", "-fa", "--flash-attn", "--slot-save-path"}
"""A quantized cache needs flash attention, and a saved slot opens only with the type that it was saved in."""
ROTATED_HEAD = 64
"""llama.cpp rotates the heads of a quantized cache, which evens out their outliers, if this divides their size."""
FLAGS_THAT_SPARE_A_GPU = {"-ngl", "--gpu-layers", "--n-gpu-layers", "-nkvo", "--no-kv-offload"}


def memory_budget() -> int:
    if not (chosen := os.environ.get("DSPARK_MEMORY", "").strip()):
        return obtainable_memory()
    if not (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([MG])(i?)B?", chosen, re.IGNORECASE)):
        raise DsparkError(f"DSPARK_MEMORY={chosen} is not a size.", "Write it like 4GB or 500MB, or unset it.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** (2 if size[2] in "Mm" else 3))


def context_limit(model: Path) -> int | None:
    """The longest text that it was trained for."""
    return read_header(model, brief=True).model_field("context_length") or None


def _head_sizes(header: Header) -> list[int]:
    """The sizes of a key and of a value. The header gives a list of head counts where layers differ."""
    heads = header.model_field("attention.head_count") or 1
    usual = (header.model_field("embedding_length") or 0) // max(1, max(heads) if isinstance(heads, list) else heads)
    return [header.model_field(f"attention.{part}_length") or usual for part in ("key", "value")]


def _bytes_per_token(model: Path, kv_type: KvType = KvType.f16) -> int:
    header = read_header(model, brief=True)
    heads = header.model_field("attention.head_count_kv") or header.model_field("attention.head_count") or 1
    all_heads = sum(heads) if isinstance(heads, list) else heads * (header.model_field("block_count") or 0)
    return int(BYTES_PER_VALUE[kv_type] * sum(_head_sizes(header)) * all_heads)


def _takes_q8_0(model: Path) -> bool:
    return not any(size % Q8_0_BLOCK for size in _head_sizes(read_header(model, brief=True)))


def least_memory(weight_bytes: int) -> int:
    """What files of this size take before any context. It is all that can be known before they are here."""
    return WORKING_BYTES + weight_bytes


def prefers_q8_0(launch: Launch) -> bool:
    """Our CPU kernels read a Q8_0 cache fastest. What it costs in quality was measured only for Llama models."""
    if launch.gpu or launch.embedding or FLAGS_THAT_KEEP_F16 & set(arguments.flags(launch.extra)):
        return False
    header = read_header(launch.target, brief=True)
    key_size, value_size = _head_sizes(header)
    is_llama = header.fields.get("general.architecture") == "llama"
    return is_llama and key_size == value_size and key_size % ROTATED_HEAD == 0 and has_our_kernels()


def _fixed_bytes(launch: Launch) -> int:
    fixed = least_memory(model_bytes(launch.target))
    if launch.draft:
        cells = 0 if is_ordinary_draft(launch.draft) else launch.parallel * DRAFT_CELLS
        fixed += model_bytes(launch.draft) + cells * _bytes_per_token(launch.draft)
    return fixed


def _context_bytes_per_token(launch: Launch) -> int:
    """An ordinary draft keeps the whole context too."""
    of_draft = _bytes_per_token(launch.draft) if launch.draft and is_ordinary_draft(launch.draft) else 0
    return _bytes_per_token(launch.target, launch.kv_type) + of_draft


def _mapped_bytes(launch: Launch) -> int:
    return _fixed_bytes(launch) + launch.context * _context_bytes_per_token(launch)


def memory_needed(launch: Launch) -> int:
    """The bytes that the launch needs once its context is full. On the CPU, the embedding can stay on disk."""
    return _mapped_bytes(launch) - (0 if launch.gpu else embedding_bytes(launch.target))


def _fits(launch: Launch, budget: int) -> bool:
    # Finding the embedding's size takes the whole header, which most starts need not read.
    return _mapped_bytes(launch) <= budget or memory_needed(launch) <= budget


def _budget_for(launch: Launch) -> int:
    if not launch.gpu:
        return memory_budget()
    return launch.gpu.free_bytes if launch.gpu.has_own_memory else min(launch.gpu.free_bytes, memory_budget())


def fit_in_memory(launch: Launch) -> Launch:
    """The launch with the type of cache and the context that fit, or an error that names a context which would."""
    launch = replace(launch, context=launch.auto_context or launch.context)
    if launch.may_quantize_kv:
        launch = replace(launch, kv_type=KvType.q8_0 if prefers_q8_0(launch) else KvType.f16)
    elif launch.kv_type == KvType.q8_0 and not _takes_q8_0(launch.target):
        raise DsparkError(
            f"A Q8_0 cache needs a head size that divides by {Q8_0_BLOCK}, and {launch.name} has another.",
            "Use --kv-type f16.",
        )
    budget = _budget_for(launch)
    flags = FLAGS_THAT_CHANGE_THE_PLAN | (FLAGS_THAT_SPARE_A_GPU if launch.gpu else set())
    if flags & set(arguments.flags(launch.extra)) or _fits(launch, budget):
        return launch
    # Only our Q8_0 attention is known to give a token the same result in every size of batch.
    is_ours = not launch.gpu or launch.gpu.backend not in WITHOUT_OUR_KERNELS
    if launch.may_quantize_kv and is_ours and _takes_q8_0(launch.target):
        launch = replace(launch, kv_type=KvType.q8_0)
    if _fits(launch, budget):
        return launch

    per_token = max(1, _context_bytes_per_token(launch))
    fitting = (budget - memory_needed(replace(launch, context=0))) // per_token // CONTEXT_STEP * CONTEXT_STEP
    if launch.auto_context:
        # A GPU that auto chose is not worth most of the context.
        smallest = max(SMALLEST_AUTO_CONTEXT, launch.context // 4 if launch.may_leave_gpu else 0)
        if fitting >= smallest:
            return replace(launch, context=fitting)
        launch = replace(launch, context=min(launch.context, smallest))

    needed = memory_needed(launch)
    smaller = "Use --no-draft or a smaller model" if launch.draft else "Use a smaller model"
    other_way = "use --backend cpu" if launch.gpu else "set DSPARK_MEMORY to the size that dspark may count on"
    raise DsparkError(
        f"{launch.name}{' with its draft' * bool(launch.draft)} needs {human_size(needed)} of memory at --ctx "
        f"{launch.context}, and {human_size(budget)} is available{f' to {launch.gpu.name}' if launch.gpu else ''}.",
        f"{f'--ctx {fitting} would fit' if fitting > 0 else f'No context would fit. {smaller}'}. "
        f"Or close other programs, or {other_way}.",
    )


def crowding_warning(launch: Launch) -> str | None:
    """For a launch that fits only because macOS will make room."""
    if sys.platform == "darwin" and not _fits(launch, available := available_memory()):
        return (
            f"Warning: {launch.name} needs up to {human_size(memory_needed(launch))} of memory, and "
            f"{human_size(available)} is free. macOS will compress or swap out other programs. "
            "If it is slow, close some or lower --ctx."
        )
    return None


def count_fitting_together(launches: Sequence[Launch]) -> int:
    """How many can be loaded at once, whichever they are."""
    budget = min(map(_budget_for, launches))
    return max(1, sum(total <= budget for total in accumulate(sorted(map(memory_needed, launches), reverse=True))))
