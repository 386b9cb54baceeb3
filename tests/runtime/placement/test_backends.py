"""Choosing a backend: auto falls back and says why, and a named one fails clearly."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from gpu_fixtures import TOOLS, environment, lavapipe_environment
from harness import ROOT, Server, compile_library, dspark, read_tensors, refusal

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine import gpu_toolchain
from dspark.runtime.errors import DsparkError
from dspark.runtime.host import gpus
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.start import settle_backend, start
from dspark.runtime.models.resolve import find_model
from dspark.runtime.placement import backend as policy
from dspark.runtime.placement import verdicts
from dspark.runtime.placement.ranking import Ranking, load_ranking, save_ranking
from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.process import Address, run_server
from dspark.runtime.settings.run import RunSettings

QUESTION = ("-p", "Hi", "--max-tokens", 4, "--ctx", 256)


@pytest.fixture(scope="module", autouse=True)
def only_on_lavapipe(request):
    if request.config.getoption("gpu"):
        pytest.skip("these pretend to have a GPU")


@pytest.fixture
def real_looking(gpu, monkeypatch):
    """Lavapipe, reported as an integrated GPU, and taken however slow it is."""
    monkeypatch.setattr(verdicts, "CLEAR_LEAD", 0)
    monkeypatch.setattr(
        gpus, "_ask_driver", lambda backend: [(gpu.name, 1 << 33, "integrated")] * (backend == "vulkan")
    )
    with environment({}):
        yield gpu


@pytest.fixture
def fake_drivers(tmp_path, monkeypatch):
    """For commands in another process."""

    def install(*flags, names=("libvulkan.so.1",)):
        lavapipe_environment()
        flags = (*flags, f"-I{TOOLS}/lavapipe/include")
        for name in names:
            compile_library(tmp_path / name, [ROOT / "tests/native/fake_drivers.cpp"], flags)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))

    return install


def prepared(small, backend=Backend.auto, context=256, **settings):
    run = RunSettings(str(small.target), draft=str(small.draft), ctx=context, backend=backend)
    return prepare(run, REPORTER, **settings)


def test_auto_never_takes_a_rasteriser(gpu, small):
    assert prepared(small).gpu is None
    assert "dspark-vulkan" not in dspark("build").stdout
    assert gpu.engine.samefile(dspark("build", "--backend", "vulkan").stdout.strip())
    save_ranking(find_model(str(small.target)).source.key(), Ranking("small", [Backend.vulkan, Backend.cpu]))
    assert prepared(small).gpu is None


def test_a_named_backend_takes_a_rasteriser_only_when_told(gpu, small, monkeypatch):
    assert dspark("chat", small.target, "--draft", small.draft, "--backend", "vulkan", *QUESTION).stdout
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES")
    message = refusal("chat", small.target, "--backend", "vulkan", *QUESTION)
    assert "software rasteriser" in message and "--backend cpu" in message


@pytest.mark.parametrize("backend", ["cuda", "hip", "metal"])
def test_a_named_backend_without_a_device_fails_before_any_download(backend, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert f"no {backend} device" in refusal("chat", "--backend", backend, "-p", "Hi")


def test_auto_takes_a_gpu(real_looking, small, engine):
    launch = prepared(small)
    assert (launch.backend, launch.target) == ("vulkan", small.target)
    command = server_command(launch)
    assert Path(command[0]).parent.samefile(real_looking.engine)
    assert prepared(small, Backend.cpu).gpu is None
    assert prepared(small, only_gpu=Backend.cuda).gpu is None


def test_a_model_that_does_not_fit_the_gpu(real_looking, small, monkeypatch, capsys):
    for name in ("open_gpu", "listed_gpu"):
        monkeypatch.setattr(policy, name, lambda *_: replace(real_looking, free_bytes=222_000_000))
    assert prepared(small).gpu
    assert prepared(small, context=8192).gpu is None
    assert re.search(r"Not using vulkan.*available to llvmpipe.*Using the CPU", capsys.readouterr().err, re.DOTALL)
    with pytest.raises(DsparkError, match=r"--ctx \d+ would fit"):
        prepared(small, Backend.vulkan, context=8192)


def test_a_backend_that_does_not_load(gpu, small, fake_drivers):
    """The fake loader lacks what the backend's library needs."""
    fake_drivers()
    result = dspark("chat", small.target, *QUESTION)
    assert "did not load" in result.stderr and "Using the CPU" in result.stderr
    assert result.stdout
    assert "did not load" in refusal("chat", small.target, "--backend", "vulkan", *QUESTION)


def test_a_driver_that_crashes(engine, small, fake_drivers):
    fake_drivers("-DCRASH")
    assert "driver crashed" in dspark("chat", small.target, *QUESTION).stderr
    assert "driver crashed" in refusal("chat", small.target, "--backend", "vulkan", *QUESTION)
    assert "driver crashed" in dspark("doctor").stdout


def test_a_helper_that_a_driver_leaves_running_is_not_waited_for(fake_drivers, tmp_path):
    (lease := tmp_path / "helper").touch()
    try:
        fake_drivers(f'-DHELPER="{lease}"')
        assert "Fake 2" in dspark("doctor").stdout
    finally:
        lease.unlink()


def test_a_server_that_does_not_start_on_the_gpu(gpu, engine, small, tmp_path, capsys):
    named = Launch("small", small.target, engine=engine, gpu=replace(gpu, device="Vulkan9"))
    chosen = replace(named, may_leave_gpu=True)
    with start([chosen], REPORTER, Address(), tmp_path / "log") as (_, server):
        assert len(Server(server).complete([5], 3, ignore_eos=True)["tokens"]) == 3
    assert re.search(r"did not start on llvmpipe.*Vulkan9.*Using the CPU", capsys.readouterr().err, re.DOTALL)
    assert settle_backend(chosen, REPORTER).gpu is None
    with pytest.raises(DsparkError, match="Vulkan9"), start([named], REPORTER):
        pass


def test_one_server_holds_a_model_on_the_gpu_and_one_on_the_cpu(gpu, engine, small, tmp_path):
    launches = [
        Launch(name, small.target, small.draft, context=256, extra=("--verbose",), engine=engine, gpu=place)
        for name, place in (("a", None), ("b", gpu))
    ]
    with run_server(router_command(launches, 2), Address(), tmp_path / "log") as router:
        for launch in launches:
            assert Server(router).chat("Hi", 3, model=launch.name)["usage"]["completion_tokens"]
            assert ("Vulkan0 model buffer size" in Server(router).log) == bool(launch.gpu)


def test_missing_tools_are_named_with_their_packages(engine, small, real_looking, monkeypatch, capsys, tmp_path):
    unbuilt = tmp_path / "engine"
    shutil.copytree(engine, unbuilt, ignore=shutil.ignore_patterns("*vulkan*"))
    old = tmp_path / "include/vulkan"
    old.mkdir(parents=True)
    (old / "vulkan.hpp").touch()
    (old / "vulkan_core.h").write_text("#define VK_HEADER_VERSION 239\n")
    monkeypatch.setenv("DSPARK_ENGINE", str(unbuilt))
    monkeypatch.setattr(gpu_toolchain, "_prefixes", lambda: [tmp_path])

    assert prepared(small).gpu is None
    assert re.search(
        "Not using vulkan.*Vulkan headers.*libvulkan-dev.*spirv-headers", capsys.readouterr().err, re.DOTALL
    )
    with pytest.raises(DsparkError, match="libvulkan-dev"):
        prepared(small, Backend.vulkan)


def test_a_backend_without_our_kernels_gets_a_copy_in_stock_types(
    real_looking, small, serve, stock_simple, monkeypatch
):
    monkeypatch.setattr(policy, "WITHOUT_OUR_KERNELS", (Backend.vulkan,))
    launch = prepared(small)
    for ours, portable in ((small.target, launch.target), (small.draft, launch.draft)):
        before, after = read_tensors(ours), read_tensors(portable)
        assert "w4" in {kind for kind, _ in before.values()}
        for name, (kind, values) in before.items():
            assert after[name][0] == {"w4": "q4_k", "w6": "q6_k"}.get(kind, kind)
            assert np.linalg.norm(after[name][1] - values) <= 0.012 * np.linalg.norm(values)
    assert launch.target.parent == paths.stored("models")
    assert prepared(small).target == launch.target
    assert "portable" in dspark("list").stdout

    subprocess.run([stock_simple, "-m", launch.target, "-n", "2", "the"], check=True, capture_output=True)
    with serve(launch.target, launch.draft, draft_length="2") as widened, serve(small.target) as server:
        assert widened.complete([5], 9, ignore_eos=True)["timings"]["draft_n"] > 0
        np.testing.assert_allclose(
            *(each.log_probabilities([5, 9], tiny.VOCAB) for each in (widened, server)), atol=0.1
        )


def test_bench_compares_backends_and_auto_follows(real_looking, small):
    options = ("--compare-backends", "--json", "--seconds", 0, "--max-tokens", 8, "--system-tokens", 0, "--ctx", 512)
    models = json.loads(dspark("bench", small.target, "--no-draft", *options).stdout)["models"]
    assert [(model["backend"], model["device"]) for model in models] == [("cpu", None), ("vulkan", real_looking.name)]
    key = find_model(str(small.target)).source.key()
    expected = ["vulkan", "cpu"] if models[1]["against_first_model"]["finding"] == "faster" else ["cpu", "vulkan"]
    assert load_ranking(key).backends == expected

    for order in ([Backend.cpu, Backend.vulkan], [Backend.vulkan, Backend.cpu]):
        save_ranking(key, Ranking("small", order))
        assert prepared(small).backend == order[0]
    assert "one of them" in refusal("bench", small.target, "--compare-backends", "--backend", "cpu")


def test_rankings_of_version_1_are_read_and_damaged_ones_ignored():
    file = paths.stored("rankings") / "key.json"
    shutil.copy(ROOT / "tests/formats/ranking-v1.json", file)
    assert load_ranking("key") == Ranking("demo", [Backend.cpu, Backend.vulkan])
    for text in ("", "[]", '{"version": 2, "model": "m", "backends": ["cpu"]}', '{"version": 1, "backends": ["x"]}'):
        file.write_text(text)
        assert load_ranking("key") is None


def test_doctor_lists_devices_and_what_is_missing(fake_drivers, monkeypatch, home):
    fake_drivers(names=("libvulkan.so.1", "libcuda.so.1"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("DSPARK_ENGINE", raising=False)
    report = dspark("doctor").stdout
    assert re.findall(r"Device +(Fake .*)", report) == [
        "Fake 2, 6.0 GB, discrete",
        "Fake 1, 14.0 GB, integrated",
        "Fake 4, 14.0 GB, a software rasteriser, which auto never uses",
        "Fake CUDA, 5.0 GB, discrete",
    ]
    assert re.search(r"C\+\+ compiler +missing: .*g\+\+", report)
    assert re.search(r"Memory +[\d.]+ GB, [\d.]+ [GM]B available", report)
    assert "hip" not in report.splitlines()
