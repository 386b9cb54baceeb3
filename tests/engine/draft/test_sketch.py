"""The sketch of a draft's output head: what it finds, and that the engine reads it as the converter means it."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from compiling import has_simde
from draft_log import DRAFTED, PROMPT
from harness import ROOT, compile_program, dspark

from dspark.convert import sketch
from dspark.convert.conversion import convert
from dspark.convert.weights import Weights
from dspark.runtime.host.limits import processor_features
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.store import portable_gguf

VOCABULARY = sketch.FEWEST_TOKENS + 5
"""Its last block is not full."""
IN_USE = "the head's sketch ranks highest"


class Matrix(Weights):
    def __init__(self, values):
        self.name, self.shape, self._values = "head", values.shape, values

    def values(self, rows):
        return self._values[rows]


def estimates(head, hidden):
    made = sketch.HeadSketch(Matrix(head))
    return sketch.estimate(made.blocks(0, -(-len(head) // sketch.BLOCK_TOKENS)), made.basis(), hidden)[:, : len(head)]


def test_every_token_can_lead():
    head = np.random.default_rng(0).standard_normal((VOCABULARY, 256), np.float32)
    tokens = [*range(0, VOCABULARY, 13), VOCABULARY - 1]
    assert estimates(head, head[tokens]).argmax(1).tolist() == tokens


def test_a_head_with_dead_rows_and_columns_gives_finite_estimates():
    head = np.random.default_rng(0).standard_normal((VOCABULARY, 128), np.float32)
    head[:, :20], head[5000:] = 0, 0
    assert np.isfinite(estimates(head, head[:4])).all()
    assert np.isfinite(estimates(head * 0, head[:4])).all()


@pytest.mark.parametrize("variant", ["avx2", "avx512vbmi", "neon"])
def test_the_engines_estimates_match_the_reference(tmp_path, variant):
    compiler, emulator = [os.environ.get("CXX", "c++")], []
    if variant != "neon" and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs a compiler for x86")
    if variant != "neon" and variant not in processor_features().split():
        compiler += ["-w", f"-I{ROOT}/tests/native/simde-intrinsics"]
        if not (os.environ.get("CI") or has_simde()):
            pytest.skip(f"needs a processor with {variant}, or the packages that .ci/run installs")
    if variant == "neon" and platform.machine() not in ("arm64", "aarch64"):
        compiler, emulator = ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]
        if not (os.environ.get("CI") or (shutil.which(compiler[0]) and shutil.which(emulator[0]))):
            pytest.skip("needs an Arm processor, or the packages that .ci/run installs")
    folder, program = ROOT / "patches/overlay/src", tmp_path / "sketch"
    sources = [folder / "dspark/draft/sketch.cpp", ROOT / "tests/native/sketch.cpp"]
    compile_program(program, [*compiler, "-std=c++17", "-O2", f"-I{folder}", *sources])

    rng, n_blocks = np.random.default_rng(0), 11
    for width, n_rows in ((256, 7), (144, 5), (128, 2)):
        head = rng.standard_normal((n_blocks * sketch.BLOCK_TOKENS, width), np.float32)
        hidden, made = rng.standard_normal((n_rows, width), np.float32), sketch.HeadSketch(Matrix(head))
        header = np.array([width, n_blocks, n_rows, variant == "avx512vbmi"], np.int32)
        sent = b"".join(part.tobytes() for part in (header, made.basis(), made.blocks(0, n_blocks), hidden))
        scores = subprocess.run([*emulator, program], input=sent, capture_output=True, check=True).stdout
        expected = estimates(head, hidden)
        # An entry on the edge between two steps may round the other way.
        np.testing.assert_allclose(
            np.frombuffer(scores, "f4").reshape(n_rows, -1), expected, atol=0.02 * expected.std()
        )


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A tiny pair with enough tokens for a sketch."""
    root = tmp_path_factory.mktemp("wide")
    tiny.write_awq(root / "awq", vocab_size=VOCABULARY)
    tiny.write_draft(root / "dspark", vocab_size=VOCABULARY, draft_vocab_size=VOCABULARY)
    convert(root / "awq", root / "target.gguf")
    for file_type in ("w4", "q8_0"):
        convert(root / "dspark", root / f"{file_type}.gguf", file_type, target=root / "awq")
    return root


def sketch_and_version(path):
    header = read_header(path)
    return any("sketch" in name for name in header.tensors), header.fields["dspark.format_version"]


def test_a_draft_that_stock_loads_has_no_sketch(wide):
    assert sketch_and_version(wide / "w4.gguf") == (True, 2)
    assert sketch_and_version(wide / "q8_0.gguf") == sketch_and_version(wide / "target.gguf") == (False, 1)
    assert sketch_and_version(portable_gguf(wide / "w4.gguf")) == (False, 1)


@pytest.mark.parametrize(
    ("source", "file_type", "expected"),
    [("dspark", "w4", (True, 2)), ("w4.gguf", "w4", (True, 2)), ("w4.gguf", "q8_0", (False, 1))],
)
def test_quantizing_gives_a_sketch_as_converting_does(engine, wide, tmp_path, source, file_type, expected):
    dspark("quantize", wide / source, "--type", file_type, "--target", wide / "awq", "-o", tmp_path / "out.gguf")
    assert sketch_and_version(tmp_path / "out.gguf") == expected


def test_requests_at_once_each_get_their_own_candidates(serve, wide):
    def drafted(server):
        return {(position, token) for position, token, *_ in DRAFTED.findall(server.log)}

    prompts = [PROMPT[:length] for length in (20, 50, 80)]
    with serve(wide / "target.gguf", wide / "w4.gguf", "--verbose", draft_length="3", parallel=4, threads=3) as server:
        assert IN_USE in server.log
        for prompt in prompts:
            server.complete(prompt, 24, ignore_eos=True)
        alone = drafted(server)
    with (
        serve(wide / "target.gguf", wide / "w4.gguf", "--verbose", draft_length="3", parallel=4, threads=1) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        # With a slot left out between them, the draft's batch runs in two parts.
        replies = [
            pool.submit(server.complete, prompt, 24, ignore_eos=True, id_slot=slot)
            for prompt, slot in zip(prompts, (3, 0, 1), strict=True)
        ]
        assert all(reply.result()["tokens"] for reply in replies)
        assert len(drafted(server) & alone) > 0.9 * len(alone) > 50


def test_the_demos_draft_is_accepted_as_with_the_whole_head(serve, demo):
    def accepted(candidates):
        with serve(demo.target, demo.draft, "--verbose", "--draft-candidates", candidates, draft_length="1") as server:
            timings = server.chat("Write a Python function that tests whether a number is prime.", 80)["timings"]
            assert (IN_USE in server.log) == bool(candidates)
        return timings["draft_n_accepted"]

    assert accepted(1024) >= 0.9 * accepted(0) > 10
