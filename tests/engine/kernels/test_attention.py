"""Every variant of attention against NumPy."""

import platform
import re

import numpy as np
import pytest
from harness import ROOT, compile_library
from kernel_variants import FEATURES, INCLUDES, KERNELS, SIMD_VARIANTS, call, flags_for, variants_of

from dspark.convert.encodings import BY_NAME, Q8_0

SOURCES = [ROOT / "tests/native/attention.cpp", KERNELS / "attention/attention.cpp"]
CACHES = ["f16", "q8_0"]
ATTENTIONS = [(variant, cache) for variant in SIMD_VARIANTS for cache in CACHES]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with variants_of(SOURCES, tmp_path_factory.mktemp("kernels")) as load:
        yield load


def stored(runner, rows, cache):
    """A row of NaN stands for an unused cell, and gets scales of NaN."""
    if cache == "f16":
        return rows.astype(np.float16)
    finite = np.nan_to_num(rows).astype(np.float32)
    if cache == "stock q8_0":
        encoded = Q8_0.encode(finite)
    else:
        shape = (len(rows), Q8_0.row_bytes(rows.shape[1]))
        encoded = call(runner, "store", rows.shape[1:], [finite], shape).astype(np.uint8)
    encoded[np.isnan(rows[:, 0])] = 0xFF
    return encoded


def types_of(cache):
    """Of the keys and of the values."""
    return cache.split("+") if "+" in cache else [cache, cache]


def attend(runner, cache, queries, keys, values, visible, cells=(), segments_a_task=0):
    mask, types = np.where(visible, 0, -np.inf).astype(np.float16), types_of(cache)
    arrays = (queries, stored(runner, keys, types[0]), stored(runner, values, types[1]), mask, np.int32(cells))
    numbers = (*queries.shape, segments_a_task, *(int(kind != "f16") for kind in types))
    return call(runner, "attend", numbers, arrays, queries.shape)


def attention_case(n_tokens, n_heads, head_size, n_keys):
    """Causal, with unused cells after the keys that hold NaN."""
    rng = np.random.default_rng(n_keys)
    queries = rng.normal(0, 3, (n_tokens, n_heads, head_size)).astype(np.float32)
    keys, values = rng.normal(size=(2, n_keys + 50, head_size))
    keys[n_keys:] = values[n_keys:] = np.nan
    return queries, keys, values, np.arange(n_keys + 50) <= np.arange(n_keys - n_tokens, n_keys)[:, None]


def rounded_to_8_bits(rows):
    scales = np.maximum(np.abs(rows).max(-1, keepdims=True), np.float32(1e-30)) / 127
    return np.rint(rows / scales) * scales


def assert_attention(runner, cache, queries, keys, values, visible, segments_a_task=0):
    """Against the stored keys and values. Rounding to words moves a result by 0.3% of its length at most."""
    outputs = attend(runner, cache, queries, keys, values, visible, segments_a_task=segments_a_task)
    has_bytes = cache != "f16" and re.search("vnni|neon", runner.variant)
    keys, values = (
        BY_NAME[kind.removeprefix("stock ")].decode(stored(runner, np.nan_to_num(rows), kind).view(np.uint8))
        for rows, kind in zip((keys, values), types_of(cache), strict=True)
    )
    if has_bytes and types_of(cache)[0] != "f16":
        queries = rounded_to_8_bits(queries)
    scores = np.where(visible[:, None], queries @ keys.T.astype(np.float64) * queries.shape[2] ** -0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights @ values / weights.sum(-1, keepdims=True)
    tolerance = 0.06 if "stock" in cache else 0.03 if has_bytes else 3e-3
    assert (np.linalg.norm(outputs - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
@pytest.mark.parametrize(
    "shape", [(1, 8, 128, 1), (8, 8, 128, 1100), (3, 3, 64, 129), (30, 1, 64, 30), (2, 2, 256, 256), (5, 1, 96, 140)]
)
def test_attention_matches_numpy(load, variant, cache, shape):
    assert_attention(load(variant), cache, *attention_case(*shape))


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_the_largest_sums_of_attention_do_not_overflow(load, variant, cache):
    """They come from equal weights on values that lie along one axis, and from a query that lies along its keys."""
    queries, keys, values, visible = attention_case(2, 2, 128, 256)
    along_one_axis = np.eye(1, 128)
    values[:256] = -60000 * along_one_axis
    for direction in (along_one_axis, np.ones(128)):
        queries[:] = keys[:256] = direction
        assert_attention(load(variant), cache, queries, keys, values, visible)


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_attention_takes_outliers_sinks_and_zeros(load, variant, cache):
    queries, keys, values, visible = attention_case(4, 4, 128, 300)
    keys[:, 5] += 20  # real keys have a few large channels
    queries[..., 7], keys[0, 7] = 10, 15  # most of the weight goes to the first token, whose value is small
    values[0] /= 100
    queries[1, 1] = keys[9] = values[10] = 0
    assert_attention(load(variant), cache, queries, keys, values, visible)


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_attention_keeps_interleaved_sequences_apart(load, variant, cache):
    queries, keys, values, visible = attention_case(6, 4, 64, 1100)
    visible &= np.arange(1150) % 2 == np.array([0, 0, 0, 1, 1, 0])[:, None]
    for segments_a_task in (0, 1):
        assert_attention(load(variant), cache, queries, keys, values, visible, segments_a_task)


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_attention_does_not_depend_on_sequences_that_share_a_prefix(load, variant, cache):
    queries, keys, values, _ = attention_case(3, 4, 64, 400)
    columns = np.arange(450)
    visible = (columns < 100) | (columns // 100 == np.array([[1], [2], [3]]))
    together = attend(load(variant), cache, queries, keys, values, visible)
    for token in range(3):
        own = slice(token, token + 1)
        assert np.array_equal(attend(load(variant), cache, queries[own], keys, values, visible[own]), together[own])


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_attention_does_not_depend_on_the_batch_the_threads_or_the_cells(load, variant, cache):
    queries, keys, values, visible = attention_case(8, 8, 128, 1028)  # the batch crosses the end of a segment
    together = attend(load(variant), cache, queries, keys, values, visible)
    for token in range(8):
        own = slice(token, token + 1)
        alone = attend(load(variant), cache, queries[own], keys, values, visible[own], segments_a_task=token % 4)
        assert np.array_equal(alone[0], together[token])

    order = np.random.default_rng(0).permutation(len(keys))
    moved = attend(load(variant), cache, queries, keys[order], values[order], visible, np.argsort(order), 2)
    assert np.array_equal(moved, together)


@pytest.mark.parametrize("variant", SIMD_VARIANTS)
@pytest.mark.parametrize("cache", ["f16+q8_0", "q8_0+f16", "stock q8_0"])
def test_attention_takes_mixed_types_and_the_rows_that_stock_writes(load, variant, cache):
    for head_size in (64, 128):
        queries, keys, values, visible = attention_case(3, 4, head_size, 200)
        keys[:, :32] /= 4  # which stock gives a scale of their own
        values[:, -32:] /= 4
        assert_attention(load(variant), cache, queries, keys, values, visible)


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
def test_a_token_that_sees_nothing_gets_zeros_and_a_wild_cell_is_not_followed(load, variant, cache):
    """A task that was taken over may read a list of cells that later nodes have overwritten."""
    queries, keys, values, visible = attention_case(2, 2, 64, 100)
    visible[0], keys[100:], values[100:] = False, 0, 1
    outputs = attend(load(variant), cache, queries, keys, values, visible, [-(2**31), 2**31 - 1, -1] * 50)
    assert not outputs[0].any() and outputs[1] == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("variant", SIMD_VARIANTS)
def test_a_stored_head_is_valid_q8_0_with_one_scale(load, variant):
    rows = np.random.default_rng(0).normal(size=(200, 128)) * np.geomspace(1e-9, 1e5, 200)[:, None]
    rows[0] = 0
    encoded = stored(load(variant), rows, "q8_0")
    scales = encoded.reshape(200, 4, 34)[..., :2].copy().view(np.float16)[..., 0].astype(np.float64)
    assert (scales == scales[:, :1]).all()
    assert (scales[:, 0] <= np.abs(rows).max(1) / 126 + 2**-24).all()
    assert (np.abs(Q8_0.decode(encoded) - rows) <= 0.501 * scales[:, :1]).all()


@pytest.mark.parametrize("variant", SIMD_VARIANTS)
def test_the_rotation_is_sylvesters_hadamard_matrix(load, variant):
    matrix = np.ones((1, 1))
    while len(matrix) < 256:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
        if len(matrix) >= 16:
            row = np.random.default_rng(0).normal(size=len(matrix)).astype(np.float32)
            assert call(load(variant), "rotate", (), [row], row.shape) == pytest.approx(matrix @ row, abs=1e-5)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs a compiler for x86")
@pytest.mark.parametrize(("variant", "register"), [("avx-vnni", "%ymm"), ("avx512-vnni", "%zmm")])
def test_variants_compile_to_their_own_instructions(tmp_path, variant, register):
    flags = [*INCLUDES, "-O1", "-Wall", "-Werror", "-Wno-maybe-uninitialized", "-Wno-uninitialized", "-S"]
    lines = compile_library(tmp_path / "out.s", SOURCES[1:], flags + flags_for(FEATURES[variant])).read_text()
    for instruction in ("vpdpbusd", "vpdpwssd"):
        assert any(instruction in line and register in line for line in lines.splitlines())
