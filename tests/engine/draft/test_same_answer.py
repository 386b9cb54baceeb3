"""Neither a draft nor another request changes the answer: not one token, count or log-probability."""

from contextlib import ExitStack

import gguf
import numpy as np
import pytest
import tiny

from dspark.convert.conversion import convert
from dspark.runtime.engine.programs import run_quantizer
from dspark.runtime.progress import SILENT

LENGTHS = ["1", "4", "7", "auto"]
QUESTION = "Explain DNS in five points"
SETTINGS = {
    "greedy": {},
    "the vendor's sampling": {"temperature": 1, "seed": 7},
    "filters": {"temperature": 1.5, "top_k": 20, "min_p": 0.02, "top_p": 0.9, "seed": 8},
    "penalties": {"temperature": 0.6, "repeat_penalty": 1.15, "presence_penalty": 0.5, "logit_bias": {"30": -3}},
    "greedy with penalties": {"repeat_penalty": 1.15, "presence_penalty": 0.5},
    "schema": {
        "temperature": 1,
        "json_schema": {"properties": {"first point": {"type": "string"}}, "required": ["first point"]},
    },
    "grammar": {"temperature": 1, "grammar": "root ::= [a-z ]{200}"},
    "log-probabilities": {"temperature": 1, "logprobs": True, "top_logprobs": 3},
    "probabilities after sampling": {"temperature": 1, "n_probs": 3, "post_sampling_probs": True},
    "stop string": {"temperature": 0.8, "stop": ["er", "an"], "seed": 9},
}


@pytest.fixture(scope="module", params=["demo", "small", "ordinary"])
def servers(request, serve):
    """One without a draft, then one per length. One of those has more threads."""
    pair = request.getfixturevalue(request.param)
    with ExitStack() as stack:
        plain = stack.enter_context(serve(pair.target, threads=1, context=512))
        settings = ({"draft_length": n, "threads": 2 if n == "4" else 1} for n in LENGTHS)
        drafting = (serve(pair.target, pair.draft, parallel=2, context=512, **each) for each in settings)
        yield [plain, *map(stack.enter_context, drafting)]


def answer(reply):
    return reply["choices"], reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("name", SETTINGS)
def test_the_reply_is_the_same(servers, name):
    settings = SETTINGS[name]
    plain, *drafted = (server.chat(QUESTION, 45, **settings) for server in servers)
    assert plain["usage"]["completion_tokens"] > 1
    for reply in drafted:
        assert answer(reply) == answer(plain)
    if "post_sampling_probs" not in settings:
        assert drafted[0]["timings"]["draft_n"] > 0


def test_a_full_context_ends_the_reply_at_the_same_token(servers):
    for seed in range(3):
        settings = {"temperature": 3, "seed": seed, "ignore_eos": True}
        plain, *drafted = (server.complete([50, 60] * 245, -1, **settings) for server in servers)
        assert plain["truncated"]
        assert [reply["tokens"] for reply in drafted] == [plain["tokens"]] * len(LENGTHS)


def test_seeds_matter(servers):
    seeded = [servers[-1].complete("the", 16, temperature=1.5, seed=seed, ignore_eos=True) for seed in (1, 2, -1, -1)]
    assert len({tuple(reply["tokens"]) for reply in seeded}) == 4


@pytest.mark.parametrize(
    ("file_type", "group", "changes"),
    [("w4", 128, {}), ("w4", 64, {"num_key_value_heads": 1}), ("portable", 128, {}), ("q8_0", 128, {})],
)
def test_logits_are_the_same_bits_however_the_prompt_was_batched(serve, tmp_path, file_type, group, changes):
    tiny.write_awq(tmp_path / "awq", group, **changes)
    convert(tmp_path / "awq", model := tmp_path / "model.gguf", file_type)
    prompt = [4 + token * 7 % 290 for token in range(700)]
    with serve(model, threads=1) as server:
        whole = server.log_probabilities(prompt, tiny.VOCAB)
    with serve(model, None, "--ubatch-size", 5, "--no-cache-idle-slots", threads=3, parallel=2) as server:
        # Another sequence takes the first cells and then frees them, so that this one's end lies before its start.
        server.complete([9] * 300, 1, id_slot=1)
        server.complete(prompt[:200], 1, id_slot=0)
        server.complete([8], 1, id_slot=1)
        assert (server.log_probabilities(prompt, tiny.VOCAB) == whole).all()


@pytest.mark.parametrize(
    ("file_type", "mixed"),
    [("q4_k_m", {"Q4_K", "Q6_K"}), ("iq4_xs", {"IQ4_XS", "Q5_K", "Q6_K"}), ("q4_0", {"Q4_0", "Q6_K"})],
)
def test_files_of_llama_quantize_give_the_same_answer(serve, engine, small, tmp_path, monkeypatch, file_type, mixed):
    """One server has a draft, small batches and several threads, and computes Q, K and V together. The other has not."""
    convert(small.awq, source := tmp_path / "source.gguf", "portable")
    options = ["--allow-requantize", "--tensor-type", "blk.0.attn_v=q5_k"][: 3 if "Q5_K" in mixed else 1]
    run_quantizer(engine, source, model := tmp_path / "model.gguf", file_type, options, "Quantizing", SILENT)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(model).tensors} == {"F32", *mixed}

    prompt = [4 + token * 7 % 290 for token in range(150)]
    with serve(model, small.draft, "--ubatch-size", 16, draft_length="4", threads=3) as server:
        drafted = server.complete(prompt, 40, seed=7, **LETTERS)
    monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", "1")
    with serve(model, threads=1) as server:
        plain = server.complete(prompt, 40, seed=7, **LETTERS)
    assert drafted["timings"]["draft_n"] > 0
    assert len(plain["completion_probabilities"]) == 40
    assert bits_of([drafted]) == bits_of([plain])


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_logits_are_the_same_bits_at_any_thread_count(serve, small, cache):
    flags = ("--cache-type-k", cache, "--cache-type-v", cache)
    prompt = [4 + token * 7 % 290 for token in range(600)]
    with serve(small.target, None, *flags, threads=1) as server:
        whole = server.log_probabilities(prompt, tiny.VOCAB)
    for threads, last_batch in ((3, 1), (8, 8), (16, 3)):
        with serve(small.target, None, *flags, threads=threads) as server:
            server.complete(prompt[:-last_batch], 1)
            assert (server.log_probabilities(prompt, tiny.VOCAB) == whole).all(), threads


LETTERS = {"temperature": 1, "n_probs": 3, "grammar": "root ::= [a-z] root"}  # half a character gets no probabilities


def random_prompts(*lengths):
    return [np.random.default_rng(length).integers(4, 300, length).tolist() for length in lengths]


def bits_of(replies):
    return [reply["completion_probabilities"] for reply in replies]


@pytest.mark.parametrize(("cache", "draft_length"), [("f16", None), ("f16", "auto"), ("q8_0", "3")])
def test_requests_at_once_get_the_bits_that_they_get_alone(serve, small, home, cache, draft_length):
    """The prompts of one list arrive together, so the same steps mix prompts and replies on any machine."""
    flags = ("--cache-type-k", cache, "--cache-type-v", cache, "--batch-size", 96)
    prompts, growing = random_prompts(150, 7, 260, 33, 190, 129), random_prompts(140, 141, 142, 143)
    prompts.append(prompts[2][:200] + prompts[1])
    with serve(small.target, None, *flags, threads=1, context=768) as server:
        alone = bits_of(server.complete(prompt, 30, cache_prompt=False, **LETTERS) for prompt in prompts)
        grown_alone = bits_of(server.complete(prompt, 90, **LETTERS) for prompt in growing)

    drafting = {"draft_length": draft_length} if draft_length else {}
    settings = {"threads": 1, "parallel": 4, "context": 768, "prompt_cache": home / "prompts"} | drafting
    with serve(small.target, draft_length and small.draft, *flags, **settings) as server:
        assert bits_of(server.complete(prompts, 30, **LETTERS)) == alone

        again = server.complete(prompts[::-1], 30, **LETTERS)
        assert bits_of(again) == alone[::-1]
        assert sum(reply["timings"]["cache_n"] > 100 for reply in again) == 5, "more than the slots hold"

        assert bits_of(server.complete(growing, 90, **LETTERS)) == grown_alone
        assert "waiting for room" in server.log


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_replies_that_share_a_prompt_get_the_bits_that_they_get_alone(serve, small, cache):
    """The first prompt's replies are written in the steps that read the second."""
    flags = ("--cache-type-k", cache, "--cache-type-v", cache, "--batch-size", 32)
    prompts = random_prompts(120, 500)
    with serve(small.target, None, *flags, threads=1, parallel=6, context=2048) as server:
        alone = bits_of(server.complete(prompt, 20, seed=seed, **LETTERS) for prompt in prompts for seed in (1, 2, 3))
        assert bits_of(server.complete(prompts, 20, n=3, cache_prompt=False, **LETTERS)) == alone


def test_chaining_nodes_changes_no_bit(serve, small, monkeypatch):
    results = []
    for is_disabled in "01":
        monkeypatch.setenv("GGML_CPU_DISABLE_FUSION", is_disabled)
        with serve(small.target, threads=3) as server:
            results.append([server.log_probabilities(list(range(4, end)), tiny.VOCAB) for end in (100, 101, 109)])
    assert all((chained == apart).all() for chained, apart in zip(*results, strict=True))
