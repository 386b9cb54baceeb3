"""A BERT or XLM-RoBERTa checkpoint as GGUF metadata and tensors. To llama.cpp, both are `bert`."""

import re
from dataclasses import replace
from typing import Any

from dspark.convert.architectures import USE_STOCK_CONVERTER
from dspark.convert.checkpoint import Checkpoint, Tensor
from dspark.convert.encoders.pooling import read_pooling
from dspark.convert.encoders.vocabulary import read_vocabulary
from dspark.convert.encodings import BY_NAME, F32, first_fitting
from dspark.convert.weights import PlainWeights
from dspark.convert.writer import Plan
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.embedding import RANK
from dspark.runtime.modelfile.header import AWQ_FILE_TYPES

ARCHITECTURE = "bert"
ENCODERS = tuple(
    family + kind for family in ("Bert", "XLMRoberta") for kind in ("Model", "ForMaskedLM", "ForSequenceClassification")
)
GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh")
UNUSED_TENSORS = re.compile(r"((bert|roberta)\.)?(embeddings\.(position|token_type)_ids|pooler\..*)|(cls|lm_head)\..*")
"""Buffers, and the heads of pre-training."""
OLD_NAMES = {"weight": "gamma", "bias": "beta"}

Shape = tuple[int, ...]


class _Reader:
    """Finds tensors with or without the base model's prefix, and remembers which were read."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._checkpoint, self._plan = checkpoint, plan
        self._read = set(filter(UNUSED_TENSORS.fullmatch, checkpoint.tensors))

    def tensor(self, stem: str, part: str, shape: Shape) -> Tensor:
        names = [f"{prefix}{stem}.{end}" for prefix in ("", "bert.", "roberta.") for end in (part, OLD_NAMES[part])]
        name = next((name for name in names if name in self._checkpoint.tensors), names[0])
        self._read.add(name)
        return self._checkpoint.tensor(name, shape)

    def add_with_bias(self, stem: str, name: str, shape: Shape, file_type: str = "f32") -> None:
        encoding = first_fitting(shape[-1], BY_NAME[file_type]) if len(shape) == 2 else F32
        self._plan.add(f"{name}.weight", PlainWeights(self.tensor(stem, "weight", shape)), encoding)
        self._plan.add(f"{name}.bias", PlainWeights(self.tensor(stem, "bias", shape[:1])), F32)

    def refuse_unread(self) -> None:
        self._checkpoint.refuse_others(self._read)


def plan_encoder(checkpoint: Checkpoint, file_type: str, head: str | None) -> Plan:
    """`head` is the type of the token embedding."""
    config, is_roberta = checkpoint.config, checkpoint.architecture.startswith("XLMRoberta")
    is_reranker = checkpoint.architecture.endswith("ForSequenceClassification")
    _check_supported(checkpoint, file_type, is_reranker)
    width, feed_forward = config.count("hidden_size"), config.count("intermediate_size")
    layers, heads = config.count("num_hidden_layers"), config.count("num_attention_heads")
    if width % heads:
        raise config.wrong("num_attention_heads", f"a divisor of the hidden size, {width}")
    # RoBERTa counts positions from the id after its padding token's.
    first_position = config.count("pad_token_id", 1, least=0) + 1 if is_roberta else 0
    positions = config.count("max_position_embeddings", least=first_position + 1)
    token_types = config.count("type_vocab_size", 2)

    fields: dict[str, Any] = {
        "block_count": layers,
        "context_length": positions - first_position,
        "embedding_length": width,
        "feed_forward_length": feed_forward,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "pooling_type": RANK if is_reranker else read_pooling(checkpoint.folder),
    }
    plan = Plan(ARCHITECTURE, file_type, {f"{ARCHITECTURE}.{key}": value for key, value in fields.items()})
    vocabulary = read_vocabulary(checkpoint.folder, config)
    # The engine gives a WordPiece reranker's document the second type, if the file has one.
    used_types = min(token_types, 2 if is_reranker and vocabulary.marks_second_text else 1)
    if used_types == 2 and not vocabulary.is_word_piece:
        raise DsparkError(
            f"{checkpoint.folder} marks documents by a token type, which the engine does only with WordPiece.",
            "Choose another reranker.",
        )
    plan.tokenizer = vocabulary.fields | {"tokenizer.ggml.token_type_count": used_types}

    reader = _Reader(checkpoint, plan)
    words, types, places = (
        reader.tensor(f"embeddings.{kind}_embeddings", "weight", (rows, width))
        for kind, rows in (("word", config.count("vocab_size")), ("token_type", token_types), ("position", positions))
    )
    plan.add("token_embd.weight", PlainWeights(words), first_fitting(width, BY_NAME[head or file_type]))
    plan.add("token_types.weight", PlainWeights(_rows(types, 0, used_types)), F32)
    plan.add("position_embd.weight", PlainWeights(_rows(places, first_position, positions)), F32)
    reader.add_with_bias("embeddings.LayerNorm", "token_embd_norm", (width,))

    for layer in range(layers):
        for part, (name, shape) in _layer_tensors(width, feed_forward).items():
            reader.add_with_bias(f"encoder.layer.{layer}.{part}", f"blk.{layer}.{name}", shape, file_type)
    if is_reranker:
        hidden, score = ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
        reader.add_with_bias(hidden, "cls", (width, width))
        reader.add_with_bias(score, "cls.output", (1, width))
    reader.refuse_unread()
    return plan


def _layer_tensors(width: int, feed_forward: int) -> dict[str, tuple[str, Shape]]:
    return {
        **{f"attention.self.{part}": (f"attn_{part[0]}", (width, width)) for part in ("query", "key", "value")},
        "attention.output.dense": ("attn_output", (width, width)),
        "attention.output.LayerNorm": ("attn_output_norm", (width,)),
        "intermediate.dense": ("ffn_up", (feed_forward, width)),
        "output.dense": ("ffn_down", (width, feed_forward)),
        "output.LayerNorm": ("layer_output_norm", (width,)),
    }


def _rows(matrix: Tensor, start: int, end: int) -> Tensor:
    row_bytes = len(matrix.raw) // matrix.shape[0]
    return replace(matrix, shape=(end - start, matrix.shape[1]), raw=matrix.raw[start * row_bytes : end * row_bytes])


def _check_supported(checkpoint: Checkpoint, file_type: str, is_reranker: bool) -> None:
    folder, config = checkpoint.folder, checkpoint.config
    if file_type in AWQ_FILE_TYPES:
        raise DsparkError(
            f"--type {file_type} holds the weights of a 4-bit AWQ chat model, and {folder} is not one.",
            "Use --type f16, q8_0, bf16 or f32.",
        )
    if config.get("hidden_act", "gelu") not in GELUS:
        raise config.wrong("hidden_act", '"gelu"')
    if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
        raise DsparkError(f"{folder} has {positions} positions, and only absolute ones convert.", USE_STOCK_CONVERTER)
    if config.switch("is_decoder", False):
        raise config.wrong("is_decoder", "false")
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if is_reranker and labels != 1:
        raise DsparkError(
            f"{folder} sorts texts into {labels} classes, and a reranker gives one score.", "Choose a cross-encoder."
        )
