"""A DSpark draft's forward pass in NumPy, written from the checkpoint's description and not from the engine."""

import numpy as np
import tiny

HEAD, BLOCK = tiny.SHAPE["head_dim"], 7


def norm(x, weight):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + tiny.SHAPE["rms_norm_eps"]) * weight


def rotate(x, positions):
    angles = positions[:, None, None] * 5e6 ** -(np.arange(HEAD // 2) / (HEAD // 2))
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate(
        [first * np.cos(angles) - second * np.sin(angles), second * np.cos(angles) + first * np.sin(angles)], -1
    )


def heads(x):
    return x.reshape(len(x), -1, HEAD)


def attention(queries, keys, values, mask=0):
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) / HEAD**0.5 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values).reshape(len(queries), -1)


def feed_forward(x, w):
    hidden = norm(x, w["post_attention_layernorm"])
    gate = hidden @ w["mlp.gate_proj"].T
    return x + (gate / (1 + np.exp(-gate)) * (hidden @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T


def layers(weights, prefix):
    for index in range(tiny.LAYERS):
        stem = f"{prefix}layers.{index}."
        if layer := {n[len(stem) : -len(".weight")]: np.float64(w) for n, w in weights.items() if n.startswith(stem)}:
            yield layer


def target_features(target, tokens):
    x, positions, outputs = np.float64(target["model.embed_tokens.weight"])[tokens], np.arange(len(tokens)), []
    causal = np.where(positions[:, None] >= positions, 0, -np.inf)
    for w in layers(target, "model."):
        queries, keys, values = (heads(norm(x, w["input_layernorm"]) @ w[f"self_attn.{p}_proj"].T) for p in "qkv")
        x = x + attention(rotate(queries, positions), rotate(keys, positions), values, causal) @ w["self_attn.o_proj"].T
        outputs.append(x := feed_forward(x, w))
    return np.concatenate([outputs[tap] for tap in tiny.TAPS], axis=1)


def propose(target, draft, tokens, seen=slice(None), banned=()):
    """For each row: its token, its confidence as a logit, and the logit of its token against all others.

    The last of `tokens` is the newest, which the target has not yet run. The draft sees the positions `seen`,
    and proposes no token of `banned`.
    """
    plain = {name.removesuffix(".weight"): np.float64(weights) for name, weights in draft.items()}
    context = norm(target_features(target, tokens[:-1]) @ plain["fc"].T, plain["hidden_norm"])[seen]
    rows = len(tokens) - 1 + np.arange(BLOCK)
    positions = np.concatenate([np.arange(len(tokens) - 1)[seen], rows])

    x = np.float64(target["model.embed_tokens.weight"])[[tokens[-1]] + [tiny.MASK] * (BLOCK - 1)]
    for w in layers(draft, ""):
        hidden = norm(x, w["input_layernorm"])
        both = np.concatenate([context, hidden])
        queries = rotate(norm(heads(hidden @ w["self_attn.q_proj"].T), w["self_attn.q_norm"]), rows)
        keys = rotate(norm(heads(both @ w["self_attn.k_proj"].T), w["self_attn.k_norm"]), positions)
        x = feed_forward(
            x + attention(queries, keys, heads(both @ w["self_attn.v_proj"].T)) @ w["self_attn.o_proj"].T, w
        )

    proposals, previous = [], tokens[-1]
    for hidden in norm(x, plain["norm"]):
        state = plain["markov_head.markov_w1"][previous]
        logits = np.float64(target["lm_head.weight"]) @ hidden + plain["markov_head.markov_w2"] @ state
        logits[list(banned)] = -np.inf
        confidence = (
            plain["confidence_head.proj"][0] @ np.concatenate([hidden, state]) + plain["confidence_head.proj.bias"][0]
        )
        previous = int(logits.argmax())
        proposals.append((previous, confidence, logits[previous] - np.logaddexp.reduce(np.delete(logits, previous))))
    return proposals
