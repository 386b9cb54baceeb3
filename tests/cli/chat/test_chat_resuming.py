"""Chats that are saved as they go, and --continue, --load and --save, with scripted replies."""

import json
import shutil
import signal
import stat

import pytest
from harness import ROOT, dspark, refusal
from mock_engine import MockEngine
from terminal import CTRL_D, Terminal

from dspark.cli.chat.saved_chats import chats_folder

FORMATS = ROOT / "tests/formats"
MODEL = FORMATS / "target-v1.gguf"


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    return MockEngine(tmp_path / "engine", monkeypatch)


def chat(*arguments, **options):
    return Terminal("chat", *arguments, **options).at_prompt()


def contents(file):
    return [message["content"] for message in json.loads(file.read_bytes())["messages"]]


def test_a_killed_chat_goes_on_with_its_model_and_options(mock, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMATS)
    with chat(MODEL.name, "--system", "Rules", "--think", "--top-k", 7) as terminal:
        terminal.enter("one")
        terminal.process.kill(signal.SIGKILL)
    (file,) = chats.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (chats, file)] == [0o700, 0o600]

    monkeypatch.chdir(tmp_path)
    with chat("--continue") as terminal:
        assert ">>> one\nNoted." in terminal.text
        terminal.enter("two")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    assert (mock.requests[-1]["top_k"], mock.requests[-1]["chat_template_kwargs"]) == (7, {"enable_thinking": True})

    dspark("chat", "-c", "-p", "three", "--top-k", 9, "--no-think")
    assert (mock.requests[-1]["top_k"], mock.requests[-1]["chat_template_kwargs"]) == (9, {"enable_thinking": False})
    assert list(chats.iterdir()) == [file]
    assert contents(file) == ["Rules", "one", "Noted.", "two", "Noted.", "three", "Noted."]


def test_clearing_and_a_second_terminal_lose_nothing(chats):
    with chat(MODEL) as first:
        first.enter("one")
        with chat("--continue") as second:
            second.enter("right")
        first.enter("left")
        first.enter("/clear")
        first.enter("new")
    assert sorted(contents(file)[::2] for file in chats.iterdir()) == [["new"], ["one", "left"], ["one", "right"]]


@pytest.mark.parametrize("way", ["flag", "variable", "setting"])
def test_history_can_be_turned_off(mock, chats, home, config, way):
    config.write_text("no-history = true" * (way == "setting"))
    with chat(MODEL, *["--no-history"] * (way == "flag"), DSPARK_NO_HISTORY="1" * (way == "variable")) as terminal:
        terminal.enter("a secret")
    assert not chats.exists() and not (home / "history").exists()
    assert "--prompt-dir" not in mock.requests[-1]["arguments"]
    assert mock.requests[-1]["store_prompt"] is False


def test_only_a_chat_that_is_saved_may_store_its_prompt(mock):
    for flags, is_stored, may_read in [
        (["-p", "Hi"], False, False),
        ([], False, False),
        (["--save", "work"], True, True),
        (["--load", "work"], False, True),
        (["--continue"], True, True),
        (["--continue", "--no-history"], False, False),
    ]:
        dspark("chat", MODEL, *flags, input="piped")
        request = mock.requests[-1]
        assert (request.get("store_prompt", True), "--prompt-dir" in request["arguments"]) == (is_stored, may_read)
        assert "cache_prompt" not in request


def test_scripts_save_only_by_name(mock, chats, tmp_path):
    dspark("chat", MODEL, "-p", "passing")
    assert "no chat to continue" in refusal("chat", "--continue", "-p", "Hi")

    dspark("chat", MODEL, "-p", "one", "--save", "work")
    dspark("chat", "--load", "work", "--save", "work", "-p", "two")
    dspark("chat", "--load", "work", "-p", "aside")
    assert mock.last_contents == ["one", "Noted.", "two", "Noted.", "aside"]
    assert contents(chats / "work.json") == ["one", "Noted.", "two", "Noted."]

    (mine := tmp_path / "mine.json").write_text("{}")
    for arguments, message in [
        (["--save", "work"], "--load work --save work"),
        (["--save", mine], "holds something else"),
        (["--save", tmp_path / "missing/chat.json"], "There is no folder"),
        (["--load", "wrok"], "Did you mean work?"),
        (["--load", "work", "--continue"], "Give one of them"),
    ]:
        assert message in refusal("chat", MODEL, "-p", "Hi", *arguments)
    assert len(mock.requests) == 4 and mine.read_text() == "{}"


def test_a_chat_of_the_last_release_is_found_and_left_unchanged(mock, home, chats):
    (home / "chats").mkdir()
    old = shutil.copy(FORMATS / "chat-v1.json", home / "chats/french.json")
    for arguments in (["--load", "french"], ["--continue"]):
        dspark("chat", MODEL, *arguments, "-p", "Thanks")
        assert mock.last_contents == [*contents(FORMATS / "chat-v1.json"), "Thanks"]
    assert old.read_bytes() == (FORMATS / "chat-v1.json").read_bytes()


def test_a_chat_whose_model_is_gone_goes_on_with_the_default(mock, tmp_path, monkeypatch):
    dspark("chat", model := shutil.copy(MODEL, tmp_path / "gone.gguf"), "-p", "one", "--save", "work")
    model.unlink()
    monkeypatch.setenv("DSPARK_MODEL", str(MODEL))
    assert "its own model was not found" in dspark("chat", "--load", "work", "-p", "two").stderr
    assert mock.last_contents == ["one", "Noted.", "two"]


def test_a_chat_that_cannot_be_saved_says_so_once_and_goes_on(tmp_path):
    (tmp_path / "file").touch()
    with chat(MODEL, DSPARK_CHATS=str(tmp_path / "file/chats")) as terminal:
        assert "was not saved" in terminal.enter("one")
        assert "was not saved" not in terminal.enter("two")
        assert "Saved 4 messages" in terminal.enter(f"/save {tmp_path}/kept.json")


def test_chats_are_kept_outside_the_cache(monkeypatch):
    monkeypatch.delenv("DSPARK_CHATS")
    monkeypatch.delenv("DSPARK_HOME")
    assert "cache" not in str(chats_folder()).lower()
