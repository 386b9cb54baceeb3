"""Whether a draft was made for a target."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import FLOAT_TYPE_IDS, Header, read_header
from dspark.runtime.modelfile.kinds import require_runnable
from dspark.runtime.modelfile.parts import parts_of

DRAFT_ARCHITECTURE = "dflash"
MAX_PADDING = 128
"""An ordinary draft's vocabulary may differ in size from its target's by this much, as in the engine."""
FIRST_COMPARED = 5
"""Vocabularies are compared from this token on, as in the engine. Related models rename the ones before it."""
HIDE_LAST_LAYER = ("granite", "lfm2", "qwen3")
"""llama.cpp aborts if a draft asks one of these for its last layer's output."""
MINICPM5_2B_SHAPE = {
    "block_count": 42,
    "embedding_length": 2048,
    "feed_forward_length": 6144,
    "attention.head_count": 16,
    "attention.head_count_kv": 2,
}
MINICPM5_VOCABULARY = 130560


class TargetTraits(NamedTuple):
    """What a target has, or what a draft expects of one. None where unknown."""

    width: int | None
    vocabulary_size: int | None
    layers: int | None
    vocabulary_sha256: str | None = None
    architecture: str | None = None


def vocabulary_sha256(tokens: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(tokens)).encode()).hexdigest()


def traits_of(header: Header) -> TargetTraits:
    tokens = header.fields.get("tokenizer.ggml.tokens")
    return TargetTraits(
        header.model_field("embedding_length"),
        len(tokens) if tokens else header.model_field("vocab_size"),
        header.fields.get("dspark.target_block_count")
        if is_dspark_draft(header)
        else header.model_field("block_count"),
        # Other converters may name padding tokens otherwise, so only our own files are compared token by token.
        header.fields.get("dspark.vocabulary_sha256"),
        header.fields.get("general.architecture"),
    )


def check_draft_matches(
    draft: str, expected: TargetTraits, taps: Sequence[int], target: str, actual: TargetTraits
) -> None:
    """`taps` are the layers whose outputs the draft reads, counted from zero."""
    differences = [
        f"{label} {wanted}, not {found}"
        for label, wanted, found in (
            ("hidden size", expected.width, actual.width),
            ("vocabulary size", expected.vocabulary_size, actual.vocabulary_size),
            ("layer count", expected.layers, actual.layers),
        )
        if None not in (wanted, found) and wanted != found
    ]
    if taps and actual.layers is not None and max(taps) >= actual.layers:
        differences.append(f"a layer {max(taps)}, beyond the {actual.layers} that there are")
    elif taps and max(taps) + 1 == actual.layers and actual.architecture in HIDE_LAST_LAYER:
        differences.append(f"the last layer's output, which llama.cpp does not give for {actual.architecture}")
    hashes = {expected.vocabulary_sha256, actual.vocabulary_sha256}
    if not differences and len(hashes - {None}) == 2:
        differences.append("another tokenizer")
    if differences:
        raise DsparkError(
            f"The draft {draft} was not made for {target}: it expects {'; '.join(differences)}.",
            "Use the draft with its own target, or this target without it.",
        )


def is_minicpm5_2b(header: Header) -> bool:
    """Goes by the shape, since each converter and fine-tuner names the model differently."""
    traits = traits_of(header)
    has_shape = all(header.model_field(key) == value for key, value in MINICPM5_2B_SHAPE.items())
    return has_shape and (traits.architecture, traits.vocabulary_size) == ("llama", MINICPM5_VOCABULARY)


def is_dspark_draft(header: Header) -> bool:
    return bool(header.fields.get("general.architecture") == DRAFT_ARCHITECTURE)


def is_ordinary_draft(draft: Path) -> bool:
    """Whether it is a model that also answers alone. A file that cannot be read is left for the engine to report."""
    with suppress(DsparkError, OSError):
        return not is_dspark_draft(read_header(draft, brief=True))
    return False


def is_unrounded_draft(draft: Path) -> bool:
    """Whether it is a DSpark draft with no quantized tensor. A file that cannot be read is not."""
    with suppress(DsparkError, OSError):
        header = read_header(draft, brief=True)
        if is_dspark_draft(header) and header.fields.get("dspark.type", "f16") in ("f32", "f16", "bf16"):
            tensors = header.tensors or read_header(draft).tensors
            matrices = [tensor for tensor in tensors.values() if len(tensor.shape) > 1]
            return "markov_w1.weight" in tensors and all(each.type_id in FLOAT_TYPE_IDS for each in matrices)
    return False


def spec_type(draft: Path) -> str:
    """llama.cpp's name for the way to run this draft."""
    return "draft-simple" if is_ordinary_draft(draft) else "draft-dspark"


def require_target(path: Path, header: Header) -> None:
    parts_of(path)  # a later part has none of the model's fields
    require_runnable(str(path), header)
    if is_dspark_draft(header):
        raise DsparkError(
            f"{path} is a draft, which cannot answer alone.",
            f"Run it with its target: dspark chat TARGET --draft {path}",
        )


def check_files_match(draft: Path, header: Header, target: Path, target_header: Header) -> None:
    """The headers may be brief."""
    parts_of(draft)
    require_runnable(str(draft), header)
    if is_dspark_draft(header):
        taps = [layer - 1 for layer in header.model_field("target_layers") or []]
        check_draft_matches(draft.name, traits_of(header), taps, target.name, traits_of(target_header))
        return
    vocabulary = traits_of(header).vocabulary_sha256
    if vocabulary and vocabulary == traits_of(target_header).vocabulary_sha256:
        return
    if difference := _vocabulary_difference(read_header(draft), read_header(target)):
        raise DsparkError(
            f"{draft.name} cannot draft for {target.name}, because their vocabularies differ: {difference}.",
            "Use a smaller model of the same family, or a DSpark draft that was made for the target.",
        )


def _vocabulary_difference(draft: Header, target: Header) -> str | None:
    """Models of one family may pad their vocabularies to different sizes."""
    drafts, targets = (header.fields.get("tokenizer.ggml.tokens") or [] for header in (draft, target))
    if abs(len(drafts) - len(targets)) > MAX_PADDING or not drafts:
        return f"{len(drafts)} tokens against {len(targets)}"
    pairs = enumerate(zip(drafts[FIRST_COMPARED:], targets[FIRST_COMPARED:], strict=False), FIRST_COMPARED)
    return next(
        (f"token {index} is {ours!r} against {theirs!r}" for index, (ours, theirs) in pairs if ours != theirs), None
    )
