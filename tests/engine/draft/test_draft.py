"""The draft path in the server: its arithmetic, its context, what it reports and how it fails."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from draft_log import DRAFTED, NO_DRAFT, PROMPT, drafted_rounds
from draft_reference import propose
from harness import dspark, refusal, wait_for

from dspark.convert.conversion import convert


@pytest.fixture(scope="module")
def exact(small, tmp_path_factory):
    """The small pair in F32, so that only the F16 cache parts it from the reference."""
    folder = tmp_path_factory.mktemp("exact")
    convert(small.awq, folder / "target.gguf", "f32")
    convert(small.dspark, folder / "draft.gguf", "f32", target=small.awq)
    return folder / "target.gguf", folder / "draft.gguf"


@pytest.mark.parametrize("window", [4096, 32])
def test_drafts_match_an_independent_forward_pass(serve, small, exact, window):
    with serve(*exact, "--verbose", "--draft-window", window, draft_length="7") as server:
        reply = server.complete(PROMPT, 16, ignore_eos=True)
        rounds = drafted_rounds(server, reply)
    tokens = PROMPT + reply["tokens"]
    assert len(rounds) >= 5
    for position, drafted in rounds.items():
        # The window is cut before the latest accepted tokens go in, which is one token here.
        seen = [p for p in range(position - 1) if p < 4 or p >= position - 2 - window]
        if window > position or position - 1 in rounds:
            np.testing.assert_allclose(
                drafted, propose(small.weights, small.draft_weights, tokens[:position], seen), atol=0.02
            )


def test_the_quantized_draft_stays_close_to_the_reference(serve, small):
    firsts = []
    with serve(small.target, small.draft, "--verbose", "--draft-candidates", 64, draft_length="7") as server:
        for prompt in np.random.default_rng(0).integers(4, 300, (40, 12)).tolist():
            tokens = prompt + server.complete(prompt, 3, ignore_eos=True)["tokens"][:1]
            firsts.append(propose(small.weights, small.draft_weights, tokens)[0])
        drafted = np.array(wait_for(lambda: len(rows := DRAFTED.findall(server.log)) == len(firsts) and rows), float)
    assert np.mean(drafted[:, 1] == np.array(firsts)[:, 0]) >= 0.5  # of 320 tokens, on nearly flat logits
    assert np.corrcoef(drafted[:, 2], np.array(firsts)[:, 1])[0, 1] > 0.9


def test_shared_noise_makes_sampled_drafts_agree(serve, small):
    """A random draft's best token is right once in hundreds of tries. Only the shared noise can lift that."""
    with serve(small.target, small.draft, draft_length="1") as server:
        timings = server.complete(PROMPT, 400, temperature=2, ignore_eos=True)["timings"]
    assert timings["draft_n_accepted"] > 0.4 * timings["draft_n"]


def test_a_draft_without_a_confidence_head(serve, small, tmp_path):
    tiny.write_draft(tmp_path / "draft", enable_confidence_head=False)
    convert(tmp_path / "draft", tmp_path / "draft.gguf", target=small.awq)
    with serve(small.target, tmp_path / "draft.gguf") as server:
        drafted, plain = (server.complete(PROMPT, 60, temperature=3, ignore_eos=True, **off) for off in ({}, NO_DRAFT))
    assert drafted["timings"]["draft_n"] > 0
    assert drafted["tokens"] == plain["tokens"]


def test_counts_are_reported_and_a_request_can_turn_the_draft_off(serve, demo):
    with serve(demo.target, demo.draft, draft_length="3") as server:
        timings = server.chat("Write a Python function that adds two numbers.", 40)["timings"]
        assert "draft_n" not in server.chat("Hi", 20, **NO_DRAFT)["timings"]
        metrics = server.call("/metrics")
    assert timings["draft_n"] > timings["draft_n_accepted"] > 0
    assert f"spec_decode_num_draft_tokens_total {timings['draft_n']}\n" in metrics
    assert f"spec_decode_num_accepted_tokens_total {timings['draft_n_accepted']}\n" in metrics


def test_a_reused_slot_drafts_like_a_fresh_one(serve, demo):
    steps = [f"Step {i}: add {i} to the total." for i in range(40)]
    long, edited = (
        " ".join(lines) + " Write this in Python." for lines in (steps, [*steps[:20], "Rest.", *steps[21:]])
    )

    def outcome(server, text):
        reply = server.chat(text, 32)
        return reply["choices"][0]["message"], reply["timings"].get("draft_n_accepted")

    with serve(demo.target, demo.draft, draft_length="3") as server:
        fresh = outcome(server, edited)
    with serve(demo.target, demo.draft, draft_length="3") as server:
        outcomes = [outcome(server, text) for text in (long, "Hi", long, edited)]
    assert outcomes[2:] == [outcomes[0], fresh]
    assert fresh[1] > 0


def test_going_back_past_the_window_keeps_drafting(serve, small):
    with serve(small.target, small.draft, "--draft-window", 16, draft_length="2") as server:
        first, again = (server.complete(PROMPT, 600, temperature=2, ignore_eos=True) for _ in range(2))
        assert "without the draft" not in server.log
    assert again["timings"]["cache_n"] == len(PROMPT) - 1
    assert again["tokens"] == first["tokens"]
    assert again["timings"]["draft_n_accepted"] > 0.8 * first["timings"]["draft_n_accepted"]


def test_the_drafts_cache_does_not_grow_with_the_context(serve, small):
    def cache_sizes(context):
        with serve(small.target, small.draft, "--verbose", context=context) as server:
            return wait_for(
                lambda: (cells := re.findall(r"llama_kv_cache: size =.*?\( *(\d+) cells", server.log))[1:] and cells
            )

    assert (cache_sizes(5120), cache_sizes(8192)) == (["5120", "4352"], ["8192", "4352"])


@pytest.mark.parametrize(("clients", "length"), [(4, "auto"), (8, "auto"), (8, "3")])
def test_requests_at_once_do_not_mix(serve, demo, clients, length):
    words = ["apple", "river", "tiger", "stone", "cloud", "piano", "lemon", "robot"][:clients]
    with serve(demo.target, demo.draft, parallel=4, draft_length=length) as server, ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda word: server.complete(f"The code word is {word}. " * 12 + "The", 24), words))
    assert [[word for word in words if word in reply["content"]] for reply in replies] == [[word] for word in words]
    assert sum(reply["timings"].get("draft_n", 0) for reply in replies) > 0


def test_several_completions_of_one_prompt(serve, small):
    with serve(small.target, small.draft, parallel=3, draft_length="2") as server:
        replies = server.complete(PROMPT, 40, temperature=2, n_cmpl=3, ignore_eos=True)
    assert len({tuple(reply["tokens"]) for reply in replies}) == 3
    assert all(reply["timings"]["draft_n_accepted"] > 0 for reply in replies)


def test_simulated_acceptance(serve, small):
    with serve(small.target, small.draft, "--spec-synth-rates", "1,1,1,0,0,0,0", draft_length="7") as server:
        timings = server.complete(PROMPT, 41, ignore_eos=True)["timings"]
    assert timings["predicted_n"] == 41
    assert 27 <= timings["draft_n_accepted"] <= 30


def test_costs_are_kept_between_runs(serve, small, home):
    def steps_timed(n_tokens):
        with serve(small.target, small.draft) as server:
            server.complete(PROMPT, n_tokens, temperature=1, ignore_eos=True)
            server.call("/slots")  # answered only after the request is released
        (file,) = (home / "costs").iterdir()
        return sum(map(int, re.findall(r"^1 0 \d+ (\d+)", file.read_text(), re.MULTILINE)))

    # Sampled text has no long copies, so the short reply alone has fewer steps than the long one.
    assert 24 < steps_timed(240) < steps_timed(24)


@pytest.fixture
def foreign_draft(tmp_path):
    tiny.write_target(tmp_path / "wide", hidden_size=512)
    tiny.write_draft(tmp_path / "wide-draft", hidden_size=512)
    convert(tmp_path / "wide-draft", tmp_path / "foreign.gguf", target=tmp_path / "wide")
    return tmp_path / "foreign.gguf"


def test_the_command_refuses_a_draft_for_another_target(small, foreign_draft):
    message = refusal("serve", small.target, "--draft", foreign_draft, "--port", 0)
    assert "foreign.gguf was not made for target.gguf: it expects hidden size 512, not 256" in message


def test_the_engine_alone_goes_on_without_such_a_draft(serve, small, foreign_draft):
    with serve(small.target, foreign_draft) as server:
        assert server.complete(PROMPT, 8, ignore_eos=True)["timings"]["predicted_n"] == 8
        assert "'wide-draft' was not made for the target 'awq': its width is 512, the target's 256" in server.log


@pytest.mark.parametrize("damage", ["header", "cut", "nan"])
def test_chat_goes_on_without_a_damaged_draft(engine, small, tmp_path, damage):
    data = small.draft.read_bytes()
    damaged = {"header": data[:100], "cut": data[: len(data) // 2], "nan": data[:-90_000] + b"\xff" * 90_000}[damage]
    (tmp_path / "draft.gguf").write_bytes(damaged)
    chat = ("chat", small.target, "-p", "Hi", "--seed", 1, "--max-tokens", 20)
    result = dspark(*chat, "--draft", tmp_path / "draft.gguf")
    assert "without the draft" in result.stderr
    assert result.stdout == dspark(*chat).stdout
