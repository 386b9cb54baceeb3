"""Gives a 16-bit DSpark draft in a GGUF file what converting its checkpoint would: 4 bits, a head and a sketch."""

from pathlib import Path
from typing import Any

from dspark.convert.draft import Target
from dspark.convert.encodings import Q4_0, W4, first_fitting
from dspark.convert.quantize.importance import HEAD
from dspark.convert.quantize.w4 import encoding_in_w4
from dspark.convert.sketch import HeadSketch
from dspark.convert.stored import StoredModel
from dspark.convert.versions import DRAFT_VERSION, VERSION_KEY
from dspark.convert.writer import FILE_TYPES, PlannedTensor, format_version, require_room, write_gguf
from dspark.runtime.modelfile.draft_match import vocabulary_sha256
from dspark.runtime.modelfile.header import Header
from dspark.runtime.progress import Reporter

REDUCED_VOCABULARY = "d2t"
"""A draft with this table has a head of its own, whose rows are not the tokens."""


def write_w4_draft(draft: Path, target: Path, output: Path, labels: dict[str, str], reporter: Reporter) -> None:
    """`labels` are added to its fields. It rounds to nearest, as a user is waiting, and `quantize`'s search is slow."""
    model, its_target = StoredModel(draft), Target.open(target, reporter)
    tensors = [
        PlannedTensor(name, weights, encoding_in_w4(model, weights) or weights.encoding)
        for name, weights in model.weights.items()
    ]
    if head := model.weights.get(HEAD) or its_target.head:
        if HEAD not in model.weights:
            tensors.append(PlannedTensor(HEAD, head, first_fitting(head.shape[-1], W4, Q4_0)))
        if REDUCED_VOCABULARY not in model.weights and HeadSketch.suits(*head.shape):
            tensors += HeadSketch(head).tensors()

    changes = _vocabulary_fields(model.header, its_target) | labels
    changes |= {"general.file_type": FILE_TYPES["w4"], "dspark.type": "w4"}
    changes |= {"dspark.format_version": format_version(tensors), VERSION_KEY: DRAFT_VERSION}
    require_room(output, model.header_bytes + sum(tensor.n_bytes for tensor in tensors))
    title = f"Making the 4-bit form of {draft.name}, once"
    write_gguf(output, model.architecture, model.fields(changes), tensors, title, reporter)


def _vocabulary_fields(draft: Header, target: Target) -> dict[str, Any]:
    """With these, a start need not read the tokenizer. The hash is the target's, which may name its padding otherwise."""
    tokens = target.tokenizer.get("tokenizer.ggml.tokens", [])
    return {
        "dspark.vocabulary_sha256": target.traits.vocabulary_sha256 or vocabulary_sha256(tokens),
        f"{draft.fields['general.architecture']}.vocab_size": len(tokens),
    }
