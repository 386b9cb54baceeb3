"""Whether a draft was made for a target."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import Header

DRAFT_ARCHITECTURE = "dflash"
HIDE_LAST_LAYER = ("granite", "lfm2", "qwen3")
"""llama.cpp aborts if a draft asks one of these for its last layer's output."""


@dataclass(frozen=True)
class TargetTraits:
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
    is_draft = header.fields.get("general.architecture") == DRAFT_ARCHITECTURE
    return TargetTraits(
        header.model_field("embedding_length"),
        len(tokens) if tokens else header.model_field("vocab_size"),
        header.fields.get("dspark.target_block_count") if is_draft else header.model_field("block_count"),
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
            "Use the draft with its own target, or run this target with --no-draft.",
        )


def require_target(path: Path, header: Header) -> None:
    if header.fields.get("general.architecture") == DRAFT_ARCHITECTURE:
        raise DsparkError(
            f"{path} is a draft, which cannot answer alone.", "Name its target, and pass this as --draft."
        )


def check_files_match(draft: Path, header: Header, target: Path, target_header: Header) -> None:
    if header.fields.get("general.architecture") != DRAFT_ARCHITECTURE:
        raise DsparkError(f"{draft} is not a DSpark draft.", "Pass a draft as --draft, or use --no-draft.")
    taps = [layer - 1 for layer in header.model_field("target_layers") or []]
    check_draft_matches(draft.name, traits_of(header), taps, target.name, traits_of(target_header))
