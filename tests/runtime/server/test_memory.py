"""The type of the context's cache, and what it does to the memory that a launch needs."""

import re
from dataclasses import replace

import pytest

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.settings import run_settings
from dspark.runtime.server.command import server_command
from dspark.runtime.server.memory import memory_needed

CONTEXT = 65536


def prepared(model, **settings):
    return prepare(run_settings(str(model), ctx=CONTEXT, **settings), REPORTER)


def test_auto_takes_q8_0_only_where_f16_does_not_fit(engine, small, monkeypatch, capsys):
    roomy = prepared(small.target)
    assert roomy.kv_type == "f16" and "--cache-type-k" not in server_command(roomy)

    monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(roomy) / 1e6 - 1}MB")
    tight = prepared(small.target)
    assert "--cache-type-k q8_0 --cache-type-v q8_0" in " ".join(server_command(tight))
    assert "Q8_0 cache" in capsys.readouterr().err
    costs = [command[command.index("--draft-costs") + 1] for command in map(server_command, (roomy, tight))]
    assert costs[0] != costs[1]
    with pytest.raises(DsparkError, match="would fit"):
        prepared(small.target, kv_type="f16")


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_estimate_is_the_engines_own_size(engine, serve, small, kv_type):
    launch = prepared(small.target, kv_type=kv_type)
    with serve(small.target, None, "--verbose", context=CONTEXT, kv_type=launch.kv_type) as server:
        mebibytes = float(re.search(r"KV buffer size = +([\d.]+) MiB", server.log)[1])
    assert memory_needed(launch) - memory_needed(replace(launch, context=0)) == pytest.approx(mebibytes * 2**20, 1e-3)


def test_a_stored_prompt_serves_only_its_own_type(serve, small, tmp_path):
    reused = []
    for kv_type in ("q8_0", "f16", "q8_0"):
        with serve(small.target, prompt_cache=tmp_path, kv_type=kv_type, threads=1) as server:
            reused.append(server.complete([0, *range(40, 290)], 1, grammar='root ::= "a"')["timings"]["cache_n"] > 0)
    assert reused == [False, False, True]


def test_a_head_size_that_q8_0_cannot_hold(engine, small, monkeypatch):
    monkeypatch.setattr("dspark.runtime.server.memory._head_sizes", lambda header: [80, 80])
    with pytest.raises(DsparkError, match="divides by 32"):
        prepared(small.target, kv_type="q8_0")
    monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(prepared(small.target)) / 1e6 - 1}MB")
    with pytest.raises(DsparkError, match="would fit"):
        prepared(small.target)
