"""load_llama, and the bindings on our library."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
from harness import compile_library

from dspark import DsparkError, load_llama
from dspark.runtime.server.bindings import import_bindings

PROMPT = [0, 17, 80, 200, 45, 9]


def python(code, *arguments, **environment):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def installed(tmp_path):
    """Stands for a llama_cpp from pip."""
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp" / "__init__.py").write_text("__version__ = 'installed'\n")
    return {"PYTHONPATH": str(tmp_path), "LLAMA_CPP_LIB_PATH": "theirs"}


def test_w4_logits_are_the_servers(small, serve):
    llama = load_llama(small.target, logits_all=True, n_ctx=64, n_threads=1)
    assert isinstance(llama, sys.modules["llama_cpp"].Llama)
    llama.eval(PROMPT)
    logits = llama.scores[len(PROMPT) - 1].astype(np.float64)
    with serve(small.target, threads=1, context=256) as server:
        expected = server.log_probabilities(PROMPT, tiny.VOCAB)
    np.testing.assert_allclose(logits - np.log(np.exp(logits).sum()), expected, atol=1e-4)


def test_a_pinned_name_chats(engine, demo, session_home, monkeypatch):
    monkeypatch.setenv("DSPARK_HOME", str(session_home))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = load_llama("demo", n_threads=1).create_chat_completion(messages, temperature=0, max_tokens=12)
    assert "Paris" in reply["choices"][0]["message"]["content"]


def test_a_path_object_is_never_a_pinned_name(engine, tmp_path, monkeypatch):
    tiny.write_target(tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    assert load_llama((tmp_path / "demo").relative_to(tmp_path), n_ctx=64).n_vocab() == tiny.VOCAB


def test_what_cannot_load_is_named(engine, small, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(small.target.read_bytes()[:-5000])
    for model, message in ((small.draft, "is a draft"), (cut, "cannot load .*cut.gguf"), ("demoo", "mean demo")):
        with pytest.raises(DsparkError, match=message):
            load_llama(model)


def test_an_installed_copy_is_passed_over(engine, small, installed):
    code = (
        "import os, sys; from dspark import load_llama; llama = load_llama(sys.argv[1], n_ctx=64)\n"
        "import llama_cpp; print(isinstance(llama, llama_cpp.Llama), os.environ['LLAMA_CPP_LIB_PATH'])"
    )
    assert python(code, small.target, **installed).split() == ["True", "theirs"]


def test_an_imported_copy_is_reported_and_kept(engine, small, installed):
    code = (
        "import sys, llama_cpp; from dspark import DsparkError, load_llama\n"
        "try: load_llama(sys.argv[1])\n"
        "except DsparkError as error: print(error, sys.modules['llama_cpp'].__version__)"
    )
    output = python(code, small.target, **installed)
    assert "already imported" in output and installed["PYTHONPATH"] in output and output.endswith("installed\n")


def test_an_engine_without_libraries_leaves_nothing_half_imported(engine, small, tmp_path):
    (tmp_path / "llama-server").touch()
    code = (
        "import sys; from dspark import DsparkError, load_llama\n"
        "try: load_llama(sys.argv[1])\n"
        "except DsparkError as error: print(error, [name for name in sys.modules if 'llama_cpp' in name])"
    )
    output = python(code, small.target, DSPARK_ENGINE=str(tmp_path))
    assert "do not load on the engine" in output and output.endswith("[]\n")


def test_patches_leave_the_bound_structs_as_they_are(engine, upstream, patched, tmp_path):
    """A compiler lays out each struct from the patched header, and must agree with ctypes on every field."""
    header = (patched / "include" / "llama.h").read_text(encoding="utf-8")
    # Upstream's bindings lag behind this one struct, which is for training, so it is held to upstream's header.
    training = re.search(
        r"struct llama_opt_params \{.*?\};", (upstream / "include" / "llama.h").read_text("utf-8"), re.DOTALL
    )
    assert training[0] in header
    header = header.replace(training[0], "")
    layout = {}
    for name, bound in vars(import_bindings().llama_cpp).items():
        if isinstance(bound, type) and issubclass(bound, ctypes.Structure) and f"struct {name} {{" in header:
            layout[f"sizeof({name})"] = ctypes.sizeof(bound)
            # A name that the header lacks, such as that of a nameless union, is still covered by the size.
            fields = [field for field, *_ in bound._fields_ if f" {field};" in header]
            layout |= {f"offsetof({name}, {field})": getattr(bound, field).offset for field in fields}
    assert {"sizeof(llama_batch)", "sizeof(llama_model_params)", "offsetof(llama_context_params, n_ctx)"} <= set(layout)

    checks = [f'static_assert({expression} == {value}, "{expression}");' for expression, value in layout.items()]
    (tmp_path / "layout.cpp").write_text("\n".join(['#include "llama.h"', *checks]))
    includes = ["-I", patched / "include", "-I", patched / "ggml" / "include"]
    compile_library(tmp_path / "layout.so", [tmp_path / "layout.cpp"], includes)
