"""The size of the context and the type of its cache, and the memory that they need."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import tiny
from harness import dspark, refusal

from dspark.cli.commands.description import describe
from dspark.convert.conversion import convert
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.host import limits
from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.placement.backend import on_cpu
from dspark.runtime.server import memory
from dspark.runtime.server.command import server_command
from dspark.runtime.server.memory import count_fitting_together, crowding_warning, fit_in_memory, memory_needed
from dspark.runtime.settings.run import run_settings

CONTEXT, LIMIT = 65536, 131072


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """A model with MiniCPM5's limit."""
    folder = tmp_path_factory.mktemp("long")
    tiny.write_awq(folder / "awq", max_position_embeddings=LIMIT)
    convert(folder / "awq", folder / "long.gguf")
    return folder / "long.gguf"


def prepared(model, ctx=CONTEXT, **settings):
    return prepare(run_settings(str(model), ctx=ctx, **settings), REPORTER)


def test_auto_takes_32k_or_the_models_limit(engine, small, long, capsys):
    assert [prepare(run_settings(str(model)), REPORTER).context for model in (long, small.target)] == [32768, 8192]
    assert capsys.readouterr().err == ""


def test_auto_grows_for_a_long_input_and_a_number_does_not(engine, long):
    def context(size, **settings):
        return prepare(replace(run_settings(str(long), **settings), opening="x" * size)).context

    assert context(100) == 32768 and 50_000 < context(50_000) < 60_000 and context(10**7) == LIMIT
    assert context(50_000, ctx=512) == 512


def test_chat_makes_room_for_piped_text_and_files(engine, long, tmp_path, monkeypatch):
    """With too little memory, the note shows that a larger context was aimed for."""
    monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(prepared(long, 33024, kv_type='f16')) / 1e6:f}MB")
    (file := tmp_path / "notes.txt").write_text("\x01" * 40_000)
    chat = ("chat", long, "--kv-type", "f16", "--threads", 1, "--max-tokens", 1, "-p", "Hi")
    assert "holds a context" not in dspark(*chat).stderr
    assert "holds a context of 33024" in refusal(*chat, "--file", file)
    assert "holds a context of 33024" in refusal(*chat, input=file.read_text())


def test_auto_shrinks_to_the_free_memory(engine, long, monkeypatch, capsys):
    def allow(context):
        monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(replace(roomy, context=context)) / 1e6:f}MB")

    roomy = prepared(long, "auto", kv_type="f16")
    allow(10_000)
    assert prepared(long, "auto", kv_type="f16").context == 9984
    assert "holds a context of 9984 tokens" in capsys.readouterr().err
    tight = prepared(long, "auto")
    assert tight.kv_type == "q8_0" and 15_000 < tight.context < 20_000
    allow(300)
    with pytest.raises(DsparkError, match="at --ctx 2048.*\n--ctx 512 would fit"):
        prepared(long, "auto")


def test_a_context_above_the_models_limit_is_said(engine, small):
    def printed(*arguments):
        return dspark("serve", small.target, "--ctx", 20000, "--print-command", *arguments)

    cut = printed()
    assert "at most 8192 tokens" in cut.stderr and "--ctx-size 8192" in cut.stdout
    extended = printed("--", "--rope-scaling", "yarn", "--rope-scale", 4)
    assert not extended.stderr and "--ctx-size 20000" in extended.stdout


def test_memory_is_taken_as_the_context_fills(serve, long):
    def resident(context):
        with serve(long, context=context, threads=1) as server:
            server.complete([5] * 20, 4, ignore_eos=True)
            return psutil.Process(server.engine.process.pid).memory_info().rss

    launch = prepared(long, LIMIT, kv_type="f16")
    cache = memory_needed(launch) - memory_needed(replace(launch, context=8192))
    assert resident(LIMIT) - resident(8192) < cache / 10


def test_auto_takes_q8_0_where_our_cpu_kernels_read_it_fastest(engine, long, monkeypatch, capsys):
    launch = prepared(long)
    assert launch.kv_type == "q8_0" and capsys.readouterr().err == ""
    assert prepared(long, kv_type="f16").kv_type == "f16"
    for extra in (("-fa", "off"), ("--slot-save-path", "slots")):
        assert fit_in_memory(replace(launch, extra=extra)).kv_type == "f16"
    assert fit_in_memory(replace(launch, gpu=Gpu(Backend.vulkan, engine, "", "", 10**10, True))).kv_type == "f16"
    monkeypatch.setattr(memory, "_head_sizes", lambda header: [96, 96])
    assert prepared(long).kv_type == "f16"


def test_elsewhere_auto_takes_q8_0_only_where_f16_does_not_fit(engine, long, monkeypatch, capsys):
    monkeypatch.setattr(memory, "has_our_kernels", lambda: False)
    roomy = prepared(long)
    assert roomy.kv_type == "f16" and "--cache-type-k" not in server_command(roomy)

    monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(roomy) / 1e6 - 1}MB")
    tight = prepared(long)
    assert "--cache-type-k q8_0 --cache-type-v q8_0" in " ".join(server_command(tight))
    assert "Q8_0 cache" in capsys.readouterr().err
    costs = [command[command.index("--draft-costs") + 1] for command in map(server_command, (roomy, tight))]
    assert costs[0] != costs[1]
    with pytest.raises(DsparkError, match="would fit"):
        prepared(long, kv_type="f16")


def test_every_check_leaves_out_the_embedding_unless_a_gpu_holds_it(engine, long, monkeypatch):
    monkeypatch.setattr(memory, "has_our_kernels", lambda: False)
    launch, embedding = prepared(long), tiny.VOCAB * tiny.WIDTH * 34 // 32
    least = memory_needed(launch)
    assert memory_needed(replace(launch, context=0)) == memory.WORKING_BYTES + long.stat().st_size - embedding
    assert memory_needed(replace(launch, gpu=Gpu(Backend.vulkan, engine, "", "", 0, True))) == least + embedding
    for spare, kv_type in ((100, "f16"), (-100, "q8_0")):
        monkeypatch.setenv("DSPARK_MEMORY", f"{(least + spare) / 1e6:f}MB")
        assert prepared(long).kv_type == kv_type
    for spare, count in ((100, 2), (-100, 1)):
        monkeypatch.setenv("DSPARK_MEMORY", f"{(2 * least + spare) / 1e6:f}MB")
        assert count_fitting_together([launch, launch]) == count

    monkeypatch.setattr(sys, "platform", "darwin")
    for spare in (100, -100):
        monkeypatch.setattr(memory, "available_memory", lambda spare=spare: least + spare)
        assert bool(crowding_warning(launch)) == (spare < 0)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_estimate_is_the_engines_own_size(engine, serve, long, kv_type):
    launch = prepared(long, kv_type=kv_type)
    with serve(long, None, "--verbose", context=CONTEXT, kv_type=launch.kv_type) as server:
        mebibytes = float(re.search(r"KV buffer size = +([\d.]+) MiB", server.log)[1])
    assert memory_needed(launch) - memory_needed(replace(launch, context=0)) == pytest.approx(mebibytes * 2**20, 1e-3)


def test_a_stored_prompt_serves_only_its_own_type(serve, small, tmp_path):
    reused = []
    for kv_type in ("q8_0", "f16", "q8_0"):
        with serve(small.target, prompt_cache=tmp_path, kv_type=kv_type, threads=1) as server:
            reused.append(server.complete([0, *range(40, 290)], 1, grammar='root ::= "a"')["timings"]["cache_n"] > 0)
    assert reused == [False, False, True]


def test_a_head_size_that_q8_0_cannot_hold(engine, long, monkeypatch):
    monkeypatch.setattr("dspark.runtime.server.memory._head_sizes", lambda header: [80, 80])
    with pytest.raises(DsparkError, match="divides by 32"):
        prepared(long, kv_type="q8_0")
    monkeypatch.setenv("DSPARK_MEMORY", f"{memory_needed(prepared(long)) / 1e6 - 1}MB")
    with pytest.raises(DsparkError, match="would fit"):
        prepared(long)


def test_a_mac_with_little_free_memory_gets_a_warning_and_not_a_refusal(engine, long, monkeypatch, capsys):
    launch = prepared(long)
    needed = memory_needed(launch)
    monkeypatch.setattr(limits, "_proc_field", lambda *_: None)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * needed, available=1000))
    with pytest.raises(DsparkError, match="is available"):
        on_cpu(launch, REPORTER)

    monkeypatch.setattr(sys, "platform", "darwin")
    assert on_cpu(launch, REPORTER) == launch
    assert "macOS will compress" in capsys.readouterr().err
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=needed // 2, available=1000))
    with pytest.raises(DsparkError, match="is available"):
        on_cpu(launch, REPORTER)


def test_show_and_a_start_give_the_same_figure_and_warning_on_a_mac(engine, long, monkeypatch, capsys):
    launch = prepared(long)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    capsys.readouterr()
    assert describe(run_settings(str(long), ctx=CONTEXT)).memory.full_bytes == memory_needed(launch)
    assert capsys.readouterr().err == f"{crowding_warning(launch)}\n"
