"""A W4 model and its draft with every layer on a GPU."""

import re
import runpy
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import tiny
from draft_log import DRAFTED, NO_DRAFT, PROMPT
from gpu_fixtures import environment
from harness import ROOT, compile_library, wait_for

from dspark.convert.conversion import convert

LOG_PROBABILITY_TOLERANCE = 0.15
"""Inputs are rounded to 8 bits, so a sum in another order can flip a code. Lavapipe stays within 0.08."""
SETTINGS = [
    {},
    {"temperature": 1, "seed": 7},
    {"temperature": 1.5, "top_k": 20, "min_p": 0.02, "top_p": 0.9, "seed": 8},
]


@pytest.fixture(scope="module")
def drafting(serve, small, gpu):
    with serve(small.target, small.draft, "--verbose", draft_length="7", parallel=3, context=1024, gpu=gpu) as server:
        yield server


@pytest.fixture(scope="module")
def plain(serve, small, gpu):
    with serve(small.target, context=1024, gpu=gpu) as server:
        yield server


def assert_all_on_device(server, gpu):
    sizes = re.findall(r"(\S+) +(?:model|KV) buffer size = +([\d.]+)", server.log)
    assert [place for place, size in sizes if float(size)] == [gpu.device] * 4
    splits = re.findall(r"splits = ([\d /]+),", server.log)
    assert set(" / ".join(splits).split(" / ")) == {"1"}


def test_nothing_is_left_on_the_cpu(drafting, gpu):
    assert_all_on_device(drafting, gpu)


def test_nothing_is_left_on_the_cpu_at_the_real_size(serve, gpu, tmp_path):
    """One layer of the twin, whose head and embedding are more than lavapipe can bind."""
    twin = runpy.run_path(str(ROOT / "tools/bench/twin.py"))["write_twin"](tmp_path, is_stock=False, layers=1)
    with serve(*twin, "--verbose", draft_length="2", context=512, gpu=gpu) as server:
        assert server.complete([100], 5, ignore_eos=True)["timings"]["draft_n"] > 0
        assert_all_on_device(server, gpu)


@pytest.mark.parametrize("length", [1, 8, 9, 64, len(PROMPT)])
def test_logits_match_the_cpus(serve, small, plain, length):
    with serve(small.target) as on_cpu:
        expected = on_cpu.log_probabilities(PROMPT[:length], tiny.VOCAB)
    assert np.ptp(expected) > 4
    actual = plain.log_probabilities(PROMPT[:length], tiny.VOCAB)
    np.testing.assert_allclose(actual, expected, atol=LOG_PROBABILITY_TOLERANCE)


def test_a_q8_0_cache_matches_the_cpus(serve, small, gpu):
    """The prompt's attention is stock's, and the last step's is ours."""
    results = []
    for device in (None, gpu):
        with serve(small.target, None, "--verbose", context=1024, kv_type="q8_0", gpu=device) as server:
            server.complete(PROMPT[:-8], 1)
            results.append(server.log_probabilities(PROMPT, tiny.VOCAB))
    assert "K (q8_0)" in server.log
    assert gpu.backend != "vulkan" or re.search(r"compiling dspark_attend\w* for format 4", server.log)
    np.testing.assert_allclose(*results, atol=LOG_PROBABILITY_TOLERANCE)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_the_branches_for_integrated_gpus_give_the_same_bits(serve, small, gpu, cache):
    """There the model is not mapped, and the host reads and writes the device's memory in place."""
    if gpu.backend != "vulkan":
        pytest.skip("only Vulkan can be forced to take them")
    replies = []
    for variables in ({}, {"GGML_VK_FORCE_INTEGRATED": "1"}):
        launch = {"draft_length": "7", "context": 1024, "kv_type": cache, "gpu": gpu}
        with environment(variables), serve(small.target, small.draft, "--verbose", **launch) as server:
            replies.append(server.complete(PROMPT, 24, temperature=2, n_probs=2, ignore_eos=True))
    assert "load_mode = none" in server.log
    assert_all_on_device(server, gpu)
    assert replies[1]["completion_probabilities"] == replies[0]["completion_probabilities"]
    assert replies[1]["timings"]["draft_n_accepted"] == replies[0]["timings"]["draft_n_accepted"] > 0


@pytest.mark.parametrize(("cache", "settings"), [*(("f16", each) for each in SETTINGS), ("q8_0", SETTINGS[1])])
def test_the_draft_changes_no_token_or_probability(serve, small, gpu, cache, settings):
    """After a prompt of two batches, and past cell 256, where the cache's padding grows."""
    settings = settings | {"n_probs": 2, "ignore_eos": True}
    replies = []
    for draft, length in ((None, "auto"), (small.draft, "7"), (small.draft, "auto")):
        launch = {"draft_length": length, "context": 1024, "kv_type": cache, "gpu": gpu}
        with serve(small.target, draft, "--ubatch-size", 128, **launch) as server:
            replies.append(server.complete(PROMPT + PROMPT[1:110], 40, **settings))
    assert replies[1]["timings"]["draft_n_accepted"] > 0 or "temperature" not in settings
    for reply in replies[1:]:
        assert reply["completion_probabilities"] == replies[0]["completion_probabilities"]


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_chain_on_the_device_drafts_what_the_hosts_would(serve, small, gpu, settings):
    drafts = []
    for candidates in (1024, 0):  # any number but the default goes to the host
        flags = ("--verbose", "--draft-candidates", candidates)
        with serve(small.target, small.draft, *flags, draft_length="7", gpu=gpu) as server:
            count = server.complete(PROMPT[:20], 20, **settings)["timings"]["draft_n"]
            rows = wait_for(lambda: len(found := DRAFTED.findall(server.log)) >= count and found)  # noqa: B023
        drafts.append(np.array(rows, float))
    assert len(drafts[0]) >= 20
    np.testing.assert_allclose(*drafts, atol=0.05)


def test_requests_at_once_each_get_their_own_drafts(drafting):
    def ask(slot, **fields):
        return drafting.complete(
            PROMPT[slot:][:12], 60, temperature=2, seed=slot, ignore_eos=True, id_slot=slot, **fields
        )

    for slots in ([0, 1], [0, 2]):  # apart, they go in two batches
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(ask, slots))
        for reply in replies:
            assert reply["timings"]["draft_n_accepted"] >= 15  # which takes the right noise, row by row
        assert replies[0]["tokens"] != replies[1]["tokens"]
    assert ask(0, **NO_DRAFT)["timings"].get("draft_n", 0) == 0
    assert "without the draft" not in drafting.log


@pytest.mark.parametrize(("file_type", "changes"), [("bf16", {}), ("q8_0", {"enable_confidence_head": False})])
def test_drafts_in_other_types(serve, small, plain, gpu, tmp_path, file_type, changes):
    tiny.write_draft(tmp_path / "draft", **changes)
    convert(tmp_path / "draft", tmp_path / "draft.gguf", file_type, target=small.awq)
    with serve(small.target, tmp_path / "draft.gguf", "--draft-window", 32, draft_length="3", gpu=gpu) as server:
        drafted, alone = (
            each.complete(PROMPT, 40, temperature=2, ignore_eos=True, cache_prompt=False) for each in (server, plain)
        )
    assert drafted["timings"]["draft_n_accepted"] > 5
    assert drafted["tokens"] == alone["tokens"]


def test_a_prompt_on_disk_is_reused_on_its_own_device_alone(serve, small, gpu, home):
    replies = []
    for device in (gpu, gpu, None):
        with serve(small.target, small.draft, draft_length="3", prompt_cache=home / "prompts", gpu=device) as server:
            replies.append(server.complete(PROMPT * 2, 30, temperature=2, ignore_eos=True)["timings"])
    assert [timings["cache_n"] for timings in replies] == [0, 2 * len(PROMPT) - 1, 0]
    assert replies[1]["draft_n_accepted"] > 5


def test_a_round_builds_no_graph_and_downloads_no_logits_for_the_draft(serve, small, gpu, tmp_path, monkeypatch):
    (totals := tmp_path / "totals").write_bytes(bytes(72))
    library = compile_library(tmp_path / "count.so", [ROOT / "tools/bench/count_calls.cpp"])
    with ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(library))
            patch.setenv("COUNT_CALLS", str(totals))
            server = stack.enter_context(serve(small.target, small.draft, draft_length="7", gpu=gpu))
        marks = []
        for _ in range(2):
            timings = server.complete([5], 40, temperature=2, ignore_eos=True, cache_prompt=False)["timings"]
            server.call("/slots")  # waits until the slot is released
            marks.append(struct.unpack("9Q", totals.read_bytes()))
    built, downloaded = (marks[1][index] - marks[0][index] for index in (3, 8))
    assert marks[0][3] > 0
    assert built == 0
    verified = 40 - timings["draft_n_accepted"] + timings["draft_n"]
    # The target's logits and features, and a hidden state's room for each pick.
    assert 0 < downloaded <= 4 * verified * (tiny.VOCAB + (len(tiny.TAPS) + 1) * tiny.WIDTH)
