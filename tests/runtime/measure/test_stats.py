"""A benchmark's statistics and verdicts, on numbers alone."""

from dataclasses import replace

import numpy as np
import pytest

from dspark.cli.bench.table import describe
from dspark.cli.bench.verdict import verdict
from dspark.runtime.measure import stats
from dspark.runtime.measure.bench import Entry, Measurement, Runner
from dspark.runtime.measure.prompts import load_prompts, questions
from dspark.runtime.measure.stats import Ratio, Spread
from dspark.runtime.measure.summary import summarize
from dspark.runtime.measure.timing import Reply
from dspark.runtime.modelfile.footprint import bytes_per_step
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.server.command import Launch

ASKED = questions(load_prompts(None))
EDITS = [number for number, question in enumerate(ASKED) if question.prompt.kind == "edit"]


@pytest.fixture
def measured(small):
    """A model whose runners answered the first questions at these speeds."""

    def make(name="m", extra=(), **speeds):
        runners = []
        for role, its in speeds.items():
            replies = {number: Reply("", 101, 0.1, 100 / speed) for number, speed in enumerate(its)}
            runners.append(Runner(role, small.target, None, [1.0], [100.0], replies))
        return Measurement(Entry(Launch(name, small.target, extra=extra, engine=None)), runners)

    return make


def line(*found):
    return verdict(summarize(found, ASKED, 1e9))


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
        "m with its draft writes 25.0 tokens/s: faster than plain decoding (2.50x)."
    )
    assert line(measured(plain=plain, draft=[8] * 10, stock=[16] * 10)) == (
        "m with its draft writes 8.0 tokens/s: slower than plain decoding (0.80x), "
        "and slower than stock llama.cpp (0.50x)."
    )
    assert line(measured(plain=plain)) == "m writes 10.0 tokens/s."
    assert "too few replies to rank it against plain decoding (3.00x)" in line(measured(plain=[1, 1], draft=[3, 3]))
    lookup = [30 if number in EDITS else 10 for number in range(10)]
    assert "no clear difference from plain decoding (1.00x; 3.00x on edit prompts)" in line(
        measured(plain=plain, lookup=lookup)
    )
    simulated = measured(extra=("--spec_synth_rates", "0.5"), plain=plain, draft=plain)
    assert line(simulated).startswith("With simulated acceptance, m")


def test_models_are_compared_on_the_questions_that_both_answered(measured):
    first, second = measured("a", plain=[10] * 6 + [1000] * 14), measured("模型", plain=[20] * 6)
    assert line(first, second).endswith("; 模型 writes 20.0 tokens/s: faster than a (2.00x).")

    models = summarize([first, second], ASKED, 1e9)
    machine = {"processor": "p", "threads": 2, "bandwidth_bytes_per_second": 1e9}
    text = describe({"models": models, "machine": machine, "prompts": "own", "verdict": verdict(models)})
    assert [row.split()[-1] for row in text.splitlines() if row.startswith("    chinese")] == ["-", "-"]
    assert "模型: No math, chinese prompt was timed" in text
