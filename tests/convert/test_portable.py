"""Copies in llama.cpp's types. The gguf package's own decoders read them back."""

import numpy as np
import pytest
import tiny
from harness import dspark, read_tensors

from dspark.convert import blocks, versions
from dspark.convert.conversion import convert
from dspark.convert.encodings import Q4_K, Q6_K
from dspark.convert.portable import STOCK_ENCODINGS, write_stock_copy
from dspark.runtime.console import REPORTER
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.store import portable_gguf
from dspark.runtime.progress import SILENT


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def values():
    rng = np.random.default_rng(0)
    return (rng.standard_t(6, (64, 1024)) * rng.uniform(0.005, 0.1, (64, 1))).astype(np.float32)


def test_q4_k_holds_w4_weights_closely(values):
    weights = blocks.quantize(values, 4)
    assert error(Q4_K.decode(Q4_K.repack(weights)), weights.values()) < 0.003


def test_q4_k_takes_scales_that_are_negative_or_zero_and_zeros_at_either_end(values):
    weights = blocks.quantize(values, 4)
    weights.scales[0::4, ::2] *= -1
    weights.scales[1::4, :3] = 0
    weights.zeros[2::4, ::3], weights.zeros[3::4, ::3] = 0, 15
    found, expected = Q4_K.decode(Q4_K.repack(weights)), weights.values()
    assert max(error(found[kind::4], expected[kind::4]) for kind in range(4)) < 0.005


def test_q6_k_is_as_fine_as_w6_and_does_not_round_it_twice(values):
    w6 = blocks.quantize(values, 6)
    direct = error(Q6_K.decode(Q6_K.encode(values)), values)
    assert direct < error(w6.values(), values)
    assert error(Q6_K.decode(Q6_K.repack(w6)), w6.values()) < 0.7 * direct


@pytest.mark.parametrize("encoding", [Q4_K, Q6_K])
def test_rows_of_zeros_stay_zeros(encoding):
    with np.errstate(divide="raise", invalid="raise"):
        assert not encoding.decode(encoding.encode(np.zeros((2, 256), np.float32))).any()


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_portable_target_has_the_checkpoints_layers_in_q4_k(tmp_path, is_tied):
    tiny.write_awq(tmp_path / "awq", tie_word_embeddings=is_tied)
    for kind in ("portable", "exact"):
        convert(tmp_path / "awq", tmp_path / f"{kind}.gguf", kind)
    portable, exact = (read_tensors(tmp_path / f"{kind}.gguf") for kind in ("portable", "exact"))
    layers = [name for name, (kind, _) in exact.items() if kind == "q5_0"]
    assert len(layers) == 7 * tiny.LAYERS
    for name in layers:
        assert portable[name][0] == "q4_k"
        assert error(portable[name][1], exact[name][1]) < 0.004
    tables = {name: kind for name, (kind, _) in portable.items() if name in ("token_embd.weight", "output.weight")}
    assert tables == (
        {"token_embd.weight": "q6_k"} if is_tied else {"token_embd.weight": "q8_0", "output.weight": "q6_k"}
    )


def test_a_portable_draft_is_the_w4_draft_in_q4_k(small, tmp_path):
    dspark("convert", small.dspark, "--target", small.awq, "--type", "portable", "-o", tmp_path / "draft.gguf")
    portable, w4 = read_tensors(tmp_path / "draft.gguf"), read_tensors(small.draft)
    assert portable["output.weight"][0] == "q4_k"
    for name, (kind, weights) in portable.items():
        assert kind == {"w4": "q4_k"}.get(w4[name][0], w4[name][0])
        assert error(weights, w4[name][1]) < 0.004


def test_an_exact_copy_has_the_same_weights(small, tmp_path):
    write_stock_copy(small.target, tmp_path / "exact.gguf", "exact", SILENT)
    before, after = read_tensors(small.target), read_tensors(tmp_path / "exact.gguf")
    for name, (kind, weights) in before.items():
        assert after[name][0] == {"w4": "q5_0", "w6": "q8_0"}.get(kind, kind)
        assert np.array_equal(after[name][1], weights)


def test_a_stored_copy_in_q5_0_is_made_again_once(small, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr(versions, "PORTABLE_LEAD", 0)
        earlier.setitem(STOCK_ENCODINGS, "portable", STOCK_ENCODINGS["exact"])
        stored = portable_gguf(small.target)
    for is_first in (True, False):
        assert portable_gguf(small.target, REPORTER) == stored
        assert ("Converting it again" in capsys.readouterr().err) == is_first
        assert read_header(stored).tensors["blk.0.ffn_up.weight"].type_id == Q4_K.type_id
