"""A model in a GGUF file, of any architecture, as the input of another file."""

from pathlib import Path
from typing import Any

import numpy as np

from dspark.convert.blocks import Bytes, Floats
from dspark.convert.encodings import BY_ID, Encoding
from dspark.convert.weights import GgufWeights
from dspark.convert.writer import StoredField
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.draft_match import DRAFT_ARCHITECTURE
from dspark.runtime.modelfile.header import StoredTensor, read_header, read_stored_fields

USE_16_BITS = "Pass the model's checkpoint, or a 16-bit GGUF file of it."
NOT_COPIED = ("general.architecture", "general.alignment", "split.", "quantize.")
"""Keys that are not copied. The writer sets the first, and the others describe how the input was stored."""


class StoredWeights(GgufWeights):
    """Weights in a GGUF file. They are checked as they are read, and copied unchanged if their type stays."""

    def __init__(self, path: Path, name: str, stored: StoredTensor) -> None:
        encoding = BY_ID.get(stored.type_id)
        if not encoding:
            raise DsparkError(f"{name} in {path} has type {stored.type_id}, which dspark cannot read.", USE_16_BITS)
        if not stored.shape or 0 in stored.shape or stored.shape[-1] % encoding.block:
            raise DsparkError(f"{name} in {path} has an impossible shape.", "Download or convert it again.")
        super().__init__(path, name, stored)

    def values(self, rows: slice) -> Floats:
        try:
            with np.errstate(invalid="ignore"):
                values = super().values(rows)
        except NotImplementedError as error:
            raise DsparkError(
                f"{self.name} in {self._path} has type {self.encoding.name}, which dspark cannot read.", USE_16_BITS
            ) from error
        if not np.isfinite(values).all():
            raise DsparkError(
                f"{self.name} in {self._path} holds NaN or infinite values.", "Download or convert it again."
            )
        return values

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if encoding != self.encoding:
            return super().encode(rows, encoding)
        if encoding.name in ("f32", "f16", "bf16"):
            self.values(rows)
        return self.stored(rows)


class StoredModel:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = read_header(path)
        self.architecture = self.header.fields.get("general.architecture", "")
        if self.header.fields.get("split.count", 1) > 1:
            raise DsparkError(
                f"{path} is one part of a split model.", "Join the parts with llama.cpp's llama-gguf-split --merge."
            )
        if not (self.header.tensors and self.header.model_field("block_count")):
            kind = self.header.fields.get("general.type", self.architecture or "unknown")
            raise DsparkError(f"{path} holds no language model: its kind is '{kind}'.", USE_16_BITS)
        self.weights = {name: StoredWeights(path, name, stored) for name, stored in self.header.tensors.items()}

    @property
    def is_draft(self) -> bool:
        return bool(self.architecture == DRAFT_ARCHITECTURE)

    @property
    def header_bytes(self) -> int:
        return min(stored.offset for stored in self.header.tensors.values())

    @property
    def quantized_type(self) -> str | None:
        """The type of most of its quantized tensors, if it has any."""
        names = [weights.encoding.name for weights in self.weights.values() if weights.encoding.block > 1]
        return max(sorted(set(names)), key=names.count, default=None)

    def fields(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Its metadata with these changes. The tokenizer comes last, so that a warm start can skip it."""
        stored = read_stored_fields(self.path)
        fields = {key: StoredField(value) for key, value in stored.items() if not key.startswith(NOT_COPIED)} | changes
        return dict(sorted(fields.items(), key=lambda field: field[0].startswith("tokenizer.")))
