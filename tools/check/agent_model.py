"""A scripted model for checking agents: it makes one tool call, and answers once the tool's result is in its prompt.

It has SmolLM2's vocabulary, so prompts have a realistic length, and MiniCPM5's chat template. Its next token depends on
the last token, and on one attention head that looks for the word which only the tool's result holds.
"""

import itertools
import json
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from dspark.runtime.engine.source import fetch_source
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.models.resolve import find_model

PROOF = "OnlyTheFileSaysThis"
ANSWER = "TheToolResultArrived"
CONTROL = ("<function", "</function>", "<param", "</param>", "<tool_response>", "</tool_response>")
TEMPLATE = "models/templates/openbmb-MiniCPM5-1B.jinja"
NEWLINE, END = "Ċ", "<|im_end|>"
WIDTH = 64
# The dimensions of an embedding. Each scripted token has one of its own after these.
ALWAYS, PROOF_SEEN, UNSCRIPTED = range(3)
SLOWEST_ROTARY = WIDTH // 2 - 1
"""RoPE barely turns this dimension of a head, so the distance to the proof does not matter."""


@cache
def _template() -> bytes:
    with tarfile.open(fetch_source(load_lockfile().engine)) as archive:
        file = archive.extractfile(next(member for member in archive if member.name.endswith(TEMPLATE)))
        assert file
        return file.read()


def write_model(folder: Path, tool: str, parameter: str, value: str, template: bytes | None = None) -> None:
    call = ["<function", f' name="{tool}">', "<param", f' name="{parameter}">', value, "</param>", "</function>", END]
    lines = [call, [ANSWER, END], [NEWLINE, "</think>"]]  # a prompt ends in one newline if thinking is on
    scripted = list(dict.fromkeys([PROOF, *itertools.chain(*lines)]))

    folder.mkdir()
    (folder / "chat_template.jinja").write_bytes(template or _template())
    ids = _write_tokenizer(folder, [*scripted, *CONTROL, "<think>"])
    own = {text: UNSCRIPTED + number for number, text in enumerate(scripted, 1)}
    embedding, head = np.zeros((2, len(ids), WIDTH), np.float32)
    embedding[:, [ALWAYS, UNSCRIPTED]] = 1
    for text, dimension in own.items():
        embedding[ids[text], [UNSCRIPTED, dimension]] = 0, 1
    head[ids[call[0]], ALWAYS], head[ids[ANSWER], PROOF_SEEN] = 10, 20
    for line in lines:
        for text, following in itertools.pairwise(line):
            head[ids[following], own[text]] = 30

    names = [*(f"self_attn.{part}" for part in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    layer: dict[str, np.ndarray] = {f"{name}_proj": np.zeros((WIDTH, WIDTH), np.float32) for name in names}
    layer["self_attn.q_proj"][SLOWEST_ROTARY, ALWAYS] = layer["self_attn.k_proj"][SLOWEST_ROTARY, own[PROOF]] = 3
    layer["self_attn.v_proj"][0, own[PROOF]] = 1
    layer["self_attn.o_proj"][PROOF_SEEN, 0] = (2 / WIDTH) ** 0.5  # undoes the norm
    ones = np.ones(WIDTH, np.float32)
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {f"model.layers.0.{name}": weights for name, weights in layer.items()}
    tensors |= {"model.embed_tokens": embedding, "model.norm": ones, "lm_head": head}
    save_file({f"{name}.weight": weights for name, weights in tensors.items()}, folder / "model.safetensors")

    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-6}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(ids), "tie_word_embeddings": False}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "rope_theta": 1e9}
    config |= {"max_position_embeddings": 131072, "bos_token_id": ids["<|im_start|>"], "eos_token_id": ids[END]}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def _write_tokenizer(folder: Path, texts: list[str]) -> dict[str, int]:
    """Makes each of the texts one token, and returns all ids."""
    with find_model("demo").source.opened() as demo:
        tokenizer = json.loads((demo / "tokenizer.json").read_bytes())
        config = json.loads((demo / "tokenizer_config.json").read_bytes())
    del config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    ids = dict(tokenizer["model"]["vocab"])
    for text in texts:
        if text not in ids:
            ids[text] = len(ids)
            added = {"id": ids[text], "content": text, "special": text in CONTROL}
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    return ids
