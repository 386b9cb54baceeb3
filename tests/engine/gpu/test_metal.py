"""No operation of a round falls back from Metal to the CPU. Metal's own rules decide, on a stand-in device."""

import re

import pytest
from compiling import compile_library
from harness import ROOT

from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.models.store import portable_gguf

# By name, with the types of their first operands.
OPERATIONS = {
    "ADD": {"f32"},
    "DUP": {"f32"},
    "FLASH_ATTN_EXT": {"f32"},
    "GET_ROWS": {"f32", "q8_0"},
    "MUL": {"f32"},
    "MUL_MAT": {"q4_K", "q6_K"},
    "RMS_NORM": {"f32"},
    "ROPE": {"f32"},
    "SET_ROWS": {"f32"},
    "SWIGLU": {"f32"},
}


@pytest.fixture(scope="module")
def stand_in(engine, patched, tmp_path_factory):
    folder, ggml = tmp_path_factory.mktemp("metal"), patched / "ggml"
    metal = ggml / "src/ggml-metal"
    source = "".join((metal / name).read_text("utf-8") for name in ("ggml-metal-common.cpp", "ggml-metal-device.m"))
    names = r"fwht_supported_size|op_mul_mat\w*_use_(?:fwht|mm)|(?:device_)?supports_\w+"
    rules = re.findall(rf"^(?:static )?bool ggml_metal_(?:{names})\(.*?^}}$", source, re.MULTILINE | re.DOTALL)
    (folder / "metal-rules.inc").write_text("\n".join(rules), "utf-8")
    sources = [ROOT / "tests/native/metal_stand_in.cpp"]
    includes = [f"-I{each}" for each in (folder, metal, ggml / "src", ggml / "include")]
    return compile_library(folder / "metal.so", [*sources, f"-L{engine}", "-lggml-cpu", "-lggml-base"], includes)


@pytest.fixture
def rounds_on_metal(stand_in, engine, serve, tmp_path, monkeypatch):
    """Gives the devices that ran parts of the graphs, and Metal's operations."""
    monkeypatch.setenv("GGML_BACKEND_PATH", str(stand_in))
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")
    monkeypatch.setenv("STAND_IN_LOG", str(log := tmp_path / "operations"))

    def run(target, draft):
        with serve(
            target,
            draft,
            "--verbose",
            gpu=Gpu(Backend.metal, engine, "MTL0", "a stand-in", 8 << 30, False),
            draft_length="7",
        ) as server:
            assert server.complete(list(range(5, 45)), 24, temperature=1)["timings"]["draft_n"] > 0
        devices = set(re.findall(r"## SPLIT #\d+: (\w+)", server.log))
        operations = {}
        for line in log.read_text().splitlines():
            name, kind = line.split()
            operations.setdefault(name, set()).add(kind)
        return devices, operations

    return run


def test_a_round_of_portable_files_stays_on_metal(rounds_on_metal, small):
    assert rounds_on_metal(portable_gguf(small.target), portable_gguf(small.draft)) == ({"MTL0"}, OPERATIONS)


def test_an_operation_that_metal_lacks_would_show(rounds_on_metal, small, monkeypatch):
    """It has no attention over keys and values of different types."""
    monkeypatch.setenv("LLAMA_ARG_CACHE_TYPE_V", "q8_0")
    monkeypatch.setenv("LLAMA_ARG_FLASH_ATTN", "on")
    assert "CPU" in rounds_on_metal(portable_gguf(small.target), portable_gguf(small.draft))[0]
