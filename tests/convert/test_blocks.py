import re

import gguf
import numpy as np
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from dspark.convert import blocks
from dspark.convert.encodings import W4, W6
from dspark.convert.quantize.importance import Inputs
from dspark.convert.quantize.search import search
from dspark.convert.writer import FILE_TYPES


def random_weights(seed, bits, n_rows, n_blocks, group=128):
    rng = np.random.default_rng(seed)
    width = n_blocks * 256
    codes, zeros = (rng.integers(0, 2**bits, (n_rows, n), np.uint8) for n in (width, width // group))
    return blocks.Grouped(codes, zeros, rng.normal(0, 10.0 ** rng.integers(-6, 2), zeros.shape).astype(np.float16))


CASES = {"seed": st.integers(0, 2**32), "n_rows": st.integers(1, 5), "n_blocks": st.integers(1, 4)}


@given(bits=st.sampled_from([4, 6]), group=st.sampled_from([128, 256]), **CASES)
def test_packing_loses_nothing(seed, bits, n_rows, n_blocks, group):
    weights = random_weights(seed, bits, n_rows, n_blocks, group)
    assert np.array_equal(blocks.unpack(blocks.pack(weights, bits), bits).values(), weights.values())


@given(group=st.sampled_from([32, 64, 128]), **CASES)
def test_q5_0_holds_4_bit_weights_exactly(seed, n_rows, n_blocks, group):
    weights = random_weights(seed, 4, n_rows, n_blocks, group)
    assert np.array_equal(gguf.dequantize(blocks.pack_q5_0(weights), gguf.GGMLQuantizationType.Q5_0), weights.values())


def test_the_layout_is_the_documented_one():
    weights = random_weights(0, 6, 1, 1)
    (block,) = blocks.pack(weights, 6)
    for index, code in enumerate(weights.codes[0]):
        step, byte = index % 32 // 4, index // 32 * 4 + index % 4
        assert block[step // 2 * 32 + byte] >> (step % 2 * 4) & 15 == code & 15
        assert block[128 + step // 4 * 32 + byte] >> (step % 4 * 2) & 3 == code >> 4
    assert block[192:].tobytes() == weights.scales.tobytes() + weights.zeros.tobytes()


def test_w4_takes_at_most_4_25_bits():
    assert 8 * W4.block_bytes / W4.block <= 4.25


@pytest.mark.parametrize(("encoding", "limit"), [(W4, 0.1), (W6, 0.025)])
def test_quantizing_stays_close(encoding, limit):
    values = np.random.default_rng(0).normal(size=(64, 1024)).astype(np.float32)
    assert np.sqrt(np.mean((encoding.decode(encoding.encode(values)) - values) ** 2)) < limit


@pytest.mark.parametrize("constant", [0.0, 3.0, -3.0, 1e-12])
def test_quantizing_a_constant_group(constant):
    values = np.full((1, 256), constant, np.float32)
    np.testing.assert_allclose(W4.decode(W4.encode(values)), values, rtol=1e-3, atol=1e-7)


def test_python_and_c_agree_on_the_ids():
    series = "".join(patch.read_text() for patch in (ROOT / "patches/series").iterdir())
    ids = {name: int(value) for name, value in re.findall(r"^\+\s+(\w+_DSPARK_W\d) += (\d+)", series, re.MULTILINE)}
    assert ids == {"GGML_TYPE_DSPARK_W4": W4.type_id, "GGML_TYPE_DSPARK_W6": W6.type_id}
    hooks = (ROOT / "patches/overlay/src/dspark/hooks.h").read_text()
    assert f"FILE_TYPE_W4 = static_cast<llama_ftype>({FILE_TYPES['w4']});" in hooks


def output_error(rounded, values, samples):
    return np.mean(np.square(samples @ (rounded.values() - values).T))


@pytest.mark.parametrize("bits", [4, 6])
@pytest.mark.parametrize(("spread", "mean", "share"), [(0, 0, 0.99), (1, 0, 0.85), (0, 2, 0.4)])
def test_the_search_beats_rounding_to_nearest(bits, spread, mean, share):
    """On inputs that are all alike, that differ in size, and that are far from zero."""
    rng = np.random.default_rng(0)
    values = rng.standard_t(6, (128, 2048)).astype(np.float32)
    samples = rng.normal(rng.normal(0, mean, 2048), rng.lognormal(0, spread, 2048), (2000, 2048)).astype(np.float32)
    seen, unseen = np.split(samples, 2)
    found = search(values, Inputs.measured(np.square(seen).mean(0), seen.mean(0)), bits)
    assert output_error(found, values, unseen) < share * output_error(blocks.quantize(values, bits), values, unseen)


@given(bits=st.sampled_from([4, 6]), size=st.integers(-9, 3), shift=st.sampled_from([0, 5, -5]), **CASES)
def test_the_search_stays_close_whatever_the_inputs(seed, bits, size, shift, n_rows, n_blocks):
    rng, width = np.random.default_rng(seed), n_blocks * 256
    values = (rng.normal(shift, 1, (n_rows, width)) * 10.0**size).astype(np.float32)
    values[0, :128] = 0
    sizes = (rng.lognormal(0, 4, width) * rng.integers(0, 2, width)).astype(np.float32)
    found = search(values, Inputs.measured(sizes**2, sizes * rng.uniform(-1, 1, width).astype(np.float32)), bits)
    stored = blocks.unpack(blocks.pack(found, bits), bits).values()
    assert np.array_equal(stored, found.values())
    assert np.sqrt(np.mean(np.square(stored - values))) <= 0.3 * np.sqrt(np.mean(np.square(values))) + 2e-7
