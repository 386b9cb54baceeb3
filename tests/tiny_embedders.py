"""Small random embedding models, as GGUF files with a token for each letter."""

import string

import gguf
import numpy as np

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
