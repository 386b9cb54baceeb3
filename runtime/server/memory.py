"""Whether a launch fits in memory, judged before anything is loaded."""

import os
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.host.limits import available_memory
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.server.command import Launch

WORKING_BYTES = 200_000_000
"""Buffers for a step, the vocabulary and the program."""
DRAFT_CELLS = 2304
"""The most that a draft keeps for one request: its window and two batches."""
CONTEXT_STEP = 256
FLAGS_THAT_CHANGE_THE_PLAN = {"-c", "--ctx-size", "-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}
FLAGS_THAT_SPARE_A_GPU = {"-ngl", "--gpu-layers", "--n-gpu-layers", "-nkvo", "--no-kv-offload"}


def memory_budget() -> int:
    if not (chosen := os.environ.get("DSPARK_MEMORY", "").strip()):
        return available_memory()
    if not (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([MG])(i?)B?", chosen, re.IGNORECASE)):
        raise DsparkError(f"DSPARK_MEMORY={chosen} is not a size.", "Write it like 4GB or 500MB, or unset it.")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** (2 if size[2] in "Mm" else 3))


def _bytes_per_token(model: Path) -> int:
    """Of an F16 cache. A count is a list where layers differ."""
    field = read_header(model, brief=True).model_field
    heads = field("attention.head_count") or 1
    head_size = (field("embedding_length") or 0) // max(1, max(heads) if isinstance(heads, list) else heads)
    widths = (field("attention.key_length") or head_size) + (field("attention.value_length") or head_size)
    kv_heads = field("attention.head_count_kv") or heads
    return int(2 * widths * (sum(kv_heads) if isinstance(kv_heads, list) else kv_heads * (field("block_count") or 0)))


def _fixed_bytes(launch: Launch) -> int:
    fixed = WORKING_BYTES + launch.target.stat().st_size
    if launch.draft:
        fixed += launch.draft.stat().st_size + launch.parallel * DRAFT_CELLS * _bytes_per_token(launch.draft)
    return fixed


def memory_needed(launch: Launch) -> int:
    """With the context full."""
    return _fixed_bytes(launch) + launch.context * _bytes_per_token(launch.target)


def _budget_for(launch: Launch) -> int:
    if not launch.gpu:
        return memory_budget()
    return launch.gpu.free_bytes if launch.gpu.has_own_memory else min(launch.gpu.free_bytes, memory_budget())


def require_memory(launch: Launch) -> None:
    needed, budget = memory_needed(launch), _budget_for(launch)
    flags = FLAGS_THAT_CHANGE_THE_PLAN | (FLAGS_THAT_SPARE_A_GPU if launch.gpu else set())
    if needed <= budget or flags & set(launch.extra):
        return
    fitting = (budget - _fixed_bytes(launch)) // max(1, _bytes_per_token(launch.target)) // CONTEXT_STEP * CONTEXT_STEP
    smaller = "Use --no-draft or a smaller model" if launch.draft else "Use a smaller model"
    other_way = "use --backend cpu" if launch.gpu else "set DSPARK_MEMORY to the size that dspark may count on"
    raise DsparkError(
        f"{launch.name}{' with its draft' * bool(launch.draft)} needs {human_size(needed)} of memory at --ctx "
        f"{launch.context}, and {human_size(budget)} is available{f' to {launch.gpu.name}' if launch.gpu else ''}.",
        f"{f'--ctx {fitting} would fit' if fitting > 0 else f'No context would fit. {smaller}'}. "
        f"Or close other programs, or {other_way}.",
    )


def count_fitting_together(launches: Sequence[Launch]) -> int:
    """How many can be loaded at once, whichever they are."""
    budget = min(map(_budget_for, launches))
    return max(1, sum(total <= budget for total in accumulate(sorted(map(memory_needed, launches), reverse=True))))
