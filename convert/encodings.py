"""The tensor types that we write, and how rows of floats become each."""

from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

from dspark.convert import blocks, k_quants
from dspark.convert.blocks import Bytes, Floats, Grouped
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
        if self.bits or self == Q4_K:
            return self.repack(blocks.quantize(values, self.bits or 4))
        if self == Q6_K:
            return k_quants.pack_q6_k(values)
        return np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType(self.type_id))).view(np.uint8)

    def repack(self, weights: Grouped) -> Bytes:
        """Weights that are rounded already, in a type with at least their bits. All but the K-quants hold them exactly."""
        if self.bits:
            return blocks.pack(weights, self.bits)
        if self == Q6_K:
            return k_quants.pack_q6_k(weights.values(), weights.scales)
        return {Q4_K: k_quants.pack_q4_k, Q5_0: blocks.pack_q5_0, Q8_0: blocks.pack_q8_0}[self](weights)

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
Q6_K, Q4_K = BY_NAME["q6_k"], BY_NAME["q4_k"]


def first_fitting(width: int, *choices: Encoding) -> Encoding:
    """The first choice whose blocks divide the width; failing those, Q8_0 or F16."""
    return next(encoding for encoding in (*choices, Q8_0, F16) if width % encoding.block == 0)


def widen_bf16(bits: NDArray[np.uint16]) -> Floats:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
