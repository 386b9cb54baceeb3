"""The tensor types that we write, and how rows of floats become each."""

from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

from dspark.convert import blocks
from dspark.convert.blocks import Bytes, Floats
from dspark.runtime.modelfile.header import W4_TYPE_ID, W6_TYPE_ID


@dataclass(frozen=True)
class Encoding:
    name: str
    type_id: int
    block: int
    block_bytes: int
    bits: int | None = None
    """The bits per code in W4 and W6, and None in llama.cpp's types."""

    def row_bytes(self, width: int) -> int:
        return width // self.block * self.block_bytes

    def encode(self, values: Floats) -> Bytes:
        if self.bits:
            return blocks.pack(blocks.quantize(values, self.bits), self.bits)
        return np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType(self.type_id))).view(np.uint8)

    def decode(self, rows: Bytes) -> Floats:
        if self.bits:
            return blocks.unpack(rows, self.bits).values()
        return gguf.dequantize(rows, gguf.GGMLQuantizationType(self.type_id))


def _stock(kind: gguf.GGMLQuantizationType) -> Encoding:
    return Encoding(kind.name.lower(), kind.value, *gguf.GGML_QUANT_SIZES[kind])


W4 = Encoding("w4", W4_TYPE_ID, blocks.BLOCK, blocks.block_bytes(4), 4)
W6 = Encoding("w6", W6_TYPE_ID, blocks.BLOCK, blocks.block_bytes(6), 6)
BY_ID = {encoding.type_id: encoding for encoding in (W4, W6, *map(_stock, gguf.GGML_QUANT_SIZES))}
BY_NAME = {encoding.name: encoding for encoding in BY_ID.values()}
F32, F16, BF16, Q8_0, Q5_0, Q4_0 = (BY_NAME[name] for name in ("f32", "f16", "bf16", "q8_0", "q5_0", "q4_0"))


def first_fitting(width: int, *choices: Encoding) -> Encoding:
    """The first choice whose blocks divide the width; failing those, Q8_0 or F16."""
    return next(encoding for encoding in (*choices, Q8_0, F16) if width % encoding.block == 0)


def widen_bf16(bits: NDArray[np.uint16]) -> Floats:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
