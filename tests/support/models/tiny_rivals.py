"""Small random checkpoints with the rivals' configs and tokenizer structures. transformers lays out the targets."""

import json

import numpy as np
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

torch.set_num_threads(1)  # more only wait for each other on models this small

CL100K = tiny.WORDS.replace(r"\p{N}+", r"\p{N}{1,3}")
LFM_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
)
TAPS = [0, 1, 3]
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "vocab_size": tiny.VOCAB,
    "bos_token_id": 0,
    "eos_token_id": tiny.IM_END,
}
CONFIGS = {
    "minicpm5-1b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 384,  # narrower than its heads, by the same 3 to 4
        "head_dim": 128,
        "rope_theta": 5000000,
    },
    "granite": {
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000000,
        # Granite 4.2 has 1 for the last three, which would hide a mistake in them.
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128, "rope_theta": 1000000},
    "lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"],
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": False,
        "norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 10000000.0, "rope_type": "default"},
        "tie_word_embeddings": True,
    },
    "first lfm2": {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "full_attn_idxs": [2],
        "conv_L_cache": 4,
        "block_ff_dim": 1000,
        "block_multiple_of": 64,
        "block_ffn_dim_multiplier": 1.1,
        "norm_eps": 1e-3,
    },
}


def split_with(folder, pattern, behavior="Isolated", ignore_merges=False):
    """With no pattern, the byte-level step splits as GPT-2 does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    steps = [tokenizer["decoder"] | {"use_regex": pattern is None}]
    if pattern:
        steps.insert(0, {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False})
        steps[0]["invert"] = behavior == "Removed"
    tiny.edit_json(
        folder / "tokenizer.json",
        pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
        model=tokenizer["model"] | {"ignore_merges": ignore_merges},
    )


def write_target(folder, kind, **changes):
    """Returns it as a model of transformers, in F32."""
    folder.mkdir(parents=True)
    tiny.write_json(folder / "config.json", SHAPE | CONFIGS[kind] | changes)
    tiny.write_tokenizer(folder)

    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32).eval()
    parameters = dict(model.requires_grad_(False).named_parameters())
    shapes = {name: tuple(weights.shape) for name, weights in parameters.items()}
    tensors = tiny.random_tensors(shapes, seed=0)
    for name, weights in parameters.items():
        weights.copy_(torch.from_numpy(np.asarray(tensors[name])))
    tiny.save(folder / "model.safetensors", tensors)
    return model


def write_draft(folder, kind, target):
    """Returns its tensors."""
    if kind == "qwen3":
        tensors = tiny.write_draft(folder, target_layer_ids=TAPS, num_target_layers=5, num_anchors=512)
        copies = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
        tiny.save(folder / "model.safetensors", tensors | {name: tiny.bf16(copy) for name, copy in copies.items()})
        return tensors

    tensors = tiny.write_draft(folder, target_layer_ids=TAPS, num_target_layers=5, head_dim=64)
    config = json.loads((folder / "config.json").read_bytes())
    nested = {key: config.pop(key) for key in ("mask_token_id", "target_layer_ids", "num_target_layers")}
    del config["rope_parameters"]
    config |= {"architectures": ["Lfm2DSparkDraftModel"], "dflash_config": nested, "block_size": 9}
    tiny.write_json(folder / "config.json", config | {"rope_theta": 1e7, "rope_is_neox_style": False})
    return tensors


TEXTS = [
    "Hello, world! It's 12345.678 km, isn't it?\n\n  Indented\tand   spaced  ",
    "你好，世界！今天是2026年。日本語のテキスト、한국어 문장.",
    "Привет, мир! Ελληνικά, العربية, हिन्दी, ñandú façade 🙂👩‍👩‍👧",
    "def f(x):\r\n    return x**2  # 1234   34 the\n<|im_start|>user\n<think>Hi</think><|im_end|>",
]
