"""An encoder's tokenizer as GGUF metadata: BERT's WordPiece, or SentencePiece's Unigram."""

import base64
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from dspark.convert.architectures import USE_STOCK_CONVERTER
from dspark.convert.config import GET_IT_AGAIN, Config, read_json
from dspark.convert.metadata.pretokenizer import steps_of
from dspark.runtime.errors import DsparkError

WORD_START = "▁"
Fields = dict[str, Any]


class Vocabulary(NamedTuple):
    fields: Fields
    marks_second_text: bool
    """Whether the second text of a pair has token type 1."""

    @property
    def is_word_piece(self) -> bool:
        return bool(self.fields["tokenizer.ggml.model"] == "bert")


def read_vocabulary(folder: Path, config: Config) -> Vocabulary:
    path = folder / "tokenizer.json"
    tokenizer = read_json(path)
    lowers = read_json(folder / "sentence_bert_config.json", required=False).get("do_lower_case") is True
    try:
        match tokenizer["model"]["type"]:
            case "WordPiece":
                texts, fields = _word_piece(tokenizer, lowers, path)
            case "Unigram":
                texts, fields = _unigram(tokenizer, lowers, path)
            case other:
                raise _unsupported(path, f"the model {other}")
        fields |= _token_list(texts, fields, tokenizer, config.count("vocab_size"), path)
        framing, marks_second_text = _framing(tokenizer, path)
    except (KeyError, TypeError, AttributeError, ValueError, IndexError) as error:
        raise DsparkError(f"{path} is malformed ({error!r}).", GET_IT_AGAIN) from error
    return Vocabulary({f"tokenizer.ggml.{key}": value for key, value in (fields | framing).items()}, marks_second_text)


def _unsupported(path: Path, what: str) -> DsparkError:
    return DsparkError(f"{path} uses {what}, so the engine would split texts differently.", USE_STOCK_CONVERTER)


def _word_piece(tokenizer: Fields, lowers: bool, path: Path) -> tuple[dict[int, str], Fields]:
    """llama.cpp marks the pieces that start a word, where BERT marks those that go on with one."""
    model = tokenizer["model"]
    match steps_of(tokenizer["normalizer"], "normalizers"), steps_of(tokenizer["pre_tokenizer"], "pretokenizers"):
        case [{"type": "BertNormalizer", "handle_chinese_chars": True} as normalizer], [{"type": "BertPreTokenizer"}]:
            lowercase, strips = normalizer["lowercase"], normalizer.get("strip_accents")
        case _:
            raise _unsupported(path, "another normalizer or pre-tokenizer than BERT's")
    mark = model["continuing_subword_prefix"]
    texts = {
        index: text.removeprefix(mark) if text.startswith(mark) and text != mark else WORD_START + text
        for text, index in model["vocab"].items()
    }
    return texts, {
        "model": "bert",
        "unknown_token_id": model["vocab"][model["unk_token"]],
        "normalizer.lowercase": bool(lowercase or lowers),
        "normalizer.strip_accents": bool(lowercase if strips is None else strips),
    }


def _unigram(tokenizer: Fields, lowers: bool, path: Path) -> tuple[dict[int, str], Fields]:
    model = tokenizer["model"]
    if lowers or model.get("byte_fallback"):
        raise _unsupported(path, "lower case (sentence_bert_config.json)" if lowers else "byte_fallback")
    fields: Fields = {"model": "t5", "unknown_token_id": model["unk_id"], "remove_extra_whitespaces": False}
    steps = steps_of(tokenizer["normalizer"], "normalizers") + steps_of(tokenizer["pre_tokenizer"], "pretokenizers")
    for step in steps:
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(table)} if table:
                fields["precompiled_charsmap"] = base64.b64decode(table)
            case {"type": "WhitespaceSplit" | "Strip"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                fields["remove_extra_whitespaces"] = True
            case {"type": "Metaspace", "replacement": "▁"}:
                fields["add_space_prefix"] = step.get("add_prefix_space", step.get("prepend_scheme") != "never")
            case _:
                raise _unsupported(path, f"the step {step['type']}")
    if "add_space_prefix" not in fields:
        raise _unsupported(path, "no Metaspace step")
    fields["scores"] = [float(score) for _, score in model["vocab"]]
    return {index: text for index, (text, _) in enumerate(model["vocab"])}, fields


def _token_list(texts: dict[int, str], fields: Fields, tokenizer: Fields, size: int, path: Path) -> Fields:
    entries = {index: (text, TokenType.NORMAL) for index, text in texts.items()}
    for token in tokenizer.get("added_tokens") or []:
        entries[token["id"]] = (token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED)
    if max(entries) >= size:
        raise DsparkError(
            f"{path} has ids up to {max(entries)}, but the model has only {size} tokens.",
            "Check that the tokenizer belongs to this model.",
        )
    # No text can match a name with a space in it, which both tokenizers take out.
    ordered = [entries.get(index) or (f"[PAD {index}]", TokenType.UNUSED) for index in range(size)]
    listed = {"tokens": [text for text, _ in ordered], "token_type": [int(kind) for _, kind in ordered]}
    return listed | ({"scores": (fields["scores"] + [0.0] * size)[:size]} if "scores" in fields else {})


def _framing(tokenizer: Fields, path: Path) -> tuple[Fields, bool]:
    """The tokens around a text, and `marks_second_text`. With `add_sep_token`, a pair has two last tokens between."""
    match steps_of(tokenizer["post_processor"], "processors"):
        case [{"type": "BertProcessing" | "RobertaProcessing" as kind, "cls": [_, first], "sep": [_, last]}]:
            has_two_between, marks_second_text = kind == "RobertaProcessing", kind == "BertProcessing"
        case [{"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}]:
            alone, paired = (
                [
                    special[piece["SpecialToken"]["id"]]["ids"][0] if "SpecialToken" in piece else None
                    for piece in pieces
                ]
                for pieces in (single, pair)
            )
            first, last, has_two_between = alone[0], alone[-1], len(paired) == 6
            marks_second_text = pair[-2]["Sequence"]["type_id"] == 1
            expected = [first, None, last, *[last] * has_two_between, None, last]
            if None in (first, last) or alone != expected[:3] or paired != expected:
                raise _unsupported(path, "other tokens around a text than BERT's or RoBERTa's")
        case _:
            raise _unsupported(path, "no tokens around a text")
    ids = {"bos_token_id": first, "eos_token_id": last, "seperator_token_id": last}  # as llama.cpp spells it
    return ids | {"add_bos_token": True, "add_eos_token": True, "add_sep_token": has_two_between}, marks_second_text
