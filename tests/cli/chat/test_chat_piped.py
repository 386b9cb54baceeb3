"""chat in scripts, with scripted replies."""

import os
import re
import shlex
import subprocess

import pytest
from harness import DSPARK, ROOT, dspark, refusal
from mock_engine import MockEngine

MODEL = ROOT / "tests/formats/target-v1.gguf"
CHAT = shlex.join([*DSPARK, "chat", str(MODEL)])


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    return MockEngine(tmp_path / "engine", monkeypatch)


def shell(line, **options):
    return subprocess.run(line, shell=True, capture_output=True, text=True, check=False, timeout=60, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_input_is_added_to_the_prompt(mock, tmp_path, encoding):
    (tmp_path / "input").write_text("  模型 é\nsecond\n", encoding=encoding, newline="\r\n")
    assert shell(f"{CHAT} -p Summarise < {tmp_path}/input").stdout == "Noted.\n"
    assert mock.last_contents == ["  模型 é\nsecond\n\nSummarise"]


def test_words_after_the_model_are_the_message(mock):
    assert dspark("run", MODEL, "Why is", "it?", input="Blue").stdout == "Noted.\n"
    assert mock.last_contents == ["Blue\n\nWhy is it?"]
    assert "Put the whole message in quotes" in refusal("chat", MODEL, "-p", "Why", "not")


def test_a_slow_pipeline_is_awaited(mock, tmp_path):
    slow = f"until grep -qs Waiting {tmp_path}/notes; do sleep 0.05; done; echo late"
    assert shell(f"({slow}) | {CHAT} -p Why 2> {tmp_path}/notes").returncode == 0
    assert mock.last_contents == ["late\n\nWhy"]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="only Linux shows who holds a pipe")
def test_a_pipe_that_the_caller_left_open_is_not_awaited():
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing):
        result = shell(f"{CHAT} -p Hi", stdin=pipe)
    assert result.stdout == "Noted.\n"
    assert "Nothing came on standard input" in result.stderr


def test_input_that_is_closed_endless_or_not_text():
    assert shell(f"{CHAT} -p Hi <&-").stdout == "Noted.\n"
    assert "piped input has over" in shell(f"yes | {CHAT}").stderr
    assert "a context of 8192 tokens" in shell(f"yes | {CHAT} --ctx 8192").stderr
    assert "not text" in shell(f"{CHAT} -p Hi < {MODEL}").stderr


def test_piped_output_is_plain_and_loads_no_terminal_library(mock):
    text = "# Title\n\n**bold** " + "long " * 50 + "\n```c\n\tint x;\n```\n"
    mock.script(go=[{"thought": "Hmm."}, text])
    result = dspark("chat", MODEL, "-p", "go", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "FORCE_COLOR": "1"})
    assert result.stdout == text
    assert "Hmm.\n" in result.stderr
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"rich", "prompt_toolkit", "pygments", "markdown_it", "numpy", "huggingface_hub", "mcp"}
    assert not re.search(r"dspark\.cli\.(documents|mcp_tools|schemas|chat\.saved_chats)", result.stderr)


def test_a_reader_that_leaves_early(mock):
    mock.script(go=["line\n" * 20_000])
    result = shell(f"{CHAT} -p go </dev/null | head -1")
    assert (result.stdout, result.stderr) == ("line\n", "")


def test_an_error_of_the_engine_is_printable(mock):
    mock.script(go=[{"error": "A\x1b]0;title\x07B"}])
    assert "refused the request: A]0;titleB" in refusal("chat", MODEL, "-p", "go")


@pytest.mark.parametrize(
    ("steps", "note"),
    [
        (["a a a", {"final": {"stopped": "repetition", "finish_reason": "length"}}], "it kept repeating itself."),
        ([{"thought": "Hmm"}, "42", {"final": {"thinking_cut": True}}], "thinking reached its budget"),
        ([{"thought": "Hmm"}, "\n\n"], "ended its reply after thinking, without an answer"),
        ([{"thought": "Hmm"}, {"final": {"finish_reason": "length"}}], "(--ctx), before its thinking was done"),
    ],
)
def test_chat_says_why_a_reply_is_short(mock, steps, note):
    mock.script(go=steps)
    notes = dspark("chat", MODEL, "-p", "go").stderr.removeprefix("Hmm\n").splitlines()
    assert len(notes) == 2
    assert note in notes[0]
