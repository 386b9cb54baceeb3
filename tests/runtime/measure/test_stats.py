"""A benchmark's statistics and verdicts, on numbers alone."""

import re
from dataclasses import replace

import numpy as np
import pytest

from dspark.cli.bench.table import describe
from dspark.cli.bench.verdict import verdict
from dspark.runtime.measure import stats
from dspark.runtime.measure.bench import Entry, Measurement, PeerRunner, Runner
from dspark.runtime.measure.peers import Peer
from dspark.runtime.measure.prompts import load_prompts, questions
from dspark.runtime.measure.stats import Ratio, Spread
from dspark.runtime.measure.summary import summarize
from dspark.runtime.measure.timing import Reply
from dspark.runtime.modelfile.footprint import bytes_per_step
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.server.command import Launch

ASKED = questions([prompt for prompt in load_prompts(None) if not (prompt.schema or prompt.tools)])
EDITS = [number for number, question in enumerate(ASKED) if question.prompt.kind == "edit"]


@pytest.fixture
def measured(small):
    """A model whose runners answered the first questions at these speeds."""

    def make(name="m", extra=(), tokens=101, **speeds):
        runners = []
        for role, its in speeds.items():
            replies = {number: Reply("", tokens, 0.1, (tokens - 1) / speed) for number, speed in enumerate(its)}
            runners.append(Runner(role, small.target, None, [1.0], [100.0], replies))
        return Measurement(Entry(Launch(name, small.target, extra=extra, engine=None)), runners)

    return make


def line(*found):
    return verdict(summarize(found, ASKED, 1e9))


def printed(*found):
    models = summarize(found, ASKED, 1e9)
    machine = {"processor": "p", "threads": 2, "bandwidth_bytes_per_second": 1e9}
    return describe({"models": models, "machine": machine, "prompts": "own", "verdict": verdict(models)})


def cells(text, label):
    """Of each row with this label."""
    rows = [re.split(" {3,}", row.strip()) for row in text.splitlines()]
    return [row[1:] for row in rows if row[0] == label]


def test_spread():
    assert Spread.of([5, 1, 100, 2, 4]) == Spread(4, 2, 5, 5)
    assert Spread.of([3]) == Spread(3, 3, 3, 1)


def test_a_ratio_is_of_pairs_so_a_slow_spell_drops_out():
    assert Ratio.of([20, 2, 200, 4, 20], [10, 1, 100, 2, 10]) == Ratio(2, 2, 2, 5, "faster")


@pytest.mark.parametrize(
    ("ratios", "finding"),
    [
        ([3] * 4, "unclear"),
        ([0.8] * 5, "slower"),
        ([1.01] * 20, "level"),
        ([1.2] * 4 + [0.9], "level"),
        ([1.2] * 9 + [0.9], "faster"),
        ([1.2] * 8 + [0.9] * 2, "level"),
    ],
)
def test_findings(ratios, finding):
    assert Ratio.of(ratios, [1] * len(ratios)).finding == finding


def test_noise_alone_is_seldom_called_a_difference():
    rng = np.random.default_rng(0)
    findings = [Ratio.of(*rng.lognormal(0, 0.2, (2, 12))).finding for _ in range(500)]
    assert findings.count("level") >= 450


def test_rounds_acceptance_and_bandwidth():
    # After the first token: 4 drafted rounds that accept 3, 2, 1 and 0, then 6 plain steps.
    reply = Reply("", 17, 0, 2.0, accepted=6, draft_rounds=4, accepted_by_position=(3, 2, 1))
    assert stats.tokens_per_round([reply]) == 1.6
    assert stats.drafted_share([reply]) == 0.4
    assert stats.acceptance_by_position([reply, replace(reply, accepted_by_position=(1,))]) == [0.5, 0.25, 0.125]
    assert stats.acceptance_by_position([Reply("", 9, 0, 1)]) == []
    assert stats.bandwidth_share([reply], 10**9, 2e10) == 0.25


def test_a_step_does_not_read_the_embedding_table(small):
    tensors = read_header(small.target).tensors
    weights = small.target.stat().st_size - min(tensor.offset for tensor in tensors.values())
    assert weights - bytes_per_step(small.target) == np.prod(tensors["token_embd.weight"].shape) // 32 * 34


def test_verdicts(measured):
    plain = [10] * 10
    assert line(measured(plain=plain, draft=[25] * 10)) == (
        "m with its draft writes 25.0 tokens/s: faster than plain decoding (2.50x over 10 replies)."
    )
    assert line(measured(plain=plain, draft=[8] * 10, stock=[16] * 10)) == (
        "m with its draft writes 8.0 tokens/s: slower than plain decoding (0.80x over 10 replies), "
        "and slower than stock llama.cpp (0.50x over 10 replies)."
    )
    assert line(measured(plain=plain)) == "m writes 10.0 tokens/s."
    assert "too few replies to rank it against plain decoding (3.00x over 2 replies)" in line(
        measured(plain=[1, 1], draft=[3, 3])
    )
    lookup = [30 if number in EDITS else 10 for number in range(10)]
    assert "no clear difference from plain decoding (1.00x over 10 replies; 3.00x on edit prompts)" in line(
        measured(plain=plain, lookup=lookup)
    )
    simulated = measured(extra=("--spec_synth_rates", "0.5"), plain=plain, draft=plain)
    assert line(simulated).startswith("With simulated acceptance, m")


def test_models_are_compared_on_the_questions_that_both_answered(measured):
    first, second = measured("a", plain=[10] * 6 + [1000] * 14), measured("模型", plain=[20] * 6)
    assert line(first, second).endswith("; 模型 writes 20.0 tokens/s: faster than a (2.00x over 6 replies).")

    text = printed(first, second)
    assert [row.split()[-1] for row in text.splitlines() if row.startswith("    chinese")] == ["-", "-"]
    assert "模型: No math, chinese prompt was timed" in text


def test_the_verdict_comes_first_and_rows_count_their_replies(measured):
    text = printed(measured(plain=[10] * 12, draft=[15] * 12))
    assert text.startswith("Verdict: m with its draft writes 15.0 tokens/s")
    assert cells(text, "Tokens/s: median (quartiles)") == [["replies", "plain", "draft", "vs plain"]]
    assert cells(text, "chat") == [["2", "10.0 (10.0-10.0)", "15.0 (15.0-15.0)", "1.50x"]] * 2
    assert cells(text, "Both temperatures")[0][0] == "12"


@pytest.mark.parametrize(("tokens", "ratio"), [(127, "-"), (128, "1.50x")])
def test_one_short_reply_gives_no_ratio(measured, tokens, ratio):
    text = printed(measured(tokens=tokens, plain=[10], draft=[15]), measured("n", tokens=tokens, plain=[5]))
    assert cells(text, "Both temperatures") == [["1", "10.0", "15.0", ratio, "1", "5.0"]]
    assert bool(re.search(r"\dx", text)) == ("gives no ratio" not in text) == (ratio != "-")
    assert ("too few replies to compare it with m" in text) == (ratio == "-")


def test_a_peer_is_compared_on_the_questions_that_it_answered(measured):
    found = measured(plain=[10] * 6 + [1000] * 4)
    replies = {number: Reply("", 101, 0.1, 20) for number in range(6)}
    found.peers = [PeerRunner(Peer(name, "url", "x"), its) for name, its in (("theirs", replies), ("lost", {}))]
    text = printed(found)
    assert "faster than theirs (2.00x over 6 replies)" in text and "lost" not in text
    assert cells(text, "Both temperatures")[0][2:] == ["5.0 (5.0-5.0), 6 of 10", "2.00x"]
