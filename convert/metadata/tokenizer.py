"""A checkpoint's vocabulary, special tokens and chat template as GGUF metadata."""

import re
from pathlib import Path
from typing import Any

from gguf import TokenType

from dspark.convert.checkpoint import name_some
from dspark.convert.config import GET_IT_AGAIN, Config, own_or_inherited, read_json
from dspark.convert.metadata.pretokenizer import recognise
from dspark.convert.metadata.templates import template_fields
from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

END_KEYS = ("eos", "eot", "eom")
"""The only places that GGUF has for tokens that end a reply."""

LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
"""llama.cpp's converter makes these control tokens even where the tokenizer does not."""


def tokenizer_fields(folder: Path, config: Config, reporter: Reporter, base: Path | None = None) -> dict[str, Any]:
    """With `base`, `folder` is an adapter's."""
    path = own_or_inherited("tokenizer.json", folder, base)
    tokenizer = read_json(path)
    settings_path = own_or_inherited("tokenizer_config.json", folder, base)
    if not settings_path.is_file():
        reporter.note(
            f"Warning: {folder} has no tokenizer_config.json, which names special tokens and the chat template."
        )
    settings: dict[str, Any] = {}
    for each in dict.fromkeys([settings_path.parent, folder]):
        settings |= read_json(each / "special_tokens_map.json", required=False)
        settings |= read_json(each / "tokenizer_config.json", required=False)
    older = read_json(own_or_inherited("added_tokens.json", folder, base), required=False)

    try:
        pre_tokenizer = recognise(tokenizer, path, reporter)
        tokens, types = _vocabulary(tokenizer, settings, older, config.count("vocab_size"), path)
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
        special = _special_ids(folder, base, config, settings, tokens)
        adds_bos = _adds_bos(tokenizer, settings, tokens[special["bos"]] if "bos" in special else None)
        templates = template_fields(folder, reporter, base)
        _warn_of_unused(folder, tokenizer, settings, tokens, reporter)
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise DsparkError(f"The tokenizer files in {folder} are malformed ({error!r}).", GET_IT_AGAIN) from error
    if not merges:
        raise DsparkError(f"{path} has no merges.", GET_IT_AGAIN)

    fields: dict[str, Any] = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.add_bos_token": adds_bos,
        "tokenizer.ggml.clean_spaces": settings.get("clean_up_tokenization_spaces") is True,
    }
    fields |= {f"tokenizer.ggml.{kind}_token_id": token for kind, token in special.items()}
    return fields | templates


def _warn_of_unused(
    folder: Path, tokenizer: dict[str, Any], settings: dict[str, Any], tokens: list[str], reporter: Reporter
) -> None:
    added = tokenizer.get("added_tokens") or []
    if greedy := [token["content"] for token in added if any(map(token.get, ("lstrip", "rstrip", "single_word")))]:
        reporter.note(
            f"Warning: llama.cpp ignores lstrip, rstrip and single_word, which {folder / 'tokenizer.json'} sets for "
            f"{name_some(greedy)}. Text around those tokens may be split otherwise than in training."
        )
    for kind in ("bos", "eos"):
        if (text := _named_token(settings, kind)) and text not in tokens:
            reporter.note(f"Warning: the {kind}_token of {folder}, {text}, is not in its vocabulary, and is ignored.")
    pieces = _text_template(tokenizer)
    if "SpecialToken" in pieces[-1] if pieces else settings.get("add_eos_token") is True:
        reporter.note(f"Warning: the tokenizer of {folder} adds an end token to every text. Prompts will not get one.")


def _vocabulary(
    tokenizer: dict[str, Any], settings: dict[str, Any], older: dict[str, Any], size: int, path: Path
) -> tuple[list[str], list[int]]:
    entries = {index: (text, TokenType.NORMAL) for text, index in tokenizer["model"]["vocab"].items()}
    added = {index: {"content": text} for text, index in older.items() if index not in entries}
    added |= {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or []}
    for index, token in added.items():
        is_control = token.get("special") or LOOKS_SPECIAL.fullmatch(token["content"])
        entries[index] = (token["content"], TokenType.CONTROL if is_control else TokenType.USER_DEFINED)

    if max(entries) >= size:
        raise DsparkError(
            f"{path} has ids up to {max(entries)}, but the model has only {size} tokens.",
            "Check that the tokenizer belongs to this model. After adding tokens, call resize_token_embeddings().",
        )
    ordered = [entries.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    return [text for text, _ in ordered], [int(kind) for _, kind in ordered]


def _special_ids(
    folder: Path, base: Path | None, config: Config, settings: dict[str, Any], tokens: list[str]
) -> dict[str, int]:
    path = own_or_inherited("generation_config.json", folder, base)
    configs = (config, Config(path, read_json(path, required=False)))

    def ids_of(kind: str) -> list[int]:
        """From every file that names one, the tokenizer's own first."""
        text = _named_token(settings, kind)
        found = [tokens.index(text)] if text in tokens else []
        for source in configs:
            value = source.get(f"{kind}_token_id", [])
            listed = value if isinstance(value, list) else [value]
            if not all(type(token) is int and token < len(tokens) for token in listed):
                raise source.wrong(f"{kind}_token_id", f"one or more token ids below {len(tokens)}")
            found += [token for token in listed if token >= 0]
        return list(dict.fromkeys(found))

    ends = ids_of("eos")
    if not 1 <= len(ends) <= len(END_KEYS):
        raise DsparkError(
            f"{folder} names {len(ends)} end tokens, and GGUF holds 1 to {len(END_KEYS)}.",
            "In config.json and generation_config.json, set eos_token_id to the tokens that end a reply.",
        )
    others = {"bos": ids_of("bos"), "unknown": ids_of("unk"), "padding": ids_of("pad")}
    return {kind: ids[0] for kind, ids in others.items() if ids} | dict(zip(END_KEYS, ends, strict=False))


def _named_token(settings: dict[str, Any], kind: str) -> Any:
    named = settings.get(f"{kind}_token")
    return named.get("content") if isinstance(named, dict) else named


def _text_template(tokenizer: dict[str, Any]) -> list[dict[str, Any]]:
    """The special tokens that the tokenizer puts around a text, and the text's place among them."""
    processor = tokenizer.get("post_processor") or {}
    steps = processor.get("processors") or [processor]
    return next((step["single"] for step in steps if step.get("type") == "TemplateProcessing"), [])


def _adds_bos(tokenizer: dict[str, Any], settings: dict[str, Any], bos: str | None) -> bool:
    """Whether plain text gets a BOS token. In chats, llama.cpp then drops the one that a template writes."""
    if pieces := _text_template(tokenizer):
        return bos is not None and pieces[0].get("SpecialToken", {}).get("id") == bos
    return bos is not None and settings.get("add_bos_token") is True
