"""A Q8_0 cache in the engine: what wrote its rows makes no difference beyond rounding."""

import shutil
import urllib.error

import numpy as np
import pytest
import tiny
from harness import ROOT

FORMATS = ROOT / "tests/formats"
PROMPT = list(range(40, 65))
"""The sample slot holds all but the last, with a scale for each block as llama.cpp writes them."""


def distance(logs, reference):
    """As a share of how much the reference varies."""
    return np.std(logs - reference) / np.std(reference)


def test_a_slot_with_stock_rows_is_read_rightly_or_refused(serve, tmp_path):
    shutil.copy(FORMATS / "slot-v1-q8_0.bin", tmp_path / "slot")
    model, flags = FORMATS / "target-v1.gguf", ("--slot-save-path", tmp_path)
    restore = ("/slots/0?action=restore", {"filename": "slot"})
    with serve(model, None, *flags, kv_type="q8_0") as server:
        fresh = server.log_probabilities(PROMPT, tiny.VOCAB)
        other = server.log_probabilities([9] * 24 + PROMPT[-1:], tiny.VOCAB)
        server.call(*restore)
        assert server.complete(PROMPT, 1)["timings"]["cache_n"] == 24
        assert distance(server.log_probabilities(PROMPT, tiny.VOCAB), fresh) < distance(other, fresh) / 15
    with serve(model, None, *flags, kv_type="f16") as server, pytest.raises(urllib.error.HTTPError, match="400"):
        server.call(*restore)


def test_a_shifted_cache_agrees_with_f16(serve, small):
    """Dropping a part of a prompt moves the keys after it, which are then rotated and stored again."""
    start, middle, end = list(range(4, 20)), list(range(20, 120)), list(range(120, 290))
    logs = {}
    for cache in ("f16", "q8_0"):
        with serve(small.target, None, "--cache-reuse", 32, kv_type=cache) as server:
            server.complete(start + middle + end, 1)
            assert server.complete([*start, *end, 7], 1)["timings"]["cache_n"] == len(start + end)
            logs[cache] = server.log_probabilities([*start, *end, 7], tiny.VOCAB)
    assert distance(logs["q8_0"], logs["f16"]) < 0.05
