"""Most of the engine is compiled with little optimisation, to save users' time. The hot files must not be."""

import json
import re
from pathlib import Path

import pytest

from dspark.runtime.engine.build import PATCHED_FLAGS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.toolchain import compiler_flags
from dspark.runtime.progress import SILENT

# The least level of each file that runs for every token, or walks the vocabulary at every start.
HOT_FILES = {
    "-O3": [
        "ggml/src/*.c",
        "ggml/src/ggml-backend.cpp",
        "ggml/src/ggml-dspark*.cpp",
        "ggml/src/ggml-cpu/ggml-cpu.c",
        "ggml/src/ggml-cpu/ops.cpp",
        "ggml/src/ggml-cpu/dspark/*.cpp",
        "src/llama-sampler.cpp",
        "src/dspark/draft/sketch.cpp",
        "src/dspark/draft/shortlist.cpp",
        "common/sampling.cpp",
        "common/dspark/sampling/sampler.cpp",
        "common/dspark/draft/markov-chain.cpp",
    ],
    "-O2": [
        "src/dspark/grammar/automaton.cpp",
        "src/dspark/grammar/grammar-sampler.cpp",
        "src/dspark/tokenizer/*.cpp",
        "src/llama-batch.cpp",
        "src/llama-context.cpp",
        "src/llama-graph.cpp",
        "src/llama-kv-cache.cpp",
        "src/llama-vocab.cpp",
    ],
    "-O1": [
        "src/unicode.cpp",
        "common/speculative.cpp",
        "common/peg-parser.cpp",
        "common/dspark/draft/block-drafter.cpp",
        "common/dspark/schedule/scheduler.cpp",
        "tools/server/server-context.cpp",
        "tools/server/server-task.cpp",
    ],
}
LEVELS = ["-O0", "-Og", "-O1", "-O2", "-O3"]


@pytest.fixture(scope="module")
def levels(patched):
    """Each source file's level, from a build that is configured and not compiled."""
    work = patched.parent
    compile_tree(work, (*PATCHED_FLAGS, *compiler_flags(SILENT)), ["build.ninja"], work / "configure.log")
    found = {}
    for entry in json.loads((work / "build/compile_commands.json").read_text()):
        file = Path(entry["file"])
        is_group = file.parent.name == "Unity"
        for source in re.findall(r'#include "(.*)"', file.read_text()) if is_group else [file]:
            found[Path(source).resolve()] = ["-O0", *re.findall(r" (-O\w+)", entry["command"])][-1]
    return found


@pytest.mark.parametrize("least", HOT_FILES)
def test_hot_files_keep_their_optimisation_level(patched, levels, least):
    for pattern in HOT_FILES[least]:
        files = list(patched.resolve().glob(pattern))
        assert files, f"{pattern} is gone: name its successor here and in dspark-optimize.cmake"
        for file in files:
            assert levels[file] in LEVELS[LEVELS.index(least) :], file
