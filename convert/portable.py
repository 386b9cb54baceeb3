"""A file in our types as one in llama.cpp's own: `portable` is as quick as those can be, and `exact` has the same weights."""

from pathlib import Path

from dspark.convert import blocks
from dspark.convert.blocks import Bytes
from dspark.convert.encodings import Q4_K, Q5_0, Q6_K, Q8_0, W4, W6, Encoding
from dspark.convert.stored import StoredModel, StoredWeights
from dspark.convert.versions import VERSION_KEY, converter_version
from dspark.convert.writer import FILE_TYPES, PlannedTensor, format_version, require_room, write_gguf
from dspark.runtime.modelfile.header import SKETCH_TENSORS
from dspark.runtime.progress import Reporter

STOCK_ENCODINGS = {"portable": {W4: Q4_K, W6: Q6_K}, "exact": {W4: Q5_0, W6: Q8_0}}


class _Repacked(StoredWeights):
    def encode(self, rows: slice, encoding: Encoding) -> Bytes:
        if not self.encoding.bits:
            return super().encode(rows, encoding)
        return encoding.repack(blocks.unpack(self.stored(rows), self.encoding.bits))


def write_stock_copy(source: Path, output: Path, file_type: str, reporter: Reporter) -> None:
    model, tensors = StoredModel(source), []
    for name, stored in model.header.tensors.items():
        if name in SKETCH_TENSORS:  # stock would refuse them
            continue
        weights = _Repacked(source, name, stored)
        tensors.append(PlannedTensor(name, weights, STOCK_ENCODINGS[file_type].get(weights.encoding, weights.encoding)))
    require_room(output, sum(tensor.n_bytes for tensor in tensors))
    changes = {
        "general.file_type": FILE_TYPES[file_type],
        "dspark.type": file_type,
        "dspark.format_version": format_version(tensors),
        "dspark.source": model.header.fields.get("dspark.source", source.stem),
        VERSION_KEY: converter_version(model.is_draft, file_type),
    }
    title = f"Writing the {file_type} form of {source.stem}"
    write_gguf(output, model.architecture, model.fields(changes), tensors, title, reporter)
