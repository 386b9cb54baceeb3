"""Every GPU kernel against the CPU: on Vulkan with and without integer dot products, and as CUDA and HIP compile it."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import ggml_graphs
import numpy as np
import pytest
from harness import ROOT, compile_library

from dspark.convert import blocks
from dspark.convert.encodings import BY_NAME, Q8_0

TOKENS = [*range(1, 10), 16, 17, 63]
SMALL_BATCH, PROMPT_BATCH = 16, 64
CACHES = ["f16", "q8_0"]
EMULATED_RANGE = 4 << 20
VARIANTS = {
    "floats": {"GGML_VK_DISABLE_INTEGER_DOT_PRODUCT": "1"},
    "integer dot": {"GGML_VK_FORCE_INTEGER_DOT_PRODUCT": "1"},
}


@contextmanager
def worker(*arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, ggml_graphs.start, arguments) as pool:
        yield lambda function, *values: pool.submit(function, *values).result()


@pytest.fixture(scope="module")
def cpu(engine):
    with worker(engine, "CPU", {}) as run:
        yield run


@pytest.fixture(scope="module", params=["emulated", *VARIANTS])
def device(request, engine, patched, tmp_path_factory):
    if request.param == "emulated":
        ours = patched / "ggml/src"
        flags = ["-O1", f"-I{ours}", f"-I{patched}/ggml/include"]
        sources = [
            ROOT / "tests/native/gpu_emulator.cpp",
            ours / "dspark-gpu/launch.cpp",
            *engine.glob("libggml-base.*"),
        ]
        library = compile_library(tmp_path_factory.mktemp("emulator") / "emulator.so", sources, flags)
        arguments = (engine, "CPU", {}, library, EMULATED_RANGE)
    else:
        gpu = request.getfixturevalue("gpu")
        if gpu.backend != "vulkan" and request.param == "floats":
            pytest.skip("only Vulkan has this variant")
        arguments = (gpu.engine, gpu.device, VARIANTS[request.param])
    with worker(*arguments) as run:
        yield SimpleNamespace(run=run, variant=request.param, is_vulkan=arguments[1].startswith("Vulkan"))


def random_rows(kind, n_rows, width, seed=0):
    rng = np.random.default_rng(seed)
    # Groups with their own size and offset, so that a scale or zero from the wrong one shows.
    spread, centre = rng.uniform(0.2, 2, (2, n_rows, width // 32, 1))
    values = rng.normal(centre - 1, spread, (n_rows, width // 32, 32)).reshape(n_rows, width)
    return BY_NAME[kind].encode(values.astype(np.float32))


def random_inputs(n_tokens, width):
    rng = np.random.default_rng(1)
    inputs = rng.normal(0.3, 1, (n_tokens, width)) * rng.uniform(0.1, 3, (n_tokens, width // 32)).repeat(32, 1)
    inputs[:, 32:64] = 0
    return inputs.astype(np.float32)


def product_on(cpu, kind, rows, inputs):
    """With the same weights as Q8_0, for which every CPU rounds 32 neighbouring inputs together, as a GPU does."""
    if bits := BY_NAME[kind].bits:
        kind, rows = "q8_0", blocks.pack_q8_0(blocks.unpack(rows, bits))
    return cpu(ggml_graphs.product, kind, rows, inputs)


def assert_close(actual, expected):
    """An input that lies between two 8-bit codes may round either way, which moves a sum by less than this."""
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).mean(), equal_nan=False)


def assert_near(actual, expected):
    """Stock's products round inputs in their own way or not at all, and may sum in F16."""
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "n_rows", "width"),
    [("w4", 67, 2048), ("w4", 13, 6144), ("w4", 1, 10240), ("w4", 5, 768), ("w6", 131, 2048), ("w6", 3, 256)],
)
def test_products_match_the_cpu(device, cpu, kind, n_rows, width):
    rows, inputs = random_rows(kind, n_rows, width), random_inputs(max(TOKENS), width)
    expected = product_on(cpu, kind, rows, inputs)
    for n_tokens in TOKENS:
        assert_close(device.run(ggml_graphs.product, kind, rows, inputs[:n_tokens]), expected[:n_tokens])


@pytest.mark.parametrize("kind", ["w4", "w6", "q4_0", "q5_0", "q8_0"])
def test_a_small_batch_gives_each_token_the_bits_that_it_gets_alone(device, cpu, kind):
    width = 2048 if BY_NAME[kind].bits else 576
    rows, inputs = random_rows(kind, 21, width), random_inputs(SMALL_BATCH, width)
    alone = np.concatenate([device.run(ggml_graphs.product, kind, rows, token[None]) for token in inputs])
    assert_close(alone, product_on(cpu, kind, rows, inputs))
    for n_tokens in (2, 7, 8, 9, SMALL_BATCH):
        assert (device.run(ggml_graphs.product, kind, rows, inputs[:n_tokens]) == alone[:n_tokens]).all()


@pytest.mark.parametrize(("kind", "n_rows", "width"), [("w4", 67, 2048), ("w4", 128, 768), ("w6", 9, 256)])
def test_a_prompt_gets_stocks_product_of_the_same_weights(device, cpu, kind, n_rows, width):
    rows = random_rows(kind, n_rows, width)
    copy = blocks.pack_q8_0(blocks.unpack(rows, BY_NAME[kind].bits))
    for n_tokens in (PROMPT_BATCH, 70):
        inputs = random_inputs(n_tokens, width)
        actual, expected = (run(ggml_graphs.product, kind, rows, inputs) for run in (device.run, cpu))
        assert (actual == device.run(ggml_graphs.product, "q8_0", copy, inputs, None, 0)).all()
        assert_near(actual, expected)


def test_a_prompt_whose_weights_are_not_all_copied_at_once(gpu, cpu):
    """Vulkan copies 128 MiB ahead, which is three of these."""
    matrices = [np.tile(random_rows("w4", 64, 2048, seed), (320, 1)) for seed in range(4)]
    arguments = (matrices, [0, 1, 2, 3, 3], random_inputs(PROMPT_BATCH, 2048))
    with worker(gpu.engine, gpu.device, VARIANTS["integer dot"]) as run:
        assert_near(run(ggml_graphs.sum_of_products, *arguments), cpu(ggml_graphs.sum_of_products, *arguments))


@pytest.mark.parametrize(
    ("n_tokens", "steps"),
    [
        (1, "quantize matvec matvec quantize matvec"),
        (8, "quantize matvec matvec quantize matvec"),
        (20, "RMS_NORM MUL quantize matmul matmul SWIGLU quantize matmul ADD"),
        (64, "RMS_NORM MUL expand MUL_MAT expand MUL_MAT SWIGLU expand MUL_MAT ADD"),
    ],
)
def test_a_block_rounds_each_input_once_and_fuses_its_small_steps(device, cpu, n_tokens, steps):
    matrices = [random_rows("w4", *shape, seed) for seed, shape in enumerate([(512, 256), (512, 256), (256, 512)])]
    matrices = [np.linspace(0.02, 0.1, 256, dtype=np.float32), *matrices]
    inputs = random_inputs(n_tokens, 256)
    actual = device.run(ggml_graphs.feed_forward, *matrices, inputs)
    if device.variant == "emulated":
        assert [name for name, _ in device.run(ggml_graphs.steps)] == steps.split()
    assert_near(actual, cpu(ggml_graphs.feed_forward, *matrices, inputs))
    if n_tokens <= SMALL_BATCH:
        assert (actual[-1:] == device.run(ggml_graphs.feed_forward, *matrices, inputs[-1:])).all()


@pytest.mark.parametrize("width", [576, 2048, 2304])
def test_a_norm_and_a_swiglu_match_numpy(device, width):
    inputs = random_inputs(SMALL_BATCH, width)
    others, weights = inputs[::-1], np.linspace(-1, 2, width, dtype=np.float32)
    normed = inputs / np.sqrt(np.square(inputs, dtype=float).mean(-1, keepdims=True) + ggml_graphs.EPSILON)
    plain, weighted = (device.run(ggml_graphs.norm, inputs, given) for given in (None, weights))
    np.testing.assert_allclose(plain, normed, rtol=1e-5)
    assert (weighted == plain * weights).all(), "a backend may fuse the weights in one graph and not in another"
    assert (weighted[-1:] == device.run(ggml_graphs.norm, inputs[-1:], weights)).all()
    gated = inputs / (1 + np.exp(-inputs.astype(float))) * others
    np.testing.assert_allclose(device.run(ggml_graphs.swiglu, inputs, others), gated, rtol=1e-5)


@pytest.mark.parametrize("n_tokens", [1, 8])
@pytest.mark.parametrize(
    ("source", "steps"), [("norm", "quantize matvec"), ("swiglu", "quantize matvec"), ("attend", "attend merge matvec")]
)
def test_a_kernel_rounds_its_result_for_the_next_product_as_if_apart(device, n_tokens, source, steps):
    rows, inputs = random_rows("w4", 9, 2304), random_inputs(n_tokens, 2304)
    operands = {
        "norm": (inputs, inputs[0]),
        "swiglu": (inputs, inputs[::-1]),
        "attend": attention_case("f16", 1, n_tokens, 36, 4, 64, 128, 90),
    }[source]
    together = device.run(getattr(ggml_graphs, source), *operands, rows)
    if device.variant == "emulated":
        assert [name for name, _ in device.run(ggml_graphs.steps) if name.islower()] == steps.split()
    between = device.run(getattr(ggml_graphs, source), *operands).reshape(inputs.shape)
    assert (together == device.run(ggml_graphs.product, "w4", rows, between)).all()


@pytest.mark.parametrize("n_tokens", [1, 8, 20, 64])
def test_a_residual_is_added_as_if_apart(device, n_tokens):
    rows, inputs = random_rows("w4", 64, 512), random_inputs(n_tokens, 512)
    residual = random_inputs(n_tokens, 64)
    apart = device.run(ggml_graphs.product, "w4", rows, inputs) + residual
    assert (device.run(ggml_graphs.product, "w4", rows, inputs, residual) == apart).all()


@pytest.mark.parametrize("kind", ["w4", "w6"])
@pytest.mark.parametrize("width", [256, 2048])
def test_rows_are_exact(device, kind, width):
    rows, ids = random_rows(kind, 77, width), np.array([76, 0, 5, 5, 31], np.int32)
    expected = BY_NAME[kind].decode(rows)
    assert (device.run(ggml_graphs.dequantize, kind, rows) == expected).all()
    assert (device.run(ggml_graphs.look_up, kind, rows, ids) == expected[ids]).all()


@pytest.mark.parametrize("kind", ["w6", "q8_0"])
def test_a_matrix_that_is_too_large_for_one_buffer(device, cpu, kind):
    """MiniCPM5's head is 207 MB and its embedding 284 MB, and Vulkan promises to bind only 128 MiB."""
    n_rows = 5301 if device.variant == "emulated" else 130560
    rows = np.resize(random_rows(kind, 997, 2048), (n_rows, BY_NAME[kind].row_bytes(2048)))
    inputs, ids = random_inputs(2, 2048), np.arange(n_rows - 1, 0, -n_rows // 9, dtype=np.int32)
    assert_close(device.run(ggml_graphs.product, kind, rows, inputs), product_on(cpu, kind, rows, inputs))
    assert (device.run(ggml_graphs.look_up, kind, rows, ids) == BY_NAME[kind].decode(rows[ids])).all()


@pytest.mark.parametrize("kind", ["w6", "q8_0"])
def test_logits_that_are_too_large_for_one_buffer(device, cpu, kind):
    """llama.cpp leaves the head on the CPU unless the device would take 512 tokens of it at once."""
    n_rows, n_tokens = 15501 if device.variant == "emulated" else 500001, 70
    rows, inputs = (
        np.resize(random_rows(kind, 997, 256), (n_rows, BY_NAME[kind].row_bytes(256))),
        random_inputs(n_tokens, 256),
    )
    assert_close(device.run(ggml_graphs.product, kind, rows, inputs), product_on(cpu, kind, rows, inputs))


def test_the_variant_is_the_one_that_ran(device):
    for n_tokens in (1, 20):
        device.run(ggml_graphs.product, "w4", random_rows("w4", 4, 256), random_inputs(n_tokens, 256))
    suffix, log = "_dot" * (device.variant == "integer dot"), device.run(ggml_graphs.log)
    for kernel in ("quantize", "matvec", "matmul"):
        assert (f"compiling dspark_{kernel}{suffix} for" in log) == device.is_vulkan


def attention_case(cache, n_streams, n_tokens, n_heads, n_kv_heads, size, n_cells, depth):
    rng = np.random.default_rng(2)
    queries = rng.normal(0, 2, (n_streams, n_tokens, n_heads, size)).astype(np.float32)
    keys, values = rng.normal(0, 1, (2, n_streams, n_cells, n_kv_heads, size)).astype(np.float16)
    if cache == "q8_0":
        keys, values = (Q8_0.encode(part.astype(np.float32)) for part in (keys, values))
    is_seen = np.arange(n_cells) <= depth + np.arange(n_tokens)[:, None]
    is_seen = is_seen & (rng.random((n_streams, 1, n_cells)) < 0.9)
    is_seen[..., 128:256] = False  # another request's cells
    return queries, keys, values, np.where(is_seen, 0, -np.inf).astype(np.float16), size**-0.5


ATTENTION_SHAPES = [
    (1, 8, 16, 2, 128, 512, 380),
    (1, 16, 9, 3, 64, 256, 20),
    (2, 7, 4, 2, 128, 512, 300),
    (1, 1, 2, 2, 96, 300, 299),
    (1, 13, 12, 1, 32, 130, 100),
    (1, 8, 8, 1, 32, 17000, 16900),
]


@pytest.mark.parametrize(
    ("cache", "shape"), [*itertools.product(CACHES, ATTENTION_SHAPES), ("f16", (1, 3, 4, 2, 40, 128, 90))], ids=str
)
def test_attention_matches_numpy(device, cache, shape):
    queries, keys, values, mask, scale = case = attention_case(cache, *shape)
    if cache == "q8_0":
        keys, values = map(Q8_0.decode, (keys, values))
    keys, values = (part.astype(float).repeat(shape[2] // shape[3], axis=2) for part in (keys, values))
    weights = np.exp(np.einsum("sthd,schd->sthc", queries, keys) * scale + mask[:, :, None])
    expected = np.einsum("sthc,schd->sthd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(device.run(ggml_graphs.attend, *case), expected, atol=2e-5)


@pytest.mark.parametrize("cache", CACHES)
def test_attention_gives_each_token_the_bits_that_it_gets_alone(device, cache):
    """llama.cpp pads the cache to 256 cells, so a batch that crosses that line sees a longer one."""
    queries, keys, values, mask, scale = attention_case(cache, 1, SMALL_BATCH, 16, 2, 128, 768, 508)
    together = device.run(ggml_graphs.attend, queries, keys, values, mask, scale)
    for first, end in ((0, 1), (3, 4), (4, 5), (15, 16), (1, 4), (2, 7), (0, 8), (5, 14)):
        own, cells = slice(first, end), slice(512 if end <= 4 else 768)
        parts = (queries[:, own], keys[:, cells], values[:, cells], mask[:, own, cells])
        assert (device.run(ggml_graphs.attend, *parts, scale) == together[:, own]).all()


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize("n_tokens", [1, 8])
def test_one_workgroup_reads_a_span_for_every_token(device, n_tokens):
    device.run(ggml_graphs.attend, *attention_case("f16", 1, n_tokens, 16, 2, 128, 384, 300))
    assert dict(device.run(ggml_graphs.steps))["attend"] == 2 * 384 // 128


def exponential_noise(key, n_vocab):
    """common/dspark/sampling/noise.h"""
    x = key + np.uint64(0x9E3779B97F4A7C15) * np.arange(1, n_vocab + 1, dtype=np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    return -np.log1p(-((x >> np.uint64(12)) + 0.5) * 2.0**-52)


def reference_pick(scores, key, temperature, top_k, top_p, min_p):
    if temperature > 0:
        order = np.argsort(-scores)[: top_k or None]
        weights = np.exp(scores[order] - scores.max())
        kept = order[(weights.cumsum() - weights < top_p * weights.sum()) & (weights >= min_p)]
        noisy = scores / temperature - np.log(exponential_noise(key, len(scores)))
        scores = np.where(np.isin(np.arange(len(scores)), kept), noisy, -np.inf)
    others = np.delete(scores, scores.argmax()) - scores.max()
    return scores.argmax(), -np.log(np.exp(others[others > -12]).sum() + 1e-9)


@pytest.mark.parametrize(("n_vocab", "n_rows"), [(320, 7), (130560, 3)])
def test_the_markov_chain_matches_numpy(device, n_vocab, n_rows):
    settings = [(0, 0, 1, 0), (1, 0, 0.95, 0), (1.5, 20, 0.9, 0), (2, 0, 1, 0.05), (0.7, 0, 1, 0)]
    rng, width, rank, n_tokens = np.random.default_rng(3), 256, 64, len(settings) * n_rows
    # As in a real model, a few tokens stand out of a flat tail.
    logits = rng.normal(-30, 1, (n_tokens, n_vocab)).astype(np.float32)
    for row in logits:
        row[rng.choice(n_vocab, 60, replace=False)] = rng.normal(0, 1.5, 60)
    logits[:, 7], logits[0, -1] = np.nan, 20
    hidden, confidence = (rng.normal(size=shape).astype(np.float32) for shape in ((n_tokens, width), width + rank))
    markov = [Q8_0.encode(rng.normal(0, 0.4, (n_vocab, rank)).astype(np.float32)) for _ in range(2)]
    anchors = rng.integers(0, n_vocab, len(settings), np.int32)
    keys = rng.integers(0, 2**64, n_tokens, np.uint64)
    draws = np.array([(key, *settings[row // n_rows]) for row, key in enumerate(keys)], "u8,f4,i4,f4,f4")
    draws = draws.view(np.int32).reshape(n_tokens, -1)

    markov_in, markov_out = map(Q8_0.decode, markov)
    expected = []
    for row in range(n_tokens):
        state = markov_in[expected[-1][0] if row % n_rows else anchors[row // n_rows]]
        scores = np.nan_to_num(logits[row].astype(float), nan=-np.inf) + markov_out @ state
        with np.errstate(over="ignore"):
            picked = reference_pick(scores, keys[row], *settings[row // n_rows])
        expected.append((*picked, confidence @ np.concatenate([hidden[row], state])))

    picks = device.run(ggml_graphs.chain, logits, hidden, *markov, confidence, anchors, draws)
    np.testing.assert_allclose(picks, expected, atol=0.02, rtol=0)
    without = device.run(ggml_graphs.chain, logits, hidden, *markov, None, anchors, draws)
    assert (without[:, :2] == picks[:, :2]).all()
    assert not without[:, 2].any()


def test_a_row_without_a_finite_logit_picks_no_token(device):
    markov, zeros = Q8_0.encode(np.ones((320, 32), np.float32)), np.zeros((2, 6), np.int32)
    logits, hidden = np.full((2, 320), np.nan, np.float32), np.zeros((2, 64), np.float32)
    assert (device.run(ggml_graphs.chain, logits, hidden, markov, markov, None, zeros[0, :1], zeros)[:, 0] == -1).all()
