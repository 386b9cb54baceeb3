"""Names a tokenizer's way of splitting text, from its structure. llama.cpp has each way built in, by name."""

import json
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def words_with(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


LFM2_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
)
"""Llama 3's pattern, spelt otherwise."""

NAMES: dict[tuple[str | None, ...], str] = {
    (r"\p{N}{1,3}", words_with(r"\p{N}+")): "minicpm5",
    (r"\p{N}", GPT2_WORDS): "smollm",
    (words_with(r"\p{N}{1,3}"),): "llama-bpe",
    (LFM2_WORDS,): "lfm2",
    (words_with(r"\p{N}"),): "qwen2",
    (GPT2_WORDS,): "gpt-2",
}
"""llama.cpp's name for each sequence of patterns that text is split on."""


def steps_of(node: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if not node:
        return []
    return [step for child in node[key] for step in steps_of(child, key)] if node["type"] == "Sequence" else [node]


def _escaped(pattern: str) -> str:
    return pattern.replace("\r", r"\r").replace("\n", r"\n")


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """None stands for a step that llama.cpp would not reproduce."""
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return [_escaped(pattern)]
        # Keeping only the matches is the same, where they cover all text.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return [_escaped(pattern) if (_escaped(pattern),) in NAMES else None]
        case {"type": "Digits", "individual_digits": True}:
            return [r"\p{N}"]
        case {"type": "ByteLevel"} if not step.get("add_prefix_space"):
            return [GPT2_WORDS] if step.get("use_regex", True) else []
    return [None]


def recognise(tokenizer: dict[str, Any], path: Path, reporter: Reporter) -> str:
    remedy = f"dspark knows byte-level BPE with these pre-tokenizers: {', '.join(NAMES.values())}, dbrx."
    steps = steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if tokenizer["model"].get("type", "BPE") != "BPE" or not any(step["type"] == "ByteLevel" for step in steps):
        raise DsparkError(f"{path} has an unknown pre-tokenizer: it is not byte-level BPE.", remedy)

    normalizers = [step["type"] for step in steps_of(tokenizer.get("normalizer"), "normalizers")]
    if normalizers == ["NFC"]:
        reporter.note(
            f"llama.cpp skips the NFC normalizer of {path}, which matters only for text with separate accents."
        )
    elif normalizers:
        reporter.note(
            f"Warning: {path} rewrites text with the normalizer {', '.join(normalizers)}, which llama.cpp will skip."
        )

    name = NAMES.get(tuple(pattern for step in steps for pattern in _patterns(step)))
    if name is None:
        raise DsparkError(
            f"{path} has an unknown pre-tokenizer, so text would be split wrongly: {json.dumps(steps)[:400]}", remedy
        )
    # In llama.cpp, llama-bpe and lfm2 take a word whole if it is a token. dbrx splits alike, and always merges.
    may_merge = name == "lfm2" or (name == "llama-bpe" and steps[0].get("behavior") == "Removed")
    return "dbrx" if may_merge and not tokenizer["model"].get("ignore_merges") else name
