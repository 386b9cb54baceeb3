"""Every kernel variant against NumPy. Those that this processor lacks run through SIMDe or QEMU."""

import os
import platform
import shutil
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from harness import ROOT, compile_library, compile_program

from dspark.convert import blocks
from dspark.convert.encodings import BY_NAME, Q8_0
from dspark.runtime.host.limits import processor_features

GGML = ROOT / "patches/overlay/ggml/src"
KERNELS = GGML / "ggml-cpu/dspark"
SOURCES = [
    ROOT / "tests/native/kernels.cpp",
    *(KERNELS / f"{n}.cpp" for n in ("product", "product-plain", "attention")),
]
INCLUDES = [f"-I{GGML}", f"-I{KERNELS}", f"-I{ROOT / 'tests/native'}"]
TYPES = ["w4", "w6", "q4_0", "q5_0", "q8_0"]
AVX2 = ["avx2", "fma", "f16c"]
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
FEATURES = {
    "plain": [],
    "avx2": AVX2,
    "avx-vnni": [*AVX2, "avx_vnni"],
    "avx512": AVX512,
    "avx512-vnni": [*AVX512, "avx512_vnni"],
    "neon-dotprod": ["asimddp"],
    "neon-i8mm": ["asimddp", "i8mm"],
    "avx2 on Haswell": AVX2,  # shows that nothing newer slipped in
}
SIMD_VARIANTS = list(FEATURES)[1:]
COMPILER = os.environ.get("CXX", "c++")
NEON = {"neon-dotprod": ("armv8.2-a+dotprod", "neoverse-n1"), "neon-i8mm": ("armv8.2-a+dotprod+i8mm", "max")}


def flags_for(features):
    return [f"-m{feature.replace('_', '')}" for feature in features]


def has_simde():
    probe = b"#include <simde/x86/avx512/dpbusd.h>\n"
    return not subprocess.run(
        [COMPILER, "-E", "-x", "c++", "-"], input=probe, capture_output=True, check=False
    ).returncode


def recipe(variant):
    """The command that compiles a variant, the one that runs it, and whether this machine can."""
    is_native = set(FEATURES[variant]) <= set(processor_features().split())
    if variant in NEON:
        architecture, processor = NEON[variant]
        flags = ["-O3", f"-march={architecture}"]
        if is_native or (platform.machine() == "arm64" and variant == "neon-dotprod"):
            return [COMPILER, *flags], [], True
        compiler, qemu = "aarch64-linux-gnu-g++", "qemu-aarch64"
        return [compiler, *flags, "-static"], [qemu, "-cpu", processor], shutil.which(compiler) and shutil.which(qemu)
    if variant == "avx2 on Haswell":
        if platform.machine() != "x86_64":
            pytest.skip("needs a compiler for x86")
        return [COMPILER, "-O3", *flags_for(AVX2)], ["qemu-x86_64", "-cpu", "Haswell"], shutil.which("qemu-x86_64")
    if is_native:
        return [COMPILER, "-O3", *flags_for(FEATURES[variant])], [], True
    emulated = [f"-DDSPARK_{part.upper()}" for part in ("avx512", "vnni") if part in variant]
    emulated.append('-DDSPARK_EMULATE="emulate.h"')
    return [COMPILER, "-O1", "-w", "-fno-strict-aliasing", *emulated], [], has_simde()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder, programs, runners = tmp_path_factory.mktemp("kernels"), {}, {}

    def load(variant):
        if variant not in runners:
            compiler, emulator, is_possible = recipe(variant)
            if not is_possible and not os.environ.get("CI"):
                pytest.skip(f"{variant} needs such a processor, or the packages that .ci/run installs")
            if (key := tuple(compiler)) not in programs:
                programs[key] = compile_program(folder / variant, [*compiler, "-std=c++17", *INCLUDES, *SOURCES])
            runner = subprocess.Popen([*emulator, programs[key]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            runners[variant] = stack.enter_context(runner)
            assert runner.stdout.readline().decode().strip() == variant.split()[0]
        return runners[variant]

    with ExitStack() as stack:
        yield load


def call(runner, name, numbers, arrays, shape):
    runner.stdin.write(f"{name} {' '.join(map(str, numbers))} ".encode())
    runner.stdin.writelines(b"%d %b" % (array.nbytes, array.tobytes()) for array in arrays)
    runner.stdin.flush()
    return np.frombuffer(runner.stdout.read(4 * np.prod(shape)), np.float32).reshape(shape)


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


CACHES = ["f16", "q8_0"]
ATTENTIONS = [(variant, cache) for variant in SIMD_VARIANTS for cache in CACHES]


def stored(rows, cache):
    """A row of NaN stands for an unused cell, and gets scales of NaN."""
    if cache == "f16":
        return rows.astype(np.float16)
    encoded = Q8_0.encode(np.nan_to_num(rows).astype(np.float32))
    encoded[np.isnan(rows[:, 0])] = 0xFF
    return encoded


def attend(runner, cache, queries, keys, values, visible, cells=(), n_parts=1):
    mask = np.where(visible, 0, -np.inf).astype(np.float16)
    arrays = (queries, stored(keys, cache), stored(values, cache), mask, np.int32(cells))
    return call(runner, "attend", (*queries.shape, n_parts, CACHES.index(cache)), arrays, queries.shape)


def attention_case(n_tokens, n_heads, head_size, n_keys):
    """Causal, with unused cells after the keys that hold NaN."""
    rng = np.random.default_rng(n_keys)
    queries = rng.normal(0, 3, (n_tokens, n_heads, head_size)).astype(np.float32)
    keys, values = rng.normal(size=(2, n_keys + 50, head_size))
    keys[n_keys:] = values[n_keys:] = np.nan
    return queries, keys, values, np.arange(n_keys + 50) <= np.arange(n_keys - n_tokens, n_keys)[:, None]


def assert_attention(runner, cache, queries, keys, values, visible, n_parts=1):
    """Rounding to 16-bit words may move a result by 0.3% of its length."""
    outputs = attend(runner, cache, queries, keys, values, visible, n_parts=n_parts)
    keys, values = (BY_NAME[cache].decode(stored(np.nan_to_num(x), cache).view(np.uint8)) for x in (keys, values))
    scores = np.where(visible[:, None], queries @ keys.T.astype(np.float64) * queries.shape[2] ** -0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = weights @ values / weights.sum(-1, keepdims=True)
    assert (np.linalg.norm(outputs - expected, axis=-1) <= 3e-3 * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize(("variant", "cache"), ATTENTIONS)
@pytest.mark.parametrize(
    "shape", [(1, 8, 128, 1), (8, 8, 128, 517), (3, 3, 64, 129), (30, 1, 64, 30), (2, 2, 256, 256), (5, 1, 96, 140)]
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
    queries, keys, values, visible = attention_case(6, 4, 64, 400)
    visible &= np.arange(450) % 2 == np.array([0, 0, 0, 1, 1, 0])[:, None]
    for n_parts in (1, 3):
        assert_attention(load(variant), cache, queries, keys, values, visible, n_parts)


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
    queries, keys, values, visible = attention_case(8, 8, 128, 388)  # the batch crosses the end of a span
    together = attend(load(variant), cache, queries, keys, values, visible)
    for token in range(8):
        own = slice(token, token + 1)
        alone = attend(load(variant), cache, queries[own], keys, values, visible[own], n_parts=token + 1)
        assert np.array_equal(alone[0], together[token])

    order = np.random.default_rng(0).permutation(len(keys))
    moved = attend(load(variant), cache, queries, keys[order], values[order], visible, np.argsort(order), 2)
    assert np.array_equal(moved, together)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs a compiler for x86")
@pytest.mark.parametrize(
    ("variant", "source", "instruction"),
    [
        ("avx-vnni", "product", "vpdpbusd"),
        ("avx512", "product", "vpmaddubsw"),
        ("avx512-vnni", "product", "vpdpbusd"),
        ("avx-vnni", "attention", "vpdpwssd"),
        ("avx512-vnni", "attention", "vpdpwssd"),
    ],
)
def test_variants_compile_to_their_own_instructions(tmp_path, variant, source, instruction):
    flags = [*INCLUDES, "-O1", "-Wall", "-Werror", "-Wno-maybe-uninitialized", "-Wno-uninitialized", "-S"]
    assembly = compile_library(tmp_path / "out.s", [KERNELS / f"{source}.cpp"], flags + flags_for(FEATURES[variant]))
    register = "%zmm" if "512" in variant else "%ymm"
    assert any(instruction in line and register in line for line in assembly.read_text().splitlines())
