"""Work is done once and in order whichever threads turn up, and their number follows what is fastest."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import ROOT, compile_library
from kernel_variants import INCLUDES, KERNELS


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    sources = [ROOT / "tests/native/threads.cpp", *sorted(KERNELS.glob("threads/*.cpp"))]
    output = tmp_path_factory.mktemp("threads") / "threads.so"
    return ctypes.CDLL(str(compile_library(output, sources, [*INCLUDES, "-O2", "-pthread"])))


def assert_sums(compute, n_items, n_phases):
    rows = np.zeros((n_phases + 1, n_items), np.uint32)
    rows[0] = np.random.default_rng(0).integers(2**32, size=n_items)
    ThreadPoolExecutor().submit(compute, n_items, n_phases, rows.ctypes).result(timeout=120)
    assert np.array_equal(rows[1:], rows[:-1] + np.roll(rows[:-1], -1, 1))


@pytest.mark.parametrize("n_threads", [1, 2, 7, 70])
@pytest.mark.parametrize("n_items", [1, 5, 203])
def test_every_item_is_done_once_before_the_next_phase(library, n_threads, n_items):
    assert_sums(lambda *rest: library.sum_together(n_threads, *rest), n_items, 24)


@pytest.mark.parametrize("n_items", [1, 203])
def test_a_thread_that_stops_in_a_task_or_never_comes_delays_nobody(library, n_items):
    assert_sums(library.sum_without_the_others, n_items, 24)


def chosen_counts(library, least, first, speeds):
    """`speeds` has a row for each graph, from 1 thread up. Times vary by 3%."""
    costs = np.pad(np.random.default_rng(0).lognormal(0, 0.03, speeds.shape) / speeds, ((0, 0), (1, 0)))
    chosen = np.zeros(len(speeds), np.intc)
    library.choose_counts(least, speeds.shape[1], first, len(speeds), costs.ctypes, chosen.ctypes)
    assert least <= chosen.min() and chosen.max() <= speeds.shape[1]
    return chosen


PROMPT = np.cumsum([1, 1] + [0.5] * 8)
"""Two fast cores and eight at half their speed."""
STEP = np.array([1, 2, 2.4, 2.8, 2.7, 2.5, 2.3, 2.2, 2.1, 2])
"""Memory binds at four threads, and more of them only get in the way."""


@pytest.mark.parametrize("first", [2, 10])
@pytest.mark.parametrize("phases", [[PROMPT], [STEP], [PROMPT, STEP], [STEP, PROMPT]])
def test_the_count_comes_close_to_the_fastest_and_follows_a_change(library, phases, first):
    chosen = chosen_counts(library, 2, first, np.repeat(phases, 2000, 0))
    assert np.mean(phases[-1].max() / phases[-1][chosen[-1000:] - 1]) < 1.03


def test_trials_cost_a_long_first_prompt_little(library):
    assert np.mean(PROMPT.max() / PROMPT[chosen_counts(library, 2, 10, np.tile(PROMPT, (26, 1))) - 1]) < 1.02


def test_a_count_that_changes_during_a_reply_changes_no_bit(serve, small):
    prompt, settings = list(range(4, 290)), {"temperature": 1, "n_probs": 3, "grammar": "root ::= [a-z] root"}
    with serve(small.target, threads=1, kv_type="q8_0") as server:
        alone = server.complete(prompt, 30, **settings)["completion_probabilities"]
    with serve(small.target, None, "--verbose", threads=1, most_threads=3, kv_type="q8_0") as server:
        assert server.complete(prompt, 30, **settings)["completion_probabilities"] == alone
        assert "trying 2 threads for a batch of 1" in server.log
