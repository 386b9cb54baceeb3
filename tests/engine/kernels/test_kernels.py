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
# Where a block of each of llama.cpp's types has its F16 scales.
SCALES_AT = {"q4_0": [0], "q5_0": [0], "q8_0": [0], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "iq4_xs": [0]}
SCALES_AT |= {"iq4_nl": [0], "q4_1": [0, 2], "q5_1": [0, 2]}
TYPES = ["w4", "w6", *SCALES_AT]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with variants_of(SOURCES, tmp_path_factory.mktemp("kernels")) as load:
        yield load


def multiply(runner, kind, rows, inputs, split=0):
    numbers = (TYPES.index(kind), inputs.shape[1], len(rows), split)
    return call(runner, "multiply", numbers, (rows, inputs), (len(inputs), len(rows)))


def rounded_to_8_bits(inputs, interleaved):
    """The 32 values that share a scale are adjacent, or else 8 from each quarter of 128."""
    runs, axes = (inputs.reshape(-1, 4, 4, 8), (1, 3)) if interleaved else (inputs.reshape(-1, 32), 1)
    top = np.abs(runs).max(axes, keepdims=True)
    codes = np.rint(runs * (np.float32(127) / np.maximum(top, np.float32(1e-30))))
    return (codes.astype(np.float64) * top / 127).reshape(inputs.shape)


def assert_product(load, variant, kind, rows, inputs):
    weights = BY_NAME[kind].decode(rows).astype(np.float64)
    rounded = rounded_to_8_bits(inputs, kind[0] == "w" and variant.split()[0] not in ("plain", "avx2"))
    error = np.abs(multiply(load(variant), kind, rows, inputs) - rounded @ weights.T)
    # Zero points are taken out separately, so even a weight of 0 adds the rounding error of its row's largest.
    assert (error <= 1e-6 * np.outer(np.abs(rounded).sum(1), np.abs(weights).max(1))).all()


def with_scales(kind, block_bytes, scales):
    for at, scale in zip(SCALES_AT[kind], scales, strict=False):
        block_bytes[..., at : at + 2] = np.float16(scale)[..., None].view(np.uint8)
    return block_bytes.reshape(len(block_bytes), -1)


def random_rows(rng, kind, n_rows, width):
    """Blocks of llama.cpp's types get any bits at all, with scales of either sign, of which some are subnormal."""
    encoding = BY_NAME[kind]
    if encoding.bits:
        return encoding.encode(rng.normal(rng.normal(0, 0.5, (n_rows, 1)), 1, (n_rows, width)).astype(np.float32))
    shape = (n_rows, width // encoding.block)
    block_bytes = rng.integers(0, 256, (*shape, encoding.block_bytes), np.uint8)
    return with_scales(kind, block_bytes, rng.normal(0, 1e-3, (2, *shape)))


PRODUCTS = [(variant, kind) for variant in FEATURES for kind in (TYPES if FEATURES[variant] else TYPES[:2])]


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_products_match_numpy(load, variant, kind):
    rng = np.random.default_rng(0)
    uneven = 768 if BY_NAME[kind].block == 256 else 576
    for n_rows, width, n_tokens in [(1, 256, 1), (17, 6144, 9), (2, 17152, 2), (81, uneven, 35), (32, 256, 300)]:
        inputs = (rng.normal(size=(n_tokens, width)) * rng.lognormal(0, 2, width)).astype(np.float32)
        inputs[0, 128:256] = 0
        assert_product(load, variant, kind, random_rows(rng, kind, n_rows, width), inputs)


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_the_largest_products_do_not_overflow(load, variant, kind):
    encoding = BY_NAME[kind]
    if encoding.bits:
        top = 2**encoding.bits - 1
        codes, zeros = np.uint8([[top], [0]]).repeat(512, 1), np.uint8([[0], [top]]).repeat(4, 1)
        rows = blocks.pack(blocks.Grouped(codes, zeros, np.ones((2, 4), np.float16)), encoding.bits)
    else:
        patterns = np.uint8([0x7F, 0x80, 0xFF, 0])[:, None, None]
        block_bytes = patterns.repeat(512 // encoding.block, 1).repeat(encoding.block_bytes, 2)
        rows = with_scales(kind, block_bytes, np.ones((2, 1, 1)))
    assert_product(load, variant, kind, rows, np.float32([[1], [-1]]).repeat(512, 1))


@pytest.mark.parametrize(("variant", "kind"), PRODUCTS)
def test_products_do_not_depend_on_the_batch_or_the_threads(load, variant, kind):
    rng = np.random.default_rng(1)
    rows, inputs = random_rows(rng, kind, 49, 768), rng.normal(size=(75, 768)).astype(np.float32)
    together = multiply(load(variant), kind, rows, inputs)  # enough tokens for the weights to be unpacked first
    for size in range(1, 10):
        part = slice(size, 2 * size)
        assert np.array_equal(multiply(load(variant), kind, rows, inputs[part], 16), together[part])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("variant", "instruction"), [("avx-vnni", "vpdpbusd"), ("avx512", "vpmaddubsw"), ("avx512-vnni", "vpdpbusd")]
)
def test_variants_compile_to_their_own_instructions(tmp_path, variant, instruction):
    source = tmp_path / "one.cpp"
    source.write_text('#include "product/kernel.h"\nauto loop = dspark::lanes::w4_kernel::stream_panel<2>;\n')
    flags = [*INCLUDES, "-O1", "-Wall", "-Werror", "-S", *flags_for(FEATURES[variant])]
    assembly = compile_library(tmp_path / "out.s", [source], flags)
    register = "%zmm" if "512" in variant else "%ymm"
    assert any(instruction in line and register in line for line in assembly.read_text().splitlines())
