"""--schema and --json, with scripted replies."""

import json

import pytest
from harness import ROOT, dspark, refusal
from mock_engine import MockEngine
from terminal import Terminal

MODEL = ROOT / "tests/formats/target-v1.gguf"
SCHEMA = {"type": "object", "properties": {"sum": {"type": "string"}}}


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    return MockEngine(tmp_path / "engine", monkeypatch)


def test_standard_output_is_the_json_alone(mock):
    mock.script(go=[{"thought": "Hmm."}, '\n{"sum": "2*3*4 \x9b 模型"}\n\n'])
    result = dspark("chat", MODEL, "--schema", "schema.json", "-p", "go")
    assert result.stdout == '{"sum": "2*3*4 \\u009b 模型"}\n'
    assert "Hmm." in result.stderr
    assert mock.requests[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["12", {"final": {"finish_reason": "length"}}], "stopped at --max-tokens"),
        (["[1, 1", {"final": {"finish_reason": "length", "stopped": "repetition"}}], "repeating itself"),
        (["{}", {"error": "the reply breaks uniqueItems"}], "uniqueItems"),
        (["{}", {"die": "error: gone"}], "gone"),
        (["Sure! {}"], "not JSON"),
        ([], "not JSON"),
    ],
)
def test_a_reply_that_is_cut_or_invalid_prints_nothing(mock, steps, message):
    mock.script(go=steps)
    assert message in refusal("chat", MODEL, "--json", "--max-tokens", 7, "-p", "go")
    assert mock.requests[-1]["response_format"] == {"type": "json_object"}


def test_a_schema_comes_from_the_settings_or_a_saved_chat_until_it_is_turned_off(mock, config):
    mock.script(go=["{}"])

    def has_schema(*flags):
        dspark("chat", MODEL, *flags, "-p", "go")
        return "json_schema" in mock.requests[-1].get("response_format", {})

    assert has_schema("--schema", "schema.json", "--save", "work") and has_schema("--load", "work")
    config.write_text('schema = "schema.json"')
    assert has_schema() and not has_schema("--load", "work", "--no-json")


def test_a_terminal_shows_the_json_as_it_is_and_outlives_a_bad_reply(mock):
    mock.script(go=['{"sum": "**a** `b`"}'])
    with Terminal("chat", MODEL, "--json") as terminal:
        assert "not JSON" in terminal.at_prompt().enter("prose")
        assert '\n{"sum": "**a** `b`"}\n' in terminal.enter("go")


def test_a_preset_brings_its_schema_and_system_prompt(mock, config):
    config.write_text(f"[presets.sums]\nmodel = '{MODEL}'\nsystem = 'Add.'\nschema = 'schema.json'")
    mock.script(go=["{}"])
    with Terminal("chat", MODEL, "--system", "Chat.", "--save", "work") as terminal:
        terminal.at_prompt().enter("Hi")
        terminal.enter("/save before")
        terminal.enter("/model sums")
        terminal.enter("go")
    dspark("chat", "--load", "work", "-p", "go")
    dspark("chat", "sums", "--load", "before", "-p", "go")
    used = [(request["messages"][0]["content"], "response_format" in request) for request in mock.requests]
    assert used == [("Chat.", False), *[("Add.", True)] * 3]
