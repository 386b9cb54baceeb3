"""A file in our types as one in llama.cpp's own, with exactly the same weights: W4 as Q5_0, and W6 as Q8_0."""

from pathlib import Path

from dspark.convert import blocks
from dspark.convert.blocks import Bytes
from dspark.convert.encodings import Q5_0, Q8_0, W4, W6, Encoding
from dspark.convert.stored import StoredModel, StoredWeights
from dspark.convert.writer import FILE_TYPES, PlannedTensor, format_version, require_room, write_gguf
from dspark.runtime.modelfile.header import SKETCH_TENSORS
from dspark.runtime.progress import Reporter


class _Widened(StoredWeights):
    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if not self.encoding.bits:
            return super().encode(rows, encoding)
        weights = blocks.unpack(self._data[rows], self.encoding.bits)
        return blocks.pack_q5_0(weights) if encoding == Q5_0 else blocks.pack_q8_0(weights)


def write_portable(source: Path, output: Path, reporter: Reporter) -> None:
    model, tensors = StoredModel(source), []
    for name, stored in model.header.tensors.items():
        if name in SKETCH_TENSORS:  # stock would refuse them
            continue
        weights = _Widened(source, name, stored)
        tensors.append(PlannedTensor(name, weights, {W4: Q5_0, W6: Q8_0}.get(weights.encoding, weights.encoding)))
    require_room(output, sum(tensor.n_bytes for tensor in tensors))
    changes = {"general.file_type": FILE_TYPES["portable"], "dspark.type": "portable"}
    changes["dspark.format_version"] = format_version(tensors)
    fields = model.fields(changes | {"dspark.source": model.header.fields.get("dspark.source", source.stem)})
    write_gguf(output, model.architecture, fields, tensors, f"Writing the portable form of {source.stem}", reporter)
