import os
import pty
import re
import select
import subprocess

import pytest
from harness import DSPARK, dspark, refusal, wait_for

QUESTION = "What is the capital of France?"


@pytest.fixture(autouse=True)
def converted_demo(session_home, monkeypatch, home):
    monkeypatch.setenv("DSPARK_HOME", str(session_home))


class Terminal:
    def __init__(self, *arguments):
        self.screen = ""
        self.master, slave = pty.openpty()
        # Ctrl-C needs a controlling terminal, which a new session gets from login_tty.
        command = [*DSPARK[:-1], f"import os; os.login_tty({slave}); {DSPARK[-1]}", *map(str, arguments)]
        self.process = subprocess.Popen(command, pass_fds=[slave])
        os.close(slave)

    def expect(self, pattern):
        """Returns what was shown up to the match."""

        def shown():
            if select.select([self.master], [], [], 0.05)[0]:
                self.screen += os.read(self.master, 65536).decode(errors="replace")
            return re.search(pattern, self.screen, re.DOTALL)

        end = wait_for(shown).end()
        text, self.screen = self.screen[:end], self.screen[end:]
        return text

    def type(self, text):
        os.write(self.master, text.encode())

    def __enter__(self):
        self.expect("leaves.*> ")
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.master)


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


def test_history_survives_an_interrupted_reply(engine, demo):
    with Terminal("chat", "demo", "--temperature", 0, "--max-tokens", 500) as terminal:
        terminal.type("My name is Zelda. Say hello.\n")
        terminal.expect(r"tokens/s.*> ")
        terminal.type("Explain photosynthesis in detail.\n")
        terminal.expect(r"detail\.\r\n.{20}")
        terminal.type("\x03")
        assert "tokens/s" not in terminal.expect(r"\n\S*> ")
        terminal.type("What is my name?\n")
        assert "Zelda" in terminal.expect(r"tokens/s.*> ")
        terminal.type("\x04")
        assert terminal.process.wait(20) == 0


def test_a_message_that_is_too_long_does_not_end_the_chat(engine, demo):
    with Terminal("chat", "demo", "--temperature", 0, "--ctx", 256, "--max-tokens", 12) as terminal:
        terminal.type("a " * 400 + "\n")
        terminal.expect(r"the context holds 256.*> ")
        terminal.type(QUESTION + "\n")
        assert "Paris" in terminal.expect("tokens/s")


def test_control_characters_do_not_reach_the_terminal(engine, small):
    text = dspark("chat", small.target, "-p", "Hi", "--temperature", 5, "--seed", 2, "--max-tokens", 300).stdout
    assert len(text) > 50
    assert not re.search(r"[\x00-\x08\x1b]", text)


def test_a_damaged_target(engine, small, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(small.target.read_bytes()[:-100_000])
    assert "not within the file bounds" in refusal("chat", tmp_path / "cut.gguf", "-p", "Hi")


def test_wrong_arguments(small):
    for arguments, message in [
        ([small.target, "--draft-length", "8"], "0 to 7"),
        ([small.target, "--draft", small.draft, "--no-draft"], "contradict"),
        ([small.target, "--draft", small.target], "is not a DSpark draft"),
        ([small.target, "--temperature", "inf"], "not a temperature"),
        ([small.draft], "cannot answer alone"),
        ([small.dspark], "cannot answer alone"),
        ([small.awq / "chat_template.jinja"], "is not a GGUF file"),
        ([small.awq / "model.safetensors"], "Pass its folder"),
    ]:
        assert message in refusal("chat", *arguments, "-p", "Hi")
    assert "The message is empty" in refusal("chat", small.target)
