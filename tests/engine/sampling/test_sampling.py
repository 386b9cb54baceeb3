"""With the draft on, each token is an exact sample of the target's distribution under the request's settings.

The expected distribution is worked out here from the logits that the bindings give. If it is the true one, a token's
place in it (the probability of all likelier tokens, plus a random part of its own) is uniform on [0, 1].
"""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import tiny

from dspark import load_llama

PROMPT = [0, *range(40, 100)]
N_REPLIES, N_TOKENS = 8, 250
LIMIT = 1.95
"""Of the Kolmogorov-Smirnov statistic times the root of the count. Chance passes it once in 1,000 seeds."""

LETTERS = range(68, 94)
NOT_TEXT = [token for token in range(tiny.VOCAB) if not 4 <= token < 98 and not 260 <= token < 300]
"""Banned, so that a reply is whole characters and does not end early."""

SETTINGS = {
    "temperature": {"temperature": 0.7},
    "top-p": {"temperature": 1, "top_p": 0.6},
    "top-k": {"temperature": 1.3, "top_k": 8},
    "min-p": {"temperature": 1, "min_p": 0.2},
    "penalties": {"temperature": 1, "repeat_penalty": 1, "presence_penalty": 1, "frequency_penalty": 0.5},
    "logit bias": {"temperature": 1, "logit_bias": [[70, 4], [71, 3]]},
    "grammar": {"temperature": 1, "grammar": "root ::= [a-z]{600}"},
}


@pytest.fixture(scope="module")
def server(serve, small):
    with serve(small.target, small.draft, draft_length="4") as server:
        yield server


@pytest.fixture(scope="module")
def logits_after(engine, small):
    """Asking the server for every token's probability would take many times as long, all of it spent on JSON."""

    def logits_after(tokens):
        target.reset()
        target.eval(tokens)
        return target.scores[: len(tokens)].astype(float)

    with closing(load_llama(small.target, logits_all=True, n_ctx=512, n_threads=1)) as target:
        yield logits_after


def distribution(logits, history, settings):
    logits = logits.copy()
    logits[NOT_TEXT] = -np.inf
    for token, bias in settings.get("logit_bias", []):
        logits[token] += bias
    for token, count in Counter(history[-64:]).items():
        logits[token] -= settings.get("presence_penalty", 0) + count * settings.get("frequency_penalty", 0)
    if "grammar" in settings:
        logits[[token for token in range(300) if token not in (*LETTERS, 261, *range(267, 300))]] = -np.inf

    order = np.argsort(-logits)
    weights = np.exp(logits[order] - logits.max())
    kept = (np.cumsum(weights) - weights < settings.get("top_p", 2) * weights.sum()) & (
        weights >= settings.get("min_p", 0)
    )
    kept[settings.get("top_k", len(kept)) :] = False
    weights = kept * weights ** (1 / settings["temperature"])
    return order, weights / weights.sum()


def statistic(server, logits_after, sent, assumed):
    rng, places, accepted = np.random.default_rng(0), [], 0
    # End tokens cannot be banned beside a grammar, which rules them out anyway.
    bias = sent.get("logit_bias", []) + [[token, -1000] for token in NOT_TEXT]
    for seed in range(N_REPLIES):
        fields = {"top_p": 1} | sent | {"seed": seed, "logit_bias": bias}
        reply = server.complete(PROMPT, N_TOKENS, **fields)
        accepted += reply["timings"]["draft_n_accepted"]
        history = list(PROMPT)
        rows = logits_after(PROMPT + reply["tokens"][:-1])[len(PROMPT) - 1 :]
        for token, logits in zip(reply["tokens"], rows, strict=True):
            order, chances = distribution(logits, history, assumed)
            rank = order.tolist().index(token)
            places.append(chances[:rank].sum() + rng.random() * chances[rank])
            history.append(token)
    assert len(places) == N_REPLIES * N_TOKENS
    assert accepted > 10
    return np.abs(np.sort(places) - (np.arange(len(places)) + 0.5) / len(places)).max() * len(places) ** 0.5


@pytest.mark.parametrize("name", SETTINGS)
def test_replies_follow_the_targets_distribution(server, logits_after, name):
    assert statistic(server, logits_after, SETTINGS[name], SETTINGS[name]) < LIMIT


@pytest.mark.parametrize("bias", [{"temperature": 0.8}, {"top_p": 0.9}])
def test_a_biased_sampler_fails(server, logits_after, bias):
    assert statistic(server, logits_after, {"temperature": 1} | bias, {"temperature": 1}) > LIMIT


def test_top_p_keeps_the_same_tokens_as_a_full_sort(serve, demo):
    with serve(demo.target) as server:
        chances = np.exp(np.sort(server.log_probabilities("Once upon a", 49152))[::-1])
        for top_p in (0.0, 0.5, 0.99, 0.999):
            reply = server.complete(
                "Once upon a", 1, temperature=1, top_p=top_p, n_probs=49152, post_sampling_probs=True
            )
            kept = [entry["prob"] for entry in reply["completion_probabilities"][0]["top_probs"]]
            assert len(kept) == pytest.approx(np.searchsorted(np.cumsum(chances) / chances.sum(), top_p) + 1, rel=0.002)
            np.testing.assert_allclose(kept, chances[: len(kept)] / chances[: len(kept)].sum(), rtol=1e-4)


SHORTLISTED = {
    "the vendor's sampling": {"temperature": 1},
    "a wide top-p": {"temperature": 2, "top_p": 0.995},
    "greedy": {},
    "top-k": {"temperature": 1.5, "top_k": 40},
    "min-p alone": {"temperature": 1.5, "top_p": 1, "min_p": 0.001},
    "the best tokens banned": {"temperature": 1, "logit_bias": [[" the", False], [",", False], [" a", -6]]},
    "a rare token raised": {"temperature": 1, "logit_bias": [[40000, 17]]},
    "a bias given twice": {"temperature": 1, "logit_bias": [[40000, 9], [40000, 9]]},
    "a grammar's second draw": {"temperature": 1, "grammar": "root ::= [a-m ]{200}"},
}


@pytest.fixture(scope="module")
def real_server(serve, demo):
    with serve(demo.target) as server:
        yield server


@pytest.mark.parametrize("name", SHORTLISTED)
def test_sampling_from_the_leading_tokens_equals_sampling_from_all(real_server, name):
    """Any penalty makes the samplers take the whole vocabulary, and this one is too small to change a logit."""
    fields = SHORTLISTED[name] | {"n_probs": 5, "post_sampling_probs": True}
    leading, whole = (
        real_server.complete("Once upon a time", 24, presence_penalty=penalty, **fields) for penalty in (0, 1e-30)
    )
    assert len(leading["tokens"]) > 5 and leading["tokens"] == whole["tokens"]
    chances = [[step["prob"] for step in reply["completion_probabilities"]] for reply in (leading, whole)]
    np.testing.assert_allclose(*chances, rtol=1e-4)
