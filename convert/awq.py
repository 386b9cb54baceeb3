"""4-bit weights in AWQ's GEMM packing."""

import numpy as np
from numpy.typing import NDArray

from dspark.convert import blocks
from dspark.convert.blocks import Bytes, Floats, Grouped
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.encodings import Q4_K, Q5_0, W4, Encoding
from dspark.convert.weights import PlainWeights, Weights
from dspark.runtime.errors import DsparkError

PARTS = ("qweight", "qzeros", "scales")
SHIFTS = 4 * np.array([[0], [4], [1], [5], [2], [6], [3], [7]], np.uint32)
"""The bit positions of the eight outputs that share a word."""


def _unsupported(checkpoint: Checkpoint, what: str) -> DsparkError:
    return DsparkError(
        f"{checkpoint.folder} {what}. Only 4-bit weights in AWQ's GEMM packing can be imported.",
        "Convert the model's BF16 or 4-bit AWQ checkpoint instead.",
    )


def check_quantization(checkpoint: Checkpoint) -> None:
    """Refuses anything but 4-bit AWQ. The tensors' shapes tell AWQ from GPTQ, since a config's label is often wrong."""
    declared = checkpoint.config.section("quantization_config")
    bits = declared.get("bits", declared.get("w_bit", 4))
    if str(bits) != "4":
        raise _unsupported(checkpoint, f"declares {bits}-bit weights")
    is_plain = all(tensor.dtype in ("BF16", "F16", "F32") for tensor in checkpoint.tensors.values())
    if declared.values and not checkpoint.is_quantized and not is_plain:
        raise _unsupported(checkpoint, f"is quantized with {declared.get('quant_method', 'an unknown method')}")
    for key in ("version", "format", "checkpoint_format"):
        packing = str(declared.get(key, "")).lower()
        if any(other in packing for other in ("gemv", "marlin", "exllama", "bitblas", "ipex", "llm-awq")):
            raise _unsupported(checkpoint, f"is packed as {packing}")

    for name, codes in checkpoint.tensors.items():
        scales = checkpoint.tensors.get(name.removesuffix("qweight") + "scales") if name.endswith(".qweight") else None
        if scales and scales.shape[-1:] == codes.shape[-1:]:
            raise _unsupported(checkpoint, f"is packed as GPTQ, along the inputs ({name} is {list(codes.shape)})")


def _unpack(words: NDArray[np.uint32], rows: slice) -> Bytes:
    """`[n, outputs / 8]` words to `[rows, n]` codes."""
    columns = np.ascontiguousarray(words[:, rows.start // 8 : (rows.stop + 7) // 8].T)
    codes = (columns[:, None, :] >> SHIFTS & 15).astype(np.uint8).reshape(-1, len(words))
    return codes[rows.start % 8 :][: rows.stop - rows.start]


class AwqWeights(Weights):
    def __init__(self, checkpoint: Checkpoint, stem: str, shape: tuple[int, int]) -> None:
        self.name, self.shape = stem, shape
        outputs, inputs = shape
        n_groups = (checkpoint.tensors[f"{stem}.scales"].shape or (0,))[0]
        if not n_groups or inputs % n_groups or inputs // n_groups % 32 or outputs % 8:
            raise _unsupported(checkpoint, f"has {n_groups} groups over {inputs} inputs in {stem}, not multiples of 32")
        self._group = inputs // n_groups
        self._codes = checkpoint.tensor(f"{stem}.qweight", (inputs, outputs // 8), ("I32",)).array
        self._zeros = checkpoint.tensor(f"{stem}.qzeros", (n_groups, outputs // 8), ("I32",)).array
        self._scales = PlainWeights(checkpoint.tensor(f"{stem}.scales", (n_groups, outputs)))

        declared = checkpoint.config.section("quantization_config").get("group_size", self._group)
        if declared not in (self._group, -1):
            raise DsparkError(
                f"{checkpoint.config.path} declares groups of {declared}, but {stem} has groups of {self._group}.",
                "Check that config.json belongs to these weights.",
            )

    @property
    def fits_w4(self) -> bool:
        return self.shape[1] % blocks.BLOCK == 0 and self._group % blocks.GROUP == 0

    def _scale_values(self, rows: slice) -> Floats:
        return self._scales.values(slice(None))[:, rows].T

    def values(self, rows: slice) -> Floats:
        codes, scales = _unpack(self._codes, rows), self._scale_values(rows)
        steps = codes.reshape(*scales.shape, -1).astype(np.float32) - _unpack(self._zeros, rows)[..., None]
        return (steps * scales[..., None]).reshape(codes.shape).astype(np.float32, copy=False)

    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if encoding not in (W4, Q4_K, Q5_0):
            return super().encode(rows, encoding)

        scales = self._scale_values(rows)
        with np.errstate(over="ignore"):
            weights = Grouped(_unpack(self._codes, rows), _unpack(self._zeros, rows), scales.astype(np.float16))
        if not np.array_equal(weights.scales, scales):
            raise DsparkError(
                f"The scales of {self.name} do not fit F16, so w4, portable and exact cannot hold these weights.",
                "Use another type: dspark convert MODEL --type q8_0",
            )
        return encoding.repack(weights)
