"""/retry, /undo, /edit, /model, /set and the samplers, with scripted replies."""

import json
import re
import shutil

import pytest
from harness import ROOT, dspark
from mock_engine import MockEngine
from terminal import CTRL_C, Terminal

MODEL = ROOT / "tests/formats/target-v1.gguf"
SAMPLERS = {"temperature": 0.5, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repeat_penalty": 1.1}
SAMPLERS |= {"presence_penalty": 0.2, "frequency_penalty": 0.3}


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    return MockEngine(tmp_path / "engine", monkeypatch)


def chat(*arguments, **variables):
    return Terminal("chat", MODEL, *arguments, size=(24, 200), **{"VISUAL": "", "EDITOR": ""} | variables).at_prompt()


def engine_argument(mock, flag):
    arguments = mock.requests[-1]["arguments"]
    return arguments[arguments.index(flag) + 1]


def test_samplers_reach_the_server_only_if_they_are_set(mock):
    dspark("chat", MODEL, "-p", "Hi", *(f"--{name.replace('_', '-')}={value}" for name, value in SAMPLERS.items()))
    dspark("chat", MODEL, "-p", "Hi")
    assert mock.requests[0].items() >= SAMPLERS.items()
    assert not mock.requests[1].keys() & SAMPLERS.keys()


def test_retry_edit_and_undo(mock, chats):
    mock.script(fail=[{"error": "No."}])
    with chat("--seed", 5) as terminal:
        assert "no message yet" in terminal.enter("/retry")
        terminal.enter("one")
        terminal.enter("two")
        terminal.enter("/retry")
        assert (mock.last_contents, mock.requests[-1]["seed"]) == (["one", "Noted.", "two"], 6)

        terminal.type("/edit\r")
        terminal.expect(r">>> two\Z")
        terminal.enter(" more")
        assert mock.last_contents == ["one", "Noted.", "two more"]
        assert "refused" in terminal.enter("/edit fail")
        assert "and its reply: two more" in terminal.enter("/undo")
        (file,) = chats.iterdir()
        assert len(json.loads(file.read_bytes())["messages"]) == 2

        terminal.enter("fail")
        terminal.enter("/edit mended")
        assert mock.last_contents == ["one", "Noted.", "mended"]


def test_a_retry_that_is_stopped_keeps_the_reply_before(mock):
    with chat() as terminal:
        terminal.enter("go")
        mock.script(go=[{"wait": "never"}])
        terminal.type("/retry\r")
        terminal.expect("retry\n[⠀-⣿]")
        terminal.enter("", CTRL_C)
        terminal.enter("next")
    assert mock.last_contents == ["go", "Noted.", "next"]


@pytest.mark.parametrize(
    ("editor", "shown", "sent"), [("sed -i.bak s/cat/dog/", ">>> a dog", "a dog"), ("false", "exit code 1", "a cat")]
)
def test_edit_uses_the_users_editor(mock, editor, shown, sent):
    with chat(EDITOR=editor) as terminal:
        terminal.enter("a cat")
        assert shown in terminal.enter("/edit")
    assert mock.last_contents == [sent]


def test_set(mock, config):
    config.write_text("top-k = 3")
    with chat("--top-k", 5) as terminal:
        assert re.search(r"top-p +0.95 \(default\)\ntop-k +5\n", terminal.enter("/set"))
        for line in ("temperature 0.2", "top-k default", "parameter num_ctx 64", "max-tokens=9"):
            terminal.enter(f"/set {line}")
        assert "Use a number from 0 to 1" in terminal.enter("/set top-p 7")
        assert "Did you mean temperature?" in terminal.enter("/set temp 1")
        terminal.enter("Hi")
    assert mock.requests[-1].items() >= {"temperature": 0.2, "top_k": 3, "max_tokens": 9}.items()
    assert "top_p" not in mock.requests[-1]
    assert engine_argument(mock, "--ctx-size") == "64"


def test_model_keeps_the_conversation_and_survives_a_bad_one(mock, config, tmp_path):
    config.write_text("[models.other]\ntemperature = 0.3")
    (tmp_path / "bad.gguf").write_text("text")
    with chat() as terminal:
        terminal.enter("one")
        assert "Chatting with other" in terminal.enter(f"/model {shutil.copy(MODEL, tmp_path / 'other.gguf')}")
        assert "not a known model" in terminal.enter("/model nothing")
        assert "not a GGUF file" in terminal.enter(f"/model {tmp_path}/bad.gguf")
        terminal.enter("two")
    assert mock.last_contents == ["one", "Noted.", "two"]
    assert (engine_argument(mock, "--alias"), mock.requests[-1]["temperature"]) == ("other", 0.3)
