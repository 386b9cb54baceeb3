"""chat on the real engine. The other test_chat files script the replies."""

import json
import re
import shutil
import subprocess

import psutil
import pytest
from harness import DSPARK, dspark, refusal, wait_for
from terminal import CTRL_C, CTRL_D, Terminal

QUESTION = "What is the capital of France?"


@pytest.fixture(autouse=True)
def converted_demo(session_home, monkeypatch, home):
    monkeypatch.setenv("DSPARK_HOME", str(session_home))


def test_demo_answers_with_draft_tokens_accepted(engine, demo):
    result = dspark("chat", "demo", "-p", QUESTION, "--temperature", 0, "--max-tokens", 60, "--draft-length", 2)
    assert "Paris" in result.stdout
    assert re.search(r"tokens/s, [\d.]+ tokens per round, [1-9]\d* of \d+ draft tokens accepted", result.stderr)


def test_piped_input_is_the_message(engine, demo):
    result = dspark("chat", "demo", "--temperature", 0, "--max-tokens", 12, "--no-draft", input=QUESTION)
    assert "Paris" in result.stdout
    assert "draft" not in result.stderr


def test_limits_are_said(engine, demo):
    assert (
        "stopped at --max-tokens"
        in dspark("chat", "demo", "-p", "Tell a story.", "--max-tokens", 3, "--seed", 1).stderr
    )
    assert re.search(
        r"has 6\d\d tokens, and the context holds 256", refusal("chat", "demo", "-p", "word " * 600, "--ctx", 256)
    )


def test_history_survives_an_interrupted_reply(engine, demo, chats):
    with Terminal("chat", "demo", "--temperature", 0, "--max-tokens", 500, "--threads", 1) as terminal:
        terminal.at_prompt().enter("My name is Zelda. Say hello.")
        (server,) = psutil.Process(terminal.process.pid).children()
        terminal.type("Explain photosynthesis in detail.\r")
        terminal.expect(r"detail\.\n.{20}")
        server.suspend()  # the chat must not wait for it
        terminal.type(CTRL_C)
        assert "tokens/s" not in terminal.expect(r"detail\.\n.*\[stopped\]")[0]
        server.resume()

        # What so small a model answers depends on where its reply was cut, so the history is read instead.
        terminal.at_prompt().enter("What is my name?")
        terminal.enter("/save interrupted")
        messages = json.loads((chats / "interrupted.json").read_text())["messages"]
        assert "Zelda" in messages[0]["content"]
        assert len(messages[3]["content"]) >= 15
        assert re.search(r"Messages +6\n.*\nPrompt +\d+ tokens, [1-9]\d+ reused", terminal.enter("/stats"))
        assert "does not support thinking" in terminal.enter("/think")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
        assert not server.is_running()


def test_a_full_context_is_said_and_does_not_end_the_chat(engine, demo):
    with Terminal("chat", "demo", "--temperature", 0, "--ctx", 256, "--max-tokens", 12, "--threads", 1) as terminal:
        assert "the context holds 256" in terminal.at_prompt().enter("a " * 400)
        assert "context" not in terminal.enter("a " * 150)
        shown = terminal.enter("b " * 100)
        assert "The context is full, so the model no longer sees the first 2 messages" in shown
        assert "tokens/s" in shown
        assert "Paris" in terminal.enter(QUESTION)


def test_resuming_reads_the_state_of_the_prompt_from_disk(engine, small, home, monkeypatch, tmp_path):
    monkeypatch.setenv("DSPARK_HOME", str(home))
    (notes := tmp_path / "notes.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 8)
    flags = ("--max-tokens", 2, "--temperature", 0, "--threads", 1, "--ctx", 1024)
    dspark("chat", small.target, "--file", notes, "-p", "Who jumps?", "--no-history", *flags)
    assert not list(home.glob("prompts/*.prompt"))

    dspark("chat", small.target, "--file", notes, "-p", "Who jumps?", "--save", "fox", *flags)
    with Terminal("chat", "--continue", "--threads", 1) as terminal:
        terminal.at_prompt().enter("Why?")
        total, reused = map(int, re.search(r"Prompt +(\d+) tokens, (\d+) reused", terminal.enter("/stats")).groups())
        assert reused > 128 and total - reused < 64
        assert re.search(r"top-p +0.95 \(default\)", terminal.enter("/set"))


def test_a_running_server_is_used_and_may_stop(engine, small, home, monkeypatch):
    monkeypatch.setenv("DSPARK_HOME", str(home))
    dspark("serve", small.target, "--detach", "--port", 0, "--threads", 1)
    try:
        with Terminal("chat", small.target, "--threads", 1, "--max-tokens", 20, "--seed", 1) as terminal:
            assert "Chatting with target at http://127.0.0.1:" in terminal.at_prompt().text
            assert "tokens/s" in terminal.enter("Hi")
            assert not psutil.Process(terminal.process.pid).children()
            dspark("stop")
            assert "/retry loads the model" in terminal.enter("Still there?")
            assert "tokens/s" in terminal.enter("/retry")
            assert "Messages  4" in terminal.enter("/stats")
    finally:
        subprocess.run([*DSPARK, "stop"], capture_output=True, check=False)


def test_a_shared_server_keeps_an_unsaved_chat_in_memory_only(engine, small, home, monkeypatch):
    monkeypatch.setenv("DSPARK_HOME", str(home))
    chat = ("chat", small.target, "--threads", 1, "--max-tokens", 2, "--temperature", 0)
    dspark("serve", small.target, "--detach", "--port", 0, "--threads", 1)
    try:
        dspark(*chat, "-p", "A secret question. " * 40)
        with Terminal(*chat, "--no-history") as terminal:
            assert "at http://127.0.0.1:" in terminal.at_prompt().text
            terminal.enter("Another secret. " * 40)
            terminal.enter("Why?")
            assert int(re.search(r"(\d+) reused", terminal.enter("/stats"))[1]) > 128
        dspark(*chat, "--save", "kept", "-p", "This one may stay. " * 40)
    finally:
        subprocess.run([*DSPARK, "stop"], capture_output=True, check=False)
    assert len(list(home.glob("prompts/*.prompt"))) == 1
    assert not [file for file in home.rglob("*") if file.is_file() and b"secret" in file.read_bytes()]


def test_closing_the_terminal_ends_the_engine(engine, small):
    with Terminal("chat", small.target) as terminal:
        (server,) = psutil.Process(terminal.at_prompt().process.pid).children()
        terminal.process.ptyproc.fileobj.close()
        wait_for(lambda: not server.is_running() and not terminal.process.isalive(), 10)


def test_every_folder_may_have_any_name(engine, small, tmp_path, monkeypatch):
    folder = shutil.copytree(small.awq, tmp_path / "模型 é test" / "模型 é")
    monkeypatch.setenv("DSPARK_HOME", str(folder.parent / "home"))
    monkeypatch.setenv("DSPARK_CHATS", str(folder.parent / "chats"))
    monkeypatch.setenv("DSPARK_ENGINE", str(engine))
    with Terminal(
        "chat", folder, "--max-tokens", 5, "--seed", 1, "--threads", 1, TMPDIR=str(folder.parent)
    ) as terminal:
        assert "Chatting with 模型 é" in terminal.at_prompt().text
        assert "tokens/s" in terminal.enter("你好 é")
        assert "Saved 2 messages" in terminal.enter("/save 对话 é")
    assert "你好 é" in (folder.parent / "chats/对话 é.json").read_text(encoding="utf-8")


def test_control_characters_do_not_reach_the_terminal(engine, small):
    text = dspark("chat", small.target, "-p", "Hi", "--temperature", 5, "--seed", 2, "--max-tokens", 300).stdout
    assert len(text) > 50
    assert not re.search(r"[\x00-\x08\x1b]", text)


def test_a_damaged_target(engine, small, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(small.target.read_bytes()[:-100_000])
    assert "not within the file bounds" in refusal("chat", tmp_path / "cut.gguf", "-p", "Hi")


def test_wrong_arguments(small):
    for arguments, message in [
        ([small.target, "--draft-length", "8"], "Use one of: auto, 0, 1"),
        ([small.target, "--draft", small.draft, "--no-draft"], "contradict"),
        ([small.target, "--temperature", "inf"], "--temperature cannot be inf"),
        ([small.draft], "cannot answer alone"),
        ([small.dspark], "cannot answer alone"),
        ([small.awq / "chat_template.jinja"], "is not a GGUF file"),
        ([small.awq / "model.safetensors"], "Pass its folder"),
    ]:
        assert message in refusal("chat", *arguments, "-p", "Hi")
    assert "The message is empty" in refusal("chat", small.target)
