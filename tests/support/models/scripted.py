"""A tiny model with MiniCPM5's special tokens whose next token depends on the last alone, so that it says its lines."""

import itertools
import json

import numpy as np
import tiny

CONTROL = ["<function", "</function>", "<param", "</param>", "<tool_response>", "</tool_response>", "/think"]
THOUGHT, CALL = "Let me see.", ["<function", ' name="get_time">', "<param", ' name="city">', "Oslo", "</param>"]
LINES = [
    ["Ċ", THOUGHT, "</think>", "\n\n", *CALL, "</function>", "<|im_end|>"],
    ["Sing", " la", " di", " da", " la"],
    ["Open", " src", "/think", "ing.py", "<|im_start|>", " now", "<|im_end|>"],
    ["Say", "ä", "¸", "Ń", " twice", "<|im_end|>"],  # the three bytes of 中
    [' name="clock.get_time">', "<param"],
    [' name="tool_search">', "<param"],
    [' name="input">', "Oslo"],
]
"""Ċ is a newline. A prompt with thinking on ends in one, and with thinking off in two."""
SECOND_CHOICES = [
    ("<function", ' name="clock.get_time">'),
    ("<function", ' name="tool_search">'),
    ("<param", ' name="input">'),
]
"""What it says where a grammar forbids its line."""


def minicpm5_2b_template(upstream):
    """llama.cpp has the 1B's. The 2B's differs in one branch: every past turn keeps its thinking, or an empty block."""
    lines = (upstream / "models/templates/openbmb-MiniCPM5-1B.jinja").read_text(encoding="utf-8").split("\n")
    at = lines.index("        {%- if loop.index0 > ns.last_query_index %}")
    condition, with_thinking = (line[4:] for line in lines[at + 1 : at + 3])
    lines[at : at + 6] = [
        condition,
        with_thinking,
        "        {%- elif '<think>' not in content and '</think>' not in content %}",
        with_thinking.replace("' + reasoning_content.strip('\\n') + '", ""),
    ]
    return "\n".join(lines)


def write_scripted(folder, template):
    """Returns the token ids by their text."""
    tensors = tiny.write_target(folder, vocab_size=tiny.VOCAB + 32)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tiny.edit_json(folder / "tokenizer_config.json", add_bos_token=False)  # as MiniCPM5's, whose template writes it

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    for text in CONTROL + [text for line in LINES for text in line]:
        if text not in ids:
            ids[text] = len(ids)
            added = {"id": ids[text], "content": text, "special": text in CONTROL}
            tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    tiny.write_json(folder / "tokenizer.json", tokenizer)

    embedding, head = tensors["model.embed_tokens.weight"], np.zeros(tensors["lm_head.weight"].shape)
    for line in LINES:
        for text, following in itertools.pairwise(line):
            head[ids[following]] += 3 * embedding[ids[text]]
    for text, following in SECOND_CHOICES:
        head[ids[following]] += 1.5 * embedding[ids[text]]
    silent = {name: tiny.bf16(values * 0) for name, values in tensors.items() if "_proj" in name}
    ends = {"lm_head.weight": tiny.bf16(head), "model.norm.weight": tiny.bf16(np.ones(tiny.WIDTH))}
    tiny.save(folder / "model.safetensors", tensors | silent | ends)
    return ids


def write_reciter(folder, template, texts):
    """A model with a token for each text, after which it ends its turn. A bias makes it say one. Returns their ids."""
    tensors = tiny.write_target(folder, vocab_size=tiny.VOCAB + len(texts))
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    first = max(token["id"] for token in tokenizer["added_tokens"]) + 1
    ids = {text: first + index for index, text in enumerate(dict.fromkeys(texts))}
    plain = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"] += [plain | {"id": index, "content": text} for text, index in ids.items()]
    tiny.write_json(folder / "tokenizer.json", tokenizer)

    weights = {name: np.zeros(values.shape) for name, values in tensors.items() if "norm" not in name}
    weights["model.embed_tokens.weight"][:first, 0] = weights["model.embed_tokens.weight"][first:, 1] = 1
    weights["lm_head.weight"][tiny.IM_END, 1] = 16
    weights["model.norm.weight"] = np.ones(tiny.WIDTH)
    tiny.save(folder / "model.safetensors", tensors | {name: tiny.bf16(values) for name, values in weights.items()})
    return ids
