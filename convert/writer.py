"""Writes a GGUF file a few rows at a time, under a temporary name."""

import math
import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from dspark.convert.blocks import Bytes
from dspark.convert.encodings import Encoding
from dspark.convert.versions import VERSION_KEY, converter_version
from dspark.convert.weights import Weights
from dspark.runtime.files import require_space, whole_file
from dspark.runtime.modelfile.draft_match import DRAFT_ARCHITECTURE, vocabulary_sha256
from dspark.runtime.modelfile.header import FORMAT_VERSION, SKETCH, SKETCH_FORMAT_VERSION
from dspark.runtime.progress import Reporter

CHUNK_VALUES = 1 << 20
MAX_THREADS = 8
VALUE_TYPES: dict[type, gguf.GGUFValueType] = {int: gguf.GGUFValueType.UINT32, bytes: gguf.GGUFValueType.ARRAY}
"""gguf's own choices would be a signed number and a string."""
FILE_TYPES = {
    "w4": 88,
    "portable": gguf.LlamaFileType.MOSTLY_Q4_K_S.value,
    "exact": gguf.LlamaFileType.MOSTLY_Q5_0.value,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16.value,
    "f16": gguf.LlamaFileType.MOSTLY_F16.value,
    "f32": gguf.LlamaFileType.ALL_F32.value,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0.value,
}


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    weights: Weights
    encoding: Encoding

    @property
    def n_rows(self) -> int:
        return math.prod(self.weights.shape[:-1])

    @property
    def n_bytes(self) -> int:
        return self.n_rows * self.encoding.row_bytes(self.weights.shape[-1])


@dataclass
class Plan:
    """Everything that a file will hold. Making one checks the input and reads no weights."""

    architecture: str
    file_type: str
    fields: dict[str, Any]
    tokenizer: dict[str, Any] = field(default_factory=dict)
    tensors: list[PlannedTensor] = field(default_factory=list)

    def add(self, name: str, weights: Weights, encoding: Encoding) -> None:
        self.tensors.append(PlannedTensor(name, weights, encoding))


class StoredField(bytes):
    """A field's type and value, as another GGUF file holds them."""


class _Writer(gguf.GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: gguf.GGUFValueType, add_vtype: bool, sub_type: gguf.GGUFValueType | None = None
    ) -> bytes:
        # Values would not survive a round trip: they lose their integer widths, and tokens that are not UTF-8.
        return val if isinstance(val, StoredField) else super()._pack_val(val, vtype, add_vtype, sub_type)


def format_version(tensors: list[PlannedTensor]) -> int:
    return SKETCH_FORMAT_VERSION if any(tensor.name == SKETCH for tensor in tensors) else FORMAT_VERSION


def require_room(output: Path, n_bytes: int) -> None:
    require_space(output.parent, n_bytes, f"Writing {output.name}", "write it to another disk")


def write(plan: Plan, output: Path, name: str, source: str, reporter: Reporter) -> None:
    tokens = plan.tokenizer["tokenizer.ggml.tokens"]
    require_room(output, sum(tensor.n_bytes for tensor in plan.tensors) + 64 * len(tokens))

    identity = {
        "general.name": name,
        "general.file_type": FILE_TYPES[plan.file_type],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        "dspark.format_version": format_version(plan.tensors),
        VERSION_KEY: converter_version(plan.architecture == DRAFT_ARCHITECTURE, plan.file_type),
        "dspark.type": plan.file_type,
        "dspark.source": source,
        "dspark.vocabulary_sha256": vocabulary_sha256(tokens),
    }
    # The tokenizer comes last, so that a warm start can read the rest without it.
    fields = identity | plan.fields | plan.tokenizer
    write_gguf(output, plan.architecture, fields, plan.tensors, f"Converting {name} to {plan.file_type}", reporter)


def write_gguf(
    output: Path,
    architecture: str,
    fields: dict[str, Any],
    tensors: list[PlannedTensor],
    title: str,
    reporter: Reporter,
) -> None:
    with (
        whole_file(output) as partial,
        closing(_Writer(partial, architecture)) as writer,
        reporter.task(title, sum(tensor.n_bytes for tensor in tensors)) as update,
        closing(_encoded(tensors)) as chunks,
    ):
        for key, value in fields.items():
            writer.add_key_value(key, value, VALUE_TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value))
        for tensor in tensors:
            # gguf writes any type id, provided that it is not asked to work out a shape from bytes.
            type_id = cast(gguf.GGMLQuantizationType, tensor.encoding.type_id)
            writer.add_tensor_info(tensor.name, tensor.weights.shape, np.dtype(np.float32), tensor.n_bytes, type_id)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        (file,) = writer.fout or []
        done = 0
        for starts_tensor, chunk in chunks:
            if starts_tensor:
                writer.write_padding(file, file.tell())
            file.write(np.ascontiguousarray(chunk).data)
            update(done := done + chunk.nbytes)
        writer.write_padding(file, file.tell())


def _encoded(tensors: list[PlannedTensor]) -> Generator[tuple[bool, Bytes], None, None]:
    """Chunks in file order, each with whether it starts a tensor. A few are encoded ahead, on other threads."""
    n_threads = min(MAX_THREADS, os.cpu_count() or 1)
    ahead: deque[tuple[bool, Future[Bytes]]] = deque()
    with ThreadPoolExecutor(n_threads) as pool:
        for tensor in tensors:
            step = max(tensor.weights.least_rows, CHUNK_VALUES // tensor.weights.shape[-1] // 128 * 128)
            for start in range(0, tensor.n_rows, step):
                rows = slice(start, min(start + step, tensor.n_rows))
                ahead.append((start == 0, pool.submit(tensor.weights.encode, rows, tensor.encoding)))
                if len(ahead) > 2 * n_threads:
                    starts_tensor, chunk = ahead.popleft()
                    yield starts_tensor, chunk.result()
        for starts_tensor, chunk in ahead:
            yield starts_tensor, chunk.result()
