"""--backend auto on a mock GPU: the CPU's engine behind a script that can make it wrong, hang or fail."""

import json
import math
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from gpu_fixtures import environment
from harness import ROOT, dspark

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.host import gpus
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.start import start
from dspark.runtime.measure.backends import remember_order
from dspark.runtime.placement import gpu_trial, verdicts
from dspark.runtime.placement.backend import built_gpu_engine
from dspark.runtime.placement.ranking import Ranking, load_ranking, save_ranking
from dspark.runtime.records import read_record
from dspark.runtime.server.command import KvType
from dspark.runtime.settings.run import RunSettings

SCRIPT = """
import http.server, os, pathlib, sys, time
folder, words = pathlib.Path(sys.argv[0]).parent, sys.argv[1:]
with (folder / "calls").open("a") as calls:
    print(*words, file=calls)
if words == ["--list-devices"]:
    time.sleep(600 * ((folder / "fault").read_text() == "never lists"))
    sys.exit(print("  Vulkan0: Mock GPU (8000 MiB, %s MiB free)" % (folder / "free").read_text()))
fault = (folder / "fault").read_text() if "Vulkan0" in words else ""
if fault == "crashes":
    sys.exit("error: device lost")
if fault == "never starts":
    time.sleep(600)
if fault == "never answers":
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
        def do_POST(self):
            time.sleep(600)
    http.server.HTTPServer(("127.0.0.1", int(words[words.index("--port") + 1])), Handler).serve_forever()
wrong = ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:100"] * (fault == "wrong")
os.execv(ENGINE, [ENGINE, *("none" if word == "Vulkan0" else word for word in words), *wrong])
"""


@pytest.fixture
def mock(engine, tmp_path, monkeypatch):
    """Counts as clearly faster than the CPU, unless a test says otherwise."""
    (folder := tmp_path / "engine").mkdir()
    (folder / "llama-server").write_text(f"#!{sys.executable} -S\nENGINE = {str(engine / 'llama-server')!r}{SCRIPT}")
    (folder / "llama-server").chmod(0o755)
    for name, text in {"libggml-vulkan.so": "", "fault": "", "calls": "", "free": "7000"}.items():
        (folder / name).write_text(text)
    mock = SimpleNamespace(folder=folder, probes=0, driver=1, fault=(folder / "fault").write_text)

    def ask_driver(backend):
        mock.probes += 1
        return [("Mock GPU", 8 << 30, "discrete", mock.driver)]

    monkeypatch.setattr(gpus, "_has_driver_library", lambda backend: backend == "vulkan")
    monkeypatch.setattr(gpus, "_ask_driver", lambda backend: ask_driver(backend) if backend == "vulkan" else [])
    monkeypatch.setattr(verdicts, "CLEAR_LEAD", 0)
    with environment({"DSPARK_ENGINE": str(folder)}):
        yield mock


def prepared(small, **settings):
    gpus.find_devices.cache_clear()  # as in a new process
    return prepare(RunSettings(str(small.target), draft=str(small.draft), threads=1, **settings), REPORTER)


def test_a_gpu_is_tried_once_and_a_warm_start_asks_nothing(mock, small, monkeypatch, capsys):
    first = prepared(small)
    assert first.gpu.name == "Mock GPU" and "against the CPU, once" in capsys.readouterr().err
    calls = (mock.folder / "calls").read_text()
    assert prepared(small) == first
    assert (mock.probes, (mock.folder / "calls").read_text(), capsys.readouterr().err) == (1, calls, "")

    monkeypatch.setenv("VK_DRIVER_FILES", "the same driver, installed again")
    assert prepared(small).gpu and (mock.probes, capsys.readouterr().err) == (2, "")
    monkeypatch.setenv("VK_DRIVER_FILES", "a new driver")
    mock.driver = 2
    mock.fault("wrong")
    assert not prepared(small).gpu
    monkeypatch.setenv("GGML_VK_DISABLE_INTEGER_DOT_PRODUCT", "1")
    mock.fault("")
    assert prepared(small).gpu


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "differ from the CPU's in a batch of 1"),
        ("crashes", "device lost"),
        ("never lists", "did not load"),
        ("never starts", "did not start in 3 seconds"),
        ("never answers", "did not answer in 3 seconds"),
    ],
)
def test_a_faulty_gpu_is_left_out_and_the_reason_said_once(mock, small, monkeypatch, capsys, fault, reason):
    if fault.startswith("never"):
        monkeypatch.setattr(gpu_trial, "GPU_SECONDS", 3)
    mock.fault(fault)
    launch = prepared(small)
    assert not launch.gpu and reason in capsys.readouterr().err
    save_ranking(launch.source.key(), Ranking("small", [Backend.vulkan, Backend.cpu]))
    calls = (mock.folder / "calls").read_text()
    assert not prepared(small).gpu and capsys.readouterr().err == ""
    assert (mock.folder / "calls").read_text() == calls
    mock.fault("")
    assert prepared(small, backend=Backend.vulkan).gpu


def test_a_gpu_without_a_clear_lead_waits_for_a_benchmark_or_for_doctor(mock, small, monkeypatch, capsys):
    monkeypatch.setattr(verdicts, "CLEAR_LEAD", math.inf)
    launch = prepared(small)
    assert not launch.gpu and "no clear gain" in capsys.readouterr().err
    for finding, first in (("unclear", "cpu"), ("level", "cpu"), ("faster", "vulkan")):
        ratios = {"cpu": None, "vulkan": {"median": 1.2, "finding": finding}}
        remember_order(launch, [{"backend": name, "against_first_model": ratios[name]} for name in ratios], REPORTER)
        assert prepared(small).backend == first

    assert "Mock GPU" in dspark("doctor").stdout
    own = [
        paths.stored(folder) / name for folder in ("gpus", "rankings") for name in ("mine.json", "verdict-mine.json")
    ]
    for file in own:
        file.write_text("{}")
    assert "Mock GPU" not in dspark("doctor", "--forget").stdout
    assert all(file.exists() for file in own)
    assert not load_ranking(launch.source.key()) and not verdicts.all_verdicts()


def test_auto_starts_no_build(mock, small, monkeypatch, capsys):
    (mock.folder / "libggml-vulkan.so").unlink()
    monkeypatch.setattr("dspark.runtime.engine.gpu_build.require_tools", lambda backend: None)
    monkeypatch.setattr("dspark.runtime.engine.gpu_build._compile", lambda *_: pytest.fail("it compiles"))
    assert not prepared(small).gpu and "dspark build --backend vulkan" in capsys.readouterr().err
    assert built_gpu_engine(Backend.auto, False, REPORTER) is None and "--backend vulkan" in capsys.readouterr().err
    assert not prepared(small).gpu and capsys.readouterr().err == ""


def test_a_small_gpu_gets_a_q8_0_cache_after_its_own_trial_and_then_a_smaller_context(mock, small, capsys):
    (mock.folder / "free").write_text("205")
    launch = prepared(small)
    assert launch.gpu and launch.kv_type == "q8_0" and 2048 <= launch.context < 8192
    assert "with a Q8_0 cache on Mock GPU against the CPU" in capsys.readouterr().err
    trials = [line for line in (mock.folder / "calls").read_text().splitlines() if "--model" in line]
    assert ["--cache-type-k q8_0" in line for line in trials] == [False, False, True, True]
    assert prepared(small) == launch and "Checking" not in capsys.readouterr().err
    assert not prepared(small, ctx=8192).gpu and "available to Mock GPU" in capsys.readouterr().err


@pytest.mark.parametrize("backend", [Backend.auto, Backend.vulkan])
def test_a_gpu_takes_a_q8_0_cache(mock, small, backend):
    launch = prepared(small, kv_type=KvType.q8_0, backend=backend)
    assert launch.gpu and launch.kv_type == "q8_0"


def test_a_gpu_that_is_wrong_with_a_q8_0_cache_alone_is_used_with_f16_alone(mock, small, capsys):
    assert prepared(small).gpu
    mock.fault("wrong")
    assert not prepared(small, kv_type=KvType.q8_0).gpu and "differ from the CPU's" in capsys.readouterr().err
    assert prepared(small).gpu


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_gpu_that_fails_later_falls_back_and_is_tried_again(mock, small, capsys, names):
    launch = prepared(small)
    mock.fault("crashes")  # a router's inner servers are the real engine, which has no Vulkan0 either
    with start([replace(launch, name=name) for name in names], REPORTER) as (placed, server):
        assert not any(each.gpu for each in placed)
        assert replace(server.client, model=names[-1]).call("/props")["model_alias"] == names[-1]
    assert "did not start on Mock GPU" in capsys.readouterr().err and not verdicts.all_verdicts()


def test_a_failure_on_the_cpu_is_not_held_against_the_gpu(mock, small, tmp_path):
    cut = tmp_path / "cut.gguf"
    cut.write_bytes(small.target.read_bytes()[:-100_000])
    with pytest.raises(DsparkError), start([prepare(RunSettings(str(cut), threads=1))]):
        pass
    assert not verdicts.all_verdicts()


def test_where_numbers_may_differ():
    right = {token: -1.0 - token for token in range(20)}
    close = {token: value + 0.1 for token, value in right.items()}
    cpu = gpu_trial.Sample([right] * 4, [(0, right)] * 3, 1)
    for wrong in ({token + 50: value for token, value in right.items()}, dict.fromkeys(right, math.nan), {}):
        assert gpu_trial.disagreement(cpu, replace(cpu, after_batches=[*[close] * 3, wrong])) == "in a batch of 64"
        assert gpu_trial.disagreement(cpu, replace(cpu, reply=[(0, close), (1, wrong)])) == "in a reply"
        assert not gpu_trial.disagreement(cpu, replace(cpu, reply=[(1, close), (0, wrong)]))


def test_records_of_version_1_are_read():
    shutil.copy(ROOT / "tests/formats/verdict-v1.json", paths.stored("gpus") / "verdict-vulkan-key.json")
    assert [(each.gpu.name, each.objection()) for each in verdicts.all_verdicts()] == [("Example GPU", None)]
    sample = ROOT / "tests/formats/devices-v1.json"
    assert read_record(sample, gpus.Survey, 1).devices == (
        gpus.Device(**json.loads(sample.read_bytes())["devices"][0]),
    )
