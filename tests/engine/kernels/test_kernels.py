"""Every variant of the products against NumPy."""

import platform

import numpy as np
import pytest
from harness import ROOT, compile_library
from kernel_variants import FEATURES, INCLUDES, KERNELS, call, flags_for, variants_of

from dspark.convert import blocks
from dspark.convert.encodings import BY_NAME

SOURCES = [
    ROOT / "tests/native/kernels.cpp",
    *(KERNELS / f"{n}.cpp" for n in ("product", "product-plain")),
]
TYPES = ["w4", "w6", "q4_0", "q5_0", "q8_0"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with variants_of(SOURCES, tmp_path_factory.mktemp("kernels")) as load:
        yield load


def multiply(runner, kind, rows, inputs, split=0):
    numbers = (TYPES.index(kind), inputs.shape[1], len(rows), split)
    return call(runner, "multiply", numbers, (rows, inputs), (len(inputs), len(rows)))


def rounded_to_8_bits(inputs):
    runs = inputs.reshape(-1, 32)
    top = np.abs(runs).max(1, keepdims=True)
    codes = np.rint(runs * (np.float32(127) / np.maximum(top, np.float32(1e-30))))
    return (codes.astype(np.float64) * top / 127).reshape(inputs.shape)


def assert_product(runner, kind, rows, inputs):
    weights, rounded = BY_NAME[kind].decode(rows).astype(np.float64), rounded_to_8_bits(inputs)
    error = np.abs(multiply(runner, kind, rows, inputs) - rounded @ weights.T)
    # Zero points are taken out separately, so even a weight of 0 adds the rounding error of its row's largest.
    assert (error <= 5e-7 * np.outer(np.abs(rounded).sum(1), np.abs(weights).max(1))).all()


def random_rows(rng, kind, n_rows, width):
    return BY_NAME[kind].encode(rng.normal(rng.normal(0, 0.5, (n_rows, 1)), 1, (n_rows, width)).astype(np.float32))


PRODUCTS = [(variant, kind) for variant in FEATURES for kind in (TYPES if FEATURES[variant] else TYPES[:2])]


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_products_match_numpy(load, variant, kind):
    rng = np.random.default_rng(0)
    for n_rows, width in [(1, 256), (37, 2048), (16, 6144), (3, 17152), (81, 512 if kind[0] == "w" else 576)]:
        rows = random_rows(rng, kind, n_rows, width)
        for n_tokens in [*range(1, 10), 35]:
            inputs = (rng.normal(size=(n_tokens, width)) * rng.lognormal(0, 2, width)).astype(np.float32)
            inputs[0, 32:64] = 0
            assert_product(load(variant), kind, rows, inputs)


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_the_largest_products_do_not_overflow(load, variant, kind):
    encoding = BY_NAME[kind]
    if encoding.bits:
        top = 2**encoding.bits - 1
        codes, zeros = np.uint8([[top], [0]]).repeat(512, 1), np.uint8([[0], [top]]).repeat(4, 1)
        rows = blocks.pack(blocks.Grouped(codes, zeros, np.ones((2, 4), np.float16)), encoding.bits)
    else:
        rows = np.uint8([0x7F, 0x80, 0xFF, 0])[:, None, None].repeat(16, 1).repeat(encoding.block_bytes, 2)
        rows[..., :2] = np.float16([1]).view(np.uint8)
        rows = rows.reshape(4, -1)
    assert_product(load(variant), kind, rows, np.float32([[1], [-1]]).repeat(512, 1))


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_products_do_not_depend_on_the_batch_or_the_threads(load, variant, kind):
    rng = np.random.default_rng(1)
    rows, inputs = random_rows(rng, kind, 85, 1024), rng.normal(size=(19, 1024)).astype(np.float32)
    together = multiply(load(variant), kind, rows, inputs)
    for size in range(1, 10):
        assert np.array_equal(
            multiply(load(variant), kind, rows, inputs[size : 2 * size], 48), together[size : 2 * size]
        )


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("variant", "source", "instruction"),
    [
        ("avx-vnni", "product", "vpdpbusd"),
        ("avx512", "product", "vpmaddubsw"),
        ("avx512-vnni", "product", "vpdpbusd"),
    ],
)
def test_variants_compile_to_their_own_instructions(tmp_path, variant, source, instruction):
    flags = [*INCLUDES, "-O1", "-Wall", "-Werror", "-Wno-maybe-uninitialized", "-Wno-uninitialized", "-S"]
    assembly = compile_library(tmp_path / "out.s", [KERNELS / f"{source}.cpp"], flags + flags_for(FEATURES[variant]))
    register = "%zmm" if "512" in variant else "%ymm"
    assert any(instruction in line and register in line for line in assembly.read_text().splitlines())
