"""An ordinary small model as the draft. test_same_answer.py shows that it changes no answer."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
from draft_log import NO_DRAFT, PROMPT

from dspark.convert.conversion import convert


def accepted_share(reply):
    return reply["timings"]["draft_n_accepted"] / reply["timings"]["draft_n"]


@pytest.fixture(scope="module")
def by_itself(serve, small):
    """A model that drafts for itself is always right, unless its cache or its noise is wrong."""
    with serve(small.target, small.target, draft_length="3", parallel=3, threads=1) as server:
        yield server


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_draft_has_the_targets_text_and_noise(by_itself, temperature):
    for prompt in (PROMPT, PROMPT[:50] + PROMPT[60:], [0, 9], PROMPT):
        assert accepted_share(by_itself.complete(prompt, 60, temperature=temperature, ignore_eos=True)) > 0.97


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "rules",
    [
        {"grammar": "root ::= [a-m] [0-9] root"},
        {"repeat_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5, "ignore_eos": True},
        {"dry_multiplier": 3, "dry_allowed_length": 1, "ignore_eos": True},
        {"logit_bias": [[token, 30] for token in range(50, 60)] + [[55, False]]},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_the_draft_follows_the_requests_rules(by_itself, temperature, rules):
    assert accepted_share(by_itself.complete(PROMPT, 100, temperature=temperature, **rules)) > 0.9


def test_the_draft_catches_up_on_what_was_written_without_it(by_itself):
    written = by_itself.complete(PROMPT, 80, temperature=1, ignore_eos=True, id_slot=0, **NO_DRAFT)["tokens"]
    reply = by_itself.complete(PROMPT + written, 40, temperature=1, ignore_eos=True, id_slot=0)
    assert reply["timings"]["cache_n"] > len(PROMPT)
    assert accepted_share(reply) > 0.97


def test_requests_at_once_each_have_their_own_draft(by_itself):
    def ask(seed):
        return by_itself.complete(PROMPT[seed:], 100, temperature=1, seed=seed, ignore_eos=True)

    with ThreadPoolExecutor(3) as pool:
        assert min(map(accepted_share, pool.map(ask, range(6)))) > 0.9


def test_the_engine_alone_names_both_models_of_a_mismatch_and_goes_on(serve, small, tmp_path):
    tiny.write_target(tmp_path / "foreign", vocab_size=tiny.VOCAB + 256)
    convert(tmp_path / "foreign", tmp_path / "foreign.gguf", "q8_0")
    with serve(small.target, tmp_path / "foreign.gguf") as server:
        assert server.complete(PROMPT, 8, ignore_eos=True)["timings"]["predicted_n"] == 8
        assert "the draft 'foreign' has another vocabulary than the target 'awq'" in server.log


def test_the_draft_runs_on_the_targets_threads(serve, ordinary):
    """Otherwise ggml starts and ends threads for each pass, which can take longer than the pass."""
    with serve(ordinary.target, ordinary.draft, draft_length="7", threads=2) as server, ThreadPoolExecutor(1) as pool:
        server.complete(PROMPT, 8, ignore_eos=True)
        engine, seen = psutil.Process(server.engine.process.pid), set()
        before = {thread.id for thread in engine.threads()}
        reply = pool.submit(server.complete, PROMPT, 60, ignore_eos=True)
        while not reply.done():
            seen |= {thread.id for thread in engine.threads()}
    assert reply.result()["timings"]["draft_n"] > 100
    assert len(seen - before) < 5
