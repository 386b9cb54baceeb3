"""dspark bench, on tiny models. Our engine stands in for stock's, which takes minutes to build."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import scripted
from harness import ROOT, dspark, key_paths, read_tensors, refusal, wait_until_gone

from dspark.convert.conversion import convert
from dspark.runtime.measure import timing
from dspark.runtime.measure.baseline import PLAIN, Stock, StockSetting, known_flags
from dspark.runtime.measure.baseline_files import stock_files
from dspark.runtime.measure.baseline_tuning import Trial, trial_speed
from dspark.runtime.measure.bench import Bench, Entry
from dspark.runtime.measure.prompts import Prompt, Question, load_prompts
from dspark.runtime.measure.timing import Reply
from dspark.runtime.modelfile.header import SKETCH_TENSORS, read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.progress import SILENT
from dspark.runtime.server import arguments
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server

FORMATS = ROOT / "tests/formats"
QUICK = ("--threads", 1, "--ctx", 512, "--seconds", 0)
RATES = "0.9,0.8,0.7,0.6,0.5,0.4,0.3"
WITH_STAND_IN = [
    sys.executable,
    "-P",
    "-c",
    (
        "from dspark.cli import main; from dspark.runtime.measure import baseline_files as files\n"
        "ours = files.build; files.build = lambda **_: ours(); main.main()"
    ),
    "bench",
    "--stock",
]


def stock(**changes):
    return replace(Stock(Path("stock"), Path("t.gguf"), Path("d.gguf"), False, 8192, None), **changes)


def types_in(path):
    return {name: kind for name, (kind, _) in read_tensors(path).items()}


def test_stock_gets_its_own_defaults_and_the_first_rates():
    extra = ("--spec-synth-rates", RATES, "--ignore-eos", "--spec-draft-n-max", "7", "--seed", "-1")
    simulated = stock(extra=extra)
    common = "--model t.gguf --metrics --ctx-size 8192"
    assert " ".join(simulated.command(PLAIN)[1:]) == f"{common} --ignore-eos --seed -1"
    assert " ".join(simulated.command(StockSetting("draft-dspark", 3))[1:]) == (
        f"{common} --spec-type draft-dspark --model-draft d.gguf --spec-draft-n-max 3 --spec-draft-p-min 0 "
        "--spec-synth-rates 0.9,0.8,0.7 --ignore-eos --seed -1"
    )


def test_unpatched_llama_cpp_has_every_flag_and_method_that_stock_is_given(upstream):
    """The other tests would not notice one that only our engine has."""
    source = "".join(
        (upstream / "common" / name).read_text(encoding="utf-8") for name in ("arg.cpp", "speculative.cpp")
    )
    baselines = (stock(threads=2), stock(extra=(arguments.RATES, RATES)), stock(draft=None, lookup=True))
    given = {word for each in baselines for setting in each.settings() for word in each.command(setting)}
    named = {word for word in given if word.startswith(("--", "draft-", "ngram-"))}
    assert len(named) > 10 and not {word for word in named if f'"{word}"' not in source}


def test_the_settings_that_stock_tries():
    assert any(setting.p_min for setting in stock().settings())
    assert [setting.length for setting in stock(extra=(arguments.RATES, "0.5,0.4,0.3")).settings()] == [None, 3, 1]
    assert [setting.name for setting in stock(draft=None, lookup=True).settings()][:2] == ["plain", "ngram-simple"]
    assert stock(draft=None).settings() == [PLAIN]
    assert Trial({PLAIN: 10, StockSetting("a"): 12, StockSetting("b"): 11}, []).best == StockSetting("a")


def test_luck_does_not_decide_a_simulated_trial():
    unlucky, setting = [Reply("", 11, 0, 2.0)], StockSetting("draft-dspark", 2)
    assert trial_speed(unlucky, setting, []) == pytest.approx(5)
    assert trial_speed(unlucky, setting, ["0.75", "0.25", "0.1"]) == pytest.approx(10)
    assert trial_speed(unlucky, PLAIN, ["0.75"]) == pytest.approx(5)


def test_flags_are_read_from_the_servers_help(engine):
    extra = ["--ignore-eos", "--no-such-flag", "3", "-ub", "64"]
    assert arguments.keeping(extra, known_flags(engine).__contains__) == ["--ignore-eos", "-ub", "64"]


def test_stocks_files(engine, small, tmp_path, home):
    ours = Launch("m", small.target, small.draft, engine=engine)
    for sources in ((small.awq, small.dspark), (small.target, small.draft)):
        found = [find_model(str(path)).source for path in sources]
        files = stock_files(engine, replace(ours, source=found[0], draft_source=found[1]))
        for file, source in zip(files, found, strict=True):
            assert file.parent == home / "models" and file.name.startswith(f"{source.name}-q4_0-")
            assert types_in(file)["blk.0.ffn_up.weight"] == "q4_0" and not {"w4", "w6"} & set(types_in(file).values())
        assert (
            stock_files(tmp_path / "no engine needed", replace(ours, source=found[0], draft_source=found[1])) == files
        )
    assert len(list((home / "models").iterdir())) == 4

    convert(small.awq, q8_0 := tmp_path / "q8_0.gguf", "q8_0")
    target, draft = stock_files(engine, replace(ours, target=q8_0, source=found[0], draft_source=found[1]))
    assert target == q8_0 and types_in(draft)["blk.0.ffn_up.weight"] == "q8_0"


def test_stocks_draft_has_no_sketch(engine):
    _, draft = stock_files(engine, Launch("m", FORMATS / "target-v1.gguf", FORMATS / "draft-v2.gguf", engine=engine))
    assert set(read_header(FORMATS / "draft-v2.gguf").tensors) - set(types_in(draft)) == set(SKETCH_TENSORS)


def test_simulated_acceptance_against_stock(engine, small, tmp_path):
    command = [small.awq, "--draft", small.dspark, "--draft-length", 7, "--max-tokens", 150, "--json", *QUICK]
    command += ["--plot", tmp_path / "plot.svg", "--", "--ignore-eos", "--spec-synth-rates", "1,1,1,0,0,0,0"]
    result = subprocess.run([*WITH_STAND_IN, *map(str, command)], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)

    (model,) = report["models"]
    assert [runner["role"] for runner in model["runners"]] == ["plain", "draft", "stock"]
    plain, draft, _ = (runner["replies"][-1] for runner in model["runners"])
    assert (plain["tokens_per_round"], plain["acceptance_by_position"]) == (1, [])
    # The engine never accepts an end token, which a random draft proposes now and then.
    accepted = draft["acceptance_by_position"]
    assert min(accepted[:3]) > 0.7 and accepted[3:] == [0] * 4
    assert draft["tokens_per_round"] == pytest.approx(1 + sum(accepted), abs=0.15)
    trial = {tried["setting"]: tried["tokens_per_second"] for tried in model["stock"]["trial"]}
    assert list(trial) == ["plain", "draft length 3", "draft length 7"]
    assert model["stock"]["setting"] == max(trial, key=trial.get)
    assert all(runner["peak_memory_bytes"] > runner["bytes_per_step"] for runner in model["runners"])
    assert model["restart"]["prompt_tokens"] > model["restart"]["reused_tokens"] >= 256
    assert report["verdict"].startswith("With simulated acceptance") and "stock llama.cpp" in report["verdict"]
    assert "Simulated acceptance" in (tmp_path / "plot.svg").read_text(encoding="utf-8")

    earlier = json.loads((FORMATS / "bench-v1.json").read_text(encoding="utf-8"))
    earlier["models"][0]["same_greedy_text"] = None  # simulated acceptance changes the text
    assert report["version"] == earlier["version"] and key_paths(earlier) <= key_paths(report)


def test_two_models_with_the_users_prompts(engine, small, tmp_path, home):
    (prompts := tmp_path / "prompts.txt").write_text(f"{'long ' * 600}\r\n\r\n你好\r\n", encoding="utf-16")
    command = ("bench", small.target, small.target, "--prompts", prompts, "--system-tokens", 0, *QUICK)
    lines = dspark(*command, "--", "--ignore-eos").stdout.splitlines()
    assert ["target", "#1", "target", "#2"] in [line.split() for line in lines]
    assert sum(line.count("lookup   ") for line in lines) == 2
    assert any("2 of the requests were left out" in line and "512" in line for line in lines)
    assert lines[0].startswith("Verdict: target #1 with n-gram lookup writes")
    assert not any("restart" in line for line in lines)


def test_a_schema_reaches_the_engine_and_tools_need_a_template_that_has_them(engine, small, tmp_path):
    with_tools = (FORMATS / "prompts-v2.jsonl").read_text().splitlines()[1]
    fixed = {"kind": "schema", "prompt": "Go.", "schema": {"const": "only this long sentence"}}
    (prompts := tmp_path / "prompts.jsonl").write_text(f"{with_tools}\n{json.dumps(fixed)}")
    entry = Entry(Launch("m", small.target, context=512, threads=1, engine=engine))
    (found,) = Bench(load_prompts(prompts), SILENT, 64, 0).run([entry], 0)
    assert [json.loads(reply.text) for reply in found.default.replies.values()] == ["only this long sentence"] * 2
    assert found.notes == ["Its chat template has no tools, so the prompts with tools were skipped (1)."]
    assert len({reply.prompt_tokens for reply in found.default.replies.values()}) == 1  # the second reused nothing

    prompts.write_text(with_tools)
    assert "Every prompt has tools" in refusal("bench", small.target, "--prompts", prompts, *QUICK)


def test_a_tool_call_is_timed_as_a_reply(engine, upstream, tmp_path):
    scripted.write_scripted(tmp_path / "model", scripted.minicpm5_2b_template(upstream))
    convert(tmp_path / "model", tmp_path / "model.gguf")
    prompt = load_prompts(FORMATS / "prompts-v2.jsonl")[1]
    with run_server(server_command(Launch("m", tmp_path / "model.gguf", threads=1, engine=engine))) as server:
        assert server.client.has_tools()
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}  # its script begins with a thought
        reply = timing.timed_reply(server.client, Question(prompt, 0, 1), 32, **thinking)
    assert reply.is_timed and reply.text.replace(" ", "").endswith('get_time{"city":"Oslo"}')


def test_models_that_do_not_fit_together_follow_one_another(engine, small, monkeypatch):
    monkeypatch.setenv("DSPARK_MEMORY", "500MB")
    reporter = type(SILENT)()
    reporter.note = (notes := []).append
    entries = [
        Entry(Launch(name, small.target, context=512, threads=1, extra=("--ignore-eos",), engine=engine))
        for name in "ab"
    ]
    found = Bench(load_prompts(None), reporter, system_tokens=0).run(entries, 0)
    assert "one after another" in notes[0]
    assert [(each.entry.launch.name, len(each.default.replies)) for each in found] == [("a", 2), ("b", 2)]


def test_no_server_outlives_a_killed_bench(engine, small):
    command = [small.target, "--no-draft", "--max-tokens", 4000, "--threads", 1, "--", "--ignore-eos"]
    with subprocess.Popen([*WITH_STAND_IN, *map(str, command)], stderr=subprocess.PIPE) as process:
        try:
            assert any(b"Timing replies" in line for line in process.stderr)
            children = psutil.Process(process.pid).children()
            servers = [child.cmdline() for child in children if child.name() == "llama-server"]
            assert sorted("--exit-with-stdin" in command for command in servers) == [False, True]
        finally:
            process.kill()

    wait_until_gone(children, 10)


def test_bad_input_is_refused_before_any_model_is_fetched(hub, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    for given, message in (
        (("--prompts", empty), "holds no prompts"),
        (("--plot", tmp_path / "plot.txt"), ".png"),
        (("--plot", tmp_path / "absent" / "plot.png"), "does not exist"),
        (("minicpm5-2b", "demoo"), "Did you mean demo"),
        (("--", "--port", 1), "--port"),
        (("--stock", "--", "--spec-synth-len", 5), "--spec-synth-rates"),
    ):
        assert message in refusal("bench", *given)
    assert not hub.downloads


def test_a_reply_is_timed_from_its_first_token_even_if_that_has_no_text(monkeypatch):
    now = [0.0]

    def stream(route, body):
        for delta in ({"role": "assistant"}, {}, {}, {}, {"content": "late"}):
            now[0] += 1
            yield {"choices": [{"delta": delta}], "timings": {"predicted_n": 5}}

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing, "_draft_counters", lambda client: (0, {}))
    question = Question(Prompt("chat", []), 0, 1)
    reply = timing.timed_reply(SimpleNamespace(stream=stream), question, 5)
    assert (reply.wait, reply.speed) == (1, 1)
