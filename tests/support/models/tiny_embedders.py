"""Small random embedding models and rerankers with a token for each letter, as GGUF files or as checkpoints."""

import string

import gguf
import numpy as np
import safetensors.numpy
import tiny
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

WIDTH, CONTEXT = 64, 1024
"""A context of more than one usual batch."""
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"▁{letter}" for letter in string.ascii_lowercase)]
SQUARE, ROW, TABLE = (WIDTH, WIDTH), (WIDTH,), (len(TOKENS), WIDTH)
SHARED = {
    f"blk.0.{name}.weight": SQUARE for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
}
NORMS = ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm")
SHAPES = {
    "bert": {"token_types.weight": (2, WIDTH), "position_embd.weight": (CONTEXT, WIDTH)}
    | {f"{name}.{part}": ROW for name in NORMS for part in ("weight", "bias")},
    "llama": {"blk.0.ffn_gate.weight": SQUARE}
    | {f"{name}.weight": ROW for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
}


def write_embedder(path, architecture="bert"):
    """A BERT takes the mean of its tokens, and a Llama its last."""
    writer, is_bert = gguf.GGUFWriter(path, architecture), architecture == "bert"
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_causal_attention(not is_bert)
    writer.add_pooling_type(gguf.PoolingType.MEAN if is_bert else gguf.PoolingType.LAST)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3] * 5 + [1] * 26)
    writer.add_token_type_count(2)
    for index, name in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(writer, f"add_{name}_token_id")(index)

    random = np.random.default_rng(0)
    for name, shape in ({"token_embd.weight": TABLE} | SHARED | SHAPES[architecture]).items():
        values = np.ones(shape) if name.endswith("norm.weight") else random.normal(0, 0.2, shape)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tokenizer(kind):
    """WordPiece as BERT has it, but with capitals, or Unigram as XLM-RoBERTa has it."""
    characters = [*string.ascii_letters, *string.digits, *".,?é"]
    if kind == "WordPiece":
        special = TOKENS[:5]
        pieces = [*special, *characters, *(f"##{character}" for character in characters), "Ber", "##lin"]
        tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    else:
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        scored = [(piece, -2 - index / 50) for index, piece in enumerate(["▁", *characters, "▁Ber", "Berlin", "lin"])]
        tokenizer = Tokenizer(models.Unigram([*((token, 0) for token in special), *scored], 3))
        tokenizer.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_encoder(folder, architecture, tokenizer, pooling):
    """A checkpoint as transformers saves it. Without `pooling`, it is a reranker."""
    is_roberta, vocabulary, positions = "Roberta" in architecture, 160, 130
    shapes = {
        f"embeddings.{kind}_embeddings.weight": (rows, WIDTH)
        for kind, rows in (("word", vocabulary), ("position", positions), ("token_type", 2))
    }
    parts = {"embeddings.LayerNorm": ROW} | ({} if is_roberta and not pooling else {"pooler.dense": SQUARE})
    for layer in range(2):
        own = {f"attention.{name}": SQUARE for name in ("self.query", "self.key", "self.value", "output.dense")}
        own |= {"attention.output.LayerNorm": ROW, "output.LayerNorm": ROW}
        own |= {"intermediate.dense": (2 * WIDTH, WIDTH), "output.dense": (WIDTH, 2 * WIDTH)}
        parts |= {f"encoder.layer.{layer}.{name}": shape for name, shape in own.items()}
    if not pooling:
        base = "roberta." if is_roberta else "bert."
        shapes, parts = ({base + name: shape for name, shape in named.items()} for named in (shapes, parts))
        score = (1, WIDTH)
        parts |= {"classifier.dense": SQUARE, "classifier.out_proj": score} if is_roberta else {"classifier": score}
    for name, shape in parts.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    folder.mkdir()
    random = np.random.default_rng(0)
    tensors = {name: random.normal(name.endswith("Norm.weight"), 0.2, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(
        {name: values.astype(np.float32) for name, values in tensors.items()}, folder / "model.safetensors"
    )
    _tokenizer(tokenizer).save(str(folder / "tokenizer.json"))
    config = {
        "architectures": [architecture],
        "model_type": "xlm-roberta" if is_roberta else "bert",
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
    }
    tiny.write_json(folder / "config.json", config | ({} if pooling else {"id2label": {"0": "score"}}))
    if pooling:
        (folder / "1_Pooling").mkdir()
        modes = {"pooling_mode_cls_token": pooling == "cls", "pooling_mode_mean_tokens": pooling == "mean"}
        tiny.write_json(folder / "1_Pooling/config.json", modes)
    return folder
