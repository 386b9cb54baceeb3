"""The settings file and the variables."""

import os
import re
import shutil

import pytest
from harness import ROOT, dspark, refusal

from dspark.runtime.errors import DsparkError
from dspark.runtime.settings.file import mcp_server_tables
from dspark.runtime.settings.layers import load_settings
from dspark.runtime.settings.run import RunSettings, run_settings
from dspark.runtime.settings.table import (
    CHAT_SETTINGS,
    DEFAULTS,
    REPLY_SETTINGS,
    RUN_SETTINGS,
    SAMPLING,
    SERVE_SETTINGS,
    SETTINGS,
    flag_name,
)

SAMPLE = ROOT / "tests/formats/config-v1.toml"


def test_the_released_sample_is_read(config):
    shutil.copy(SAMPLE, config)
    common = {"model": "demo", "ctx": 4096, "temperature": 0.7, "allow_origin": ["http://localhost:3000"]}
    assert load_settings("other") == common
    assert load_settings("Demo") == common | {"ctx": 2048, "draft_length": "3", "system": "Réponds en 中文."}
    assert load_settings("lfm2.5-2.6b") == common | {"kv_type": "q8_0", "think": True}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(config, encoding):
    shutil.copy(SAMPLE, config)
    expected = load_settings("demo")
    config.write_text(SAMPLE.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert load_settings("demo") == expected


def test_flags_win_over_variables_over_the_models_table_over_the_top(config, monkeypatch):
    assert run_settings("./m.gguf") == RunSettings("./m.gguf")
    assert all(getattr(RunSettings, name) == DEFAULTS[name] for name in RUN_SETTINGS)
    config.write_text("ctx = 100\n[models.m]\nctx = 200\n")
    assert [run_settings(model).ctx for model in ("other", "./m.gguf", "folder/m/", "owner/M")] == [100, 200, 200, 200]
    monkeypatch.setenv("DSPARK_CTX", "300")
    assert [run_settings("m").ctx, run_settings("m", ctx=400).ctx] == [300, 400]


def test_auto_in_a_flag_wins_over_a_number(config):
    config.write_text("ctx = 100")
    assert run_settings("m", ctx="AUTO").ctx == "auto"


def test_a_draft_and_no_draft_override_each_other(config, monkeypatch):
    config.write_text("no-draft = true\n[models.m]\ndraft = './d.gguf'\n")
    assert run_settings("m") == RunSettings("m", draft=str(config.with_name("d.gguf")))
    assert run_settings("m", no_draft=True) == RunSettings("m", no_draft=True)
    assert run_settings("other", draft="d") == RunSettings("other", draft="d")
    with pytest.raises(DsparkError, match="contradict"):
        run_settings("m", draft="d", no_draft=True)


def test_a_key_in_a_variable_wins_over_the_files(config, monkeypatch):
    config.write_text("api-key-file = 'key.txt'")
    assert load_settings() == {"api_key_file": str(config.with_name("key.txt"))}
    monkeypatch.setenv("DSPARK_API_KEY", "secret")
    assert load_settings() == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# ctz\nctx = 99\n[models.a]\nctz = 1\n", "line 4: ctz is not a setting.\nDid you mean ctx?"),
        ('system = """\ntempreature = 1\n"""\ntempreature = 1', "line 4: tempreature .*\nDid you mean temperature?"),
        ("\nctx = 1", "line 2: ctx cannot be 1.\nUse a whole number from 16 to"),
        ("ctx = true", "line 1: ctx cannot be True"),
        ("threads = 1.5", "line 1: threads cannot be 1.5"),
        ("temperature = inf", "line 1: temperature cannot be inf"),
        ("think = 'maybe'", "Use true or false"),
        ("backend = 'gpu'", "one of: auto, cpu"),
        ("system = 5", "text in quotes"),
        ("top-p = 0.5\ntop_p = 0.6", "line 2: top_p is set twice"),
        ("[demo]\nctx = 99", r"line 2: .*\n.*under \[models.demo\]"),
        ("[models.demo]\nmodel = 'demo'", "line 2: model is inside"),
        ("ctx = 99\nmodel = demo", "not valid TOML.*line 2"),
        ("ctx =\xa099", "line 1.*\n.*no-break spaces"),
    ],
)
def test_a_mistake_names_its_line(config, text, message):
    config.write_text(text, encoding="utf-8")
    with pytest.raises(DsparkError, match=message) as caught:
        load_settings()
    assert str(config) in caught.value.cause


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("DSPARK_CTX", "8k")
    assert "DSPARK_CTX cannot be '8k'" in refusal("chat", "-p", "Hi")


def test_config_shows_each_value_with_its_origin(config, monkeypatch):
    config.write_text("model = 'demo'\nport = 1\n[models.demo]\nctx = 99\n[models.dmeo]\nctx = 50")
    monkeypatch.setenv("DSPARK_THREADS", "3")
    shown = dspark("config")
    rows = {row[0]: row[1:] for row in map(str.split, shown.stdout.splitlines()[3:])}
    assert str(config) in shown.stdout and len(rows) == len(SETTINGS)
    assert [rows[name] for name in ("port", "ctx", "threads", "idle")] == [
        ["1", "config.toml"],
        ["99", "[models.demo]"],
        ["3", "DSPARK_THREADS"],
        ["0", "default"],
    ]
    assert re.search(r"models.dmeo.*Did you mean demo", shown.stderr)


def test_config_prints_any_text_in_the_c_locale(config):
    shutil.copy(SAMPLE, config)
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "Réponds en 中文." in dspark("config", env=os.environ | plain).stdout


def test_settings_reach_the_engine(engine, small, config, monkeypatch):
    config.write_text(f"model = '{small.target}'\nport = 1234\nidle = 5\n[models.target]\nctx = 777\nparallel = 3")
    monkeypatch.setenv("DSPARK_IDLE", "6")
    line = dspark("serve", "--print-command", "--port", 99).stdout
    for flag in ("--alias target", "--ctx-size 777", "--parallel 3", "--sleep-idle-seconds 6", "--port 99"):
        assert flag in line


def test_each_of_several_models_keeps_its_own_table(engine, small, config, home):
    config.write_text(f"[models.awq]\nctx = 777\ndraft = '{small.draft}'\n")
    dspark("serve", small.target, small.awq, "--print-command")
    _, first, second = next(home.glob("presets/*.ini")).read_text(encoding="utf-8").split("[")
    assert 'ctx-size = "8192"' in first and "model-draft" not in first
    assert 'ctx-size = "777"' in second and "model-draft" in second


def test_a_schema_is_relative_to_the_file(config):
    config.write_text("schema = 'schemas/a.json'")
    assert load_settings() == {"schema": str(config.parent / "schemas/a.json")}


def test_mcp_servers_are_kept_apart_from_the_settings(config):
    config.write_text("ctx = 99")
    assert mcp_server_tables() == {}
    config.write_text("ctx = 99\n[mcpServers.Notes]\ncommand = 'notes'\nenv = {ctx = '1'}")
    assert mcp_server_tables() == {"Notes": {"command": "notes", "env": {"ctx": "1"}}}
    assert load_settings() == {"ctx": 99}


@pytest.mark.parametrize(
    ("command", "groups"),
    [
        ("chat", (REPLY_SETTINGS, SAMPLING, CHAT_SETTINGS)),
        ("batch", (REPLY_SETTINGS, SAMPLING)),
        ("serve", (SERVE_SETTINGS,)),
    ],
)
def test_each_setting_is_an_option_of_its_commands(command, groups):
    flags = set(re.findall(r"(?m)^  --([\w-]+)", dspark(command, "--help").stdout))
    assert {flag_name(name) for group in (RUN_SETTINGS, *groups) for name in group} <= flags
