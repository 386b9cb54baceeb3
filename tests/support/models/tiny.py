"""Small random checkpoints in the vendor's layouts, with its head size, tokenizer structure and special tokens."""

import json
import struct

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, VOCAB, LAYERS, RANK, MASK = 256, 320, 3, 64, 100
TAPS = [0, 2]
IM_START, IM_END = 300, 301
SHAPE = {
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 8192,
    "vocab_size": VOCAB,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": [1, IM_END],
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class BF16(np.ndarray):
    """Floats that are stored as BF16."""


def bf16(values):
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32) & 0xFFFF0000
    return bits.view(np.float32).view(BF16)


def save(path, tensors):
    header, data = {}, b""
    for name, array in tensors.items():
        if isinstance(array, BF16):
            dtype, raw = "BF16", (np.asarray(array).view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            dtype, raw = (
                {"float16": "F16", "float32": "F32", "uint32": "I32", "int8": "I8"}[array.dtype.name],
                array.tobytes(),
            )
        header[name] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | changes)


def write_tokenizer(folder):
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["1", "2"], ["12", "3"], ["Ġ", "Ġ"], ["3", "4"]]
    merges += [[a, b] for a in "abcdefg" for b in "nrstl"][:33]
    texts = ["<s>", "</s>", "<think>", "</think>", *sorted(ByteLevel.alphabet()), *map("".join, merges)]
    special = {0: "<s>", 1: "</s>", IM_START: "<|im_start|>", IM_END: "<|im_end|>", 302: "<unk>"}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": text, "special": index in special, **flags}
        for index, text in sorted((special | {2: "<think>", 3: "</think>"}).items())
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in (r"\p{N}{1,3}", WORDS)
    ]
    model = {"type": "BPE", "vocab": {text: i for i, text in enumerate(texts)}, "merges": merges, "ignore_merges": True}
    write_json(
        folder / "tokenizer.json",
        {
            "version": "1.0",
            "added_tokens": added,
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "decoder": byte_level,
            "model": model,
        },
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    write_json(folder / "special_tokens_map.json", {key: {"content": text} for key, text in names.items()})
    write_json(folder / "tokenizer_config.json", names | {"add_bos_token": True})
    write_json(folder / "generation_config.json", {"bos_token_id": 0, "eos_token_id": [1, IM_END]})
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")


def layer_shapes(config):
    width, hidden = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    return {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }


def random_tensors(shapes, seed):
    rng = np.random.default_rng(seed)
    return {
        name: bf16(rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, shape[1] ** -0.5, shape))
        for name, shape in shapes.items()
    }


def write_target(folder, **changes):
    """Returns its tensors."""
    config = SHAPE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": LAYERS}
    config |= {"rope_theta": 5000000, "rope_scaling": None} | changes
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in layer_shapes(config).items()}
    tensors = random_tensors(shapes, seed=0)

    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    save(folder / "model.safetensors", tensors)
    return tensors


def shard(folder, tensors, count):
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i * count // len(tensors):05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save(folder / file, {name: tensors[name] for name in tensors if files[name] == file})
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})


def pack_awq(codes):
    """[n, outputs] to [n, outputs / 8]. Nibbles 0 to 7 hold columns 0, 2, 4, 6, 1, 3, 5, 7."""
    words = np.zeros((len(codes), codes.shape[1] // 8), np.uint32)
    for nibble, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
        words |= codes[:, column::8].astype(np.uint32) << (4 * nibble)
    return words


def write_awq(folder, group=128, **changes):
    """Returns the tensors as stored, and as the plain weights that they stand for."""
    rng = np.random.default_rng(1)
    stored, plain = {}, write_target(folder, **changes)
    for name, weights in plain.items():
        if not name.endswith("_proj.weight"):
            stored[name] = weights
            continue
        outputs, inputs = weights.shape
        codes = rng.integers(0, 16, (inputs, outputs))
        zeros = rng.integers(0, 16, (inputs // group, outputs))
        scales = (rng.uniform(0.5, 1.5, zeros.shape) / 8 / inputs**0.5).astype(np.float16)
        stem = name.removesuffix("weight")
        stored |= {f"{stem}qweight": pack_awq(codes), f"{stem}qzeros": pack_awq(zeros), f"{stem}scales": scales}
        plain[name] = ((codes - zeros.repeat(group, 0)).astype(np.float32) * scales.repeat(group, 0)).T.copy()
    save(folder / "model.safetensors", stored)
    declared = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    edit_json(folder / "config.json", quantization_config=declared)
    return stored, plain


def write_draft(folder, **changes):
    """Returns its tensors."""
    config = SHAPE | {
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "num_target_layers": LAYERS,
        "target_layer_ids": TAPS,
        "rope_parameters": {"rope_theta": 5000000, "rope_type": "default"},
        "block_size": 7,
        "mask_token_id": MASK,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
    }
    config |= changes
    width, table = config["hidden_size"], (config["vocab_size"], RANK)
    shapes = {"fc.weight": (width, width * len(config["target_layer_ids"]))}
    shapes |= {"hidden_norm.weight": (width,), "norm.weight": (width,)}
    shapes |= {"markov_head.markov_w1.weight": table, "markov_head.markov_w2.weight": table}
    if config["enable_confidence_head"]:
        shapes |= {"confidence_head.proj.weight": (1, width + RANK), "confidence_head.proj.bias": (1,)}
    parts = layer_shapes(config) | {f"self_attn.{x}_norm": (config["head_dim"],) for x in "qk"}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    tensors = random_tensors(shapes, seed=2)
    tensors["markov_head.markov_w1.weight"] *= 4  # enough to change which token is drafted

    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save(folder / "model.safetensors", tensors)
    return tensors
