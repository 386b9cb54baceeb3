"""Presets, and the settings that reach a server."""

import json
import shlex
import shutil

import pytest
from harness import ROOT, dspark, refusal, request, served
from mock_engine import MockEngine

from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.launch.sharing import find_server
from dspark.runtime.progress import SILENT
from dspark.runtime.settings.layers import load_settings
from dspark.runtime.settings.request_defaults import request_defaults
from dspark.runtime.settings.run import RunSettings, run_settings

MODEL = ROOT / "tests/formats/target-v1.gguf"
SCHEMA = {"enum": ["yes; #1", "no"]}


@pytest.fixture
def presets(config):
    config.with_name("answer.json").write_text(json.dumps(SCHEMA))
    config.write_text(f"""
system = "For the terminal."
max-tokens = 5
[models.target-v1]
temperature = 0.25
ctx = 128
[presets.Judge]
model = '{MODEL}'
system = "Décide; # well."
schema = "answer.json"
top-k = 7
think = true
[presets.cold]
model = '{MODEL}'
system = ""
temperature = 0
""")


def test_the_sample_with_presets_is_read(config):
    shutil.copy(ROOT / "tests/formats/config-v1-presets.toml", config)
    assert run_settings("Triage") == RunSettings("demo", ctx=2048, preset="triage")
    assert load_settings("triage", ["system", "schema", "temperature"]) == {
        "system": "Sort the message.",
        "schema": str(config.with_name("triage.json")),
        "temperature": 0,
    }
    assert load_settings("demo", ["system", "schema", "temperature"]) == {"temperature": 0.7}


def test_a_preset_can_be_the_default_and_a_draft_and_yields_to_variables(config, monkeypatch):
    config.write_text("model = 'v1.5'\n[presets.v1.5]\nmodel = './m.gguf'\nctx = 99")
    assert run_settings("other", draft="v1.5").draft == str(config.with_name("m.gguf"))
    shown = dspark("config").stdout
    assert "[presets.v1.5]" in shown and f"Presets: v1.5 ({config.with_name('m.gguf')})" in shown
    monkeypatch.setenv("DSPARK_CTX", "300")
    assert run_settings("v1.5").ctx == 300


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[presets.a]\nctx = 99", "line 2: The preset a names no model"),
        ("[presets.a]\nmodel = 'demo'\n[presets.b]\nctx = 99\nmodel = 'a'", "line 5: a is a preset"),
        ("[preset.a]\nmodel = 'demo'", r"under \[presets.a\]"),
        ("[models.a]\nmodel = 'demo'", r"make this table a preset: \[presets.a\]"),
        ("[presets.a]\nmodel = 'demo'\nschema = {type = 'object'}", "line 3: schema is a table"),
    ],
)
def test_a_mistake_in_a_preset_is_named(config, text, message):
    config.write_text(text)
    with pytest.raises(DsparkError, match=message):
        load_settings()


def test_only_a_preset_gives_a_server_more_than_sampling(presets, config):
    assert request_defaults(str(MODEL)) == {"temp": "0.25"}
    flags = request_defaults("judge")
    assert json.loads(flags.pop("chat-defaults")) == {"system": "Décide; # well.", "schema": SCHEMA}
    assert flags == {"temp": "0.25", "top-k": "7", "n-predict": "5", "reasoning": "on"}
    config.with_name("answer.json").unlink()
    assert "Cannot read the schema" in refusal("serve", "judge", "--print-command")


def test_commands_take_a_preset_for_its_model(presets, tmp_path, monkeypatch):
    mock = MockEngine(tmp_path / "engine", monkeypatch)
    mock.script(a=['"no"'])
    (tmp_path / "in.csv").write_text("word\na\n")
    dspark("batch", tmp_path / "in.csv", "--model", "judge", "-p", "{word}", "-o", tmp_path / "out.jsonl")
    sent = mock.requests[-1]
    assert (mock.last_contents, sent["temperature"], sent["top_k"]) == (["Décide; # well.", "a"], 0.25, 7)
    assert sent["response_format"]["json_schema"]["schema"] == SCHEMA

    words = shlex.split(dspark("serve", "cold", "--print-command").stdout)
    assert [words[words.index(flag) + 1] for flag in ("--alias", "--model", "--temp")] == ["cold", str(MODEL), "0.0"]
    assert "--chat-defaults" not in words
    assert "target-v1.gguf is a GGUF model" in refusal("convert", "judge")


def test_each_name_of_a_server_has_its_own_sampling_and_is_shared_by_it(engine, presets):
    def shared_with(name):
        settings = run_settings(name, threads=1)
        return find_server(unplaced_launch(settings), settings, SILENT)[1].client.model

    with served("cold", MODEL) as (_, url):
        for name, temperature in (("cold", 0), ("target-v1", 0.25)):
            reply = request(f"{url}/completion", {"model": name, "prompt": "Hi", "n_predict": 1})
            assert reply["generation_settings"]["temperature"] == temperature
        assert [shared_with("cold"), shared_with(str(MODEL))] == ["cold", "target-v1"]


def test_a_served_preset_has_its_system_prompt_and_schema(engine, small, config):
    config.with_name("answer.json").write_text(json.dumps(SCHEMA))
    config.write_text(f"[presets.judge]\nmodel = '{small.target}'\nsystem = 'Décide; # well.'\nschema = 'answer.json'")
    with served("judge", small.target) as (_, url):
        judged, plain = (
            {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40}
            for name in ("judge", "target")
        )
        assert "Décide; # well." in request(f"{url}/apply-template", judged)["prompt"]
        assert "Décide" not in request(f"{url}/apply-template", plain)["prompt"]
        answer = request(f"{url}/v1/chat/completions", judged)["choices"][0]["message"]["content"]
        assert json.loads(answer) in SCHEMA["enum"]

        settings = run_settings(str(small.target), threads=1)
        assert find_server(unplaced_launch(settings), settings, SILENT)[1].client.model == "target"


def test_eval_takes_a_preset_as_its_reference(presets):
    assert "--tasks would be ignored" in refusal("eval", MODEL, "--against", "cold", "--text", "a", "--tasks", "b")
