"""chat in a pseudo-terminal, with scripted replies."""

import json
import re
import shlex
import shutil
import signal
import stat
import termios
import time

import pytest
from harness import DSPARK, ROOT
from mock_engine import MockEngine
from terminal import ALT_ENTER, CTRL_C, CTRL_D, CTRL_R, LEFT, UP, Terminal

FORMATS = ROOT / "tests/formats"
MODEL = FORMATS / "target-v1.gguf"
# They set the title, fill the clipboard and clear the screen, also by way of Markdown's own decoding.
ESCAPES = (
    "A\x1b]0;title\x07B\x1b]52;c;eA==\x07C\x1b[2JD\x9b2JE\x08\r&#27;[2J [x](http://a/%1B[2J) <http://a/%1B[2J> end"
)


@pytest.fixture
def mock(tmp_path, monkeypatch):
    return MockEngine(tmp_path / "engine", monkeypatch)


def chat(*arguments, **options):
    return Terminal("chat", MODEL, *arguments, **options).at_prompt()


def test_editing_several_lines_and_paste(mock):
    with chat() as terminal:
        for keys, expected in [
            (f"Helo{LEFT}l", "Hello"),
            (f"thrown away{CTRL_C}kept", "kept"),
            (f"one{ALT_ENTER}two", "one\ntwo"),
            ('"""first\r\r  third"""', "first\n\n  third"),
            ("\x1b[200~def f():\r\treturn 1\r\x1b[201~explain", "def f():\n\treturn 1\nexplain"),
            ("/etc/hosts is what?", "/etc/hosts is what?"),
            (" /clear", " /clear"),
        ]:
            assert "Noted." in terminal.enter(keys)
            assert mock.last_contents[-1] == expected
        terminal.enter("")
        assert len(mock.requests) == 7
        assert "Ctrl-D or /bye leaves" in terminal.enter("", CTRL_C)
        terminal.type("/bye\r")
        assert terminal.exit_code() == 0


def test_history_is_private_and_outlives_the_chat(mock, home):
    with chat() as terminal:
        terminal.enter("remember me")
        terminal.enter(" but not me")
    assert stat.S_IMODE((home / "history").stat().st_mode) == 0o600
    with chat() as terminal:
        terminal.enter(UP)
    assert mock.last_contents == ["remember me"]

    before = (home / "history").read_bytes()
    with chat(DSPARK_NO_HISTORY="1") as terminal:
        terminal.enter("a secret")
    assert (home / "history").read_bytes() == before


def test_history_of_version_1_is_read_and_a_large_one_is_halved(mock, home):
    header, _, entries = (FORMATS / "history-v1.txt").read_bytes().partition(b"\n")
    (home / "history").write_bytes(header + b"\n" + b"\n# old\n+%s\n" % (b"x" * 999) * 1100 + entries)
    with chat() as terminal:
        terminal.type(f"{CTRL_R}Two l")
        terminal.expect("模型")
        terminal.type("\r")
        terminal.expect(r">>> Two lines,\n\.\.\. 模型 é\Z")
        terminal.enter("")
    assert mock.last_contents == ["Two lines,\n模型 é"]
    assert (home / "history").stat().st_size < 510_000
    assert (home / "history").read_bytes().startswith(header + b"\n\n# old\n+xxx")


def test_markdown_streams_and_thinking_is_dim(mock):
    answer = ["# Title\n\nSome **strong** words", {"wait": "a"}, ".\n```python\ndef f(): pass\n```\n- item"]
    mock.script(go=[{"thought": "Let me see."}, *answer])
    with chat("--think") as terminal:
        terminal.type("go\r")
        terminal.expect("Some strong words")
        mock.release("a")
        terminal.at_prompt()
        assert (
            "go\nLet me see.\n\nTitle\n\nSome strong words.\npython\ndef f(): pass\n• item\n[7 tokens" in terminal.text
        )
        assert terminal.screen.first_cell("strong").bold
        assert not terminal.screen.first_cell("words").bold
        assert terminal.screen.first_cell("def f").fg != terminal.screen.first_cell("words").fg
        assert "\x1b[2mLet me see.\x1b[0m" in terminal.raw


def test_a_reply_taller_than_the_terminal_is_shown_once(mock):
    """Each block is cut while it is unfinished and already too tall. Keys are typed meanwhile."""
    blocks = [
        ("", "w{} ", "\n\n"),
        ("```python\n", "w{} = 1\n", "```\n"),
        ("| a | b |\n|---|---|\n", "| w{} | b |\n", "| a much wider cell | b |\n\n"),
        ("", "1. **w{}** item\n", ""),
    ]
    steps = []
    for number, (start, row, end) in enumerate(blocks):
        steps += [start + "".join(row.format(100 * number + i) for i in range(100)), {"wait": f"{number}"}, end]
    mock.script(go=steps)
    with chat(size=(8, 40)) as terminal:
        terminal.type("go\r")
        for number in range(len(blocks)):
            terminal.expect(f"w{100 * number + 99}")
            terminal.type("ahead\r" * (number == 0))
            mock.release(f"{number}")
        terminal.expect(r">>> ahead\nNoted.*>>>\Z")
        assert re.findall(r"w(\d+)", terminal.text) == [str(number) for number in range(400)]
        assert terminal.text.count("ahead") == 1


def test_ctrl_c_keeps_the_conversation(mock):
    mock.script(count=["1, 2, 3", {"wait": "never"}], slow=[{"wait": "never"}])
    with chat() as terminal:
        terminal.type("count\r")
        terminal.expect("1, 2, 3")
        assert terminal.enter("", CTRL_C) == ">>> count\n1, 2, 3\n[stopped]"
        terminal.type("slow\r")
        terminal.expect("slow\n[⠀-⣿]")
        assert terminal.enter("", CTRL_C) == ">>> slow\n[stopped]"
        terminal.enter("Say OK")
        assert mock.last_contents == ["count", "1, 2, 3", "Say OK"]
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0


def test_ctrl_c_held_down(mock):
    mock.script(count=["1, 2, 3", {"wait": "never"}])
    with chat() as terminal:
        for pause in (0, 0.001, 0.002, 0.005):
            terminal.type("count\r")
            terminal.expect(r"1, 2, 3\Z")
            for _ in range(20):
                terminal.type(CTRL_C)
                time.sleep(pause)
            terminal.expect(r">>>\Z")  # a terminal drops unread output at Ctrl-C, so "[stopped]" may be gone
        terminal.type("/stats\r/bye\r")
        assert terminal.exit_code() == 0
        assert "Messages  8" in terminal.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_terminal_as_it_was(mock, number):
    mock.script(count=["**1**, 2, 3", {"wait": "never"}])
    with Terminal("chat", MODEL, "-p", "count") as terminal:
        terminal.expect("1, 2, 3")
        terminal.process.kill(number)
        assert terminal.exit_code() == 128 + number
        modes = termios.tcgetattr(terminal.process.child_fd)[3]
        assert modes & termios.ECHO and modes & termios.ICANON


def test_commands(mock):
    with chat("--system", "Be brief.") as terminal:
        assert all(name in terminal.enter("/?") for name in ("/think", "/system", "/save", "/load", "/stats"))
        assert terminal.enter("/system").endswith("Be brief.")
        assert terminal.enter("/thi\t").endswith("Thinking is on.")
        terminal.enter("one two")
        assert mock.requests[-1]["chat_template_kwargs"] == {"enable_thinking": True}
        assert "Context   11 of 8192 tokens\nPrompt    4 tokens, 1 reused, 0.25 s" in terminal.enter("/stats")

        terminal.enter("/think off")
        terminal.enter('/system """Be\rlong."""')
        terminal.enter("three")
        assert mock.last_contents == ["Be\nlong.", "one two", "Noted.", "three"]
        assert mock.requests[-1]["chat_template_kwargs"] == {"enable_thinking": False}
        terminal.enter("/clear")
        terminal.enter("four")
        assert mock.last_contents == ["Be\nlong.", "four"]

        terminal.enter("/system off")
        assert "Did you mean /clear?" in terminal.enter("/claer")
        assert "takes on or off" in terminal.enter("/think hard about it")
        assert "takes nothing" in terminal.enter("/clear this up for me")
        terminal.enter("five")
        assert mock.last_contents == ["four", "Noted.", "five"]


def test_save_and_load(mock, chats, tmp_path):
    (notes := tmp_path / "notes.json").write_text('{"mine": 1}')
    with chat(size=(24, 200)) as terminal:
        assert "no saved chats" in terminal.enter("/load")
        assert "/save NAME" in terminal.enter("/save")
        shown = terminal.enter(f"/load '{shutil.copy(FORMATS / 'chat-v1.json', tmp_path)}'")
        assert "... One word.\nModèle.\n\nLoaded 2 messages, written with demo. Thinking is on." in shown

        terminal.enter("/save french")
        saved = chats / "french.json"
        assert saved.read_bytes() == (FORMATS / "chat-v1.json").read_bytes()
        assert stat.S_IMODE(saved.stat().st_mode) == 0o600
        terminal.enter("Thanks")
        assert "Saved 4 messages" in terminal.enter("/save")

        terminal.enter("/clear")
        terminal.type("/save french\r")
        terminal.expect(r"Replace the saved chat french\? \[y/N\]")
        assert "Nothing was saved" in terminal.enter("")
        assert "not a chat to replace" in terminal.enter(f"/save {notes}")
        assert "Cannot write" in terminal.enter(f"/save {tmp_path}/missing/chat.json")
        assert notes.read_text() == '{"mine": 1}'

        assert re.search(r"\nfrench +How do I say", terminal.enter("/load"))
        terminal.enter("/load fr\t")
        assert "is not a saved chat" in terminal.enter(f"/load {notes}")
        assert "no saved chat at" in terminal.enter("/load german")
        terminal.enter("Again")
        assert mock.last_contents[0] == "Be brief."
        assert mock.last_contents[2:] == ["**Modèle.**", "Thanks", "Noted.", "Again"]


def test_a_full_context_drops_the_oldest_turns_and_says_so(mock, home):
    with chat("--ctx", 40, "--system", "Rules") as terminal:
        for word in "abc":
            assert "context" not in terminal.enter(f"{word} " * 10)
        assert "has 51 tokens, and the context holds 40" in terminal.enter("x " * 50)
        assert "context" not in terminal.enter("d")
        assert len(mock.last_contents) == 8

        assert "no longer sees the first 6 messages" in terminal.enter("e " * 10)
        assert mock.last_contents == ["Rules", "d", "Noted.", "e " * 10]
        assert "10, of which the first 6 no longer fit" in terminal.enter("/stats")
        assert "Saved 10 messages" in terminal.enter("/save all")


def test_escape_sequences_never_reach_the_terminal(mock, home, tmp_path):
    turns = [{"role": role, "content": ESCAPES} for role in ("system", "user", "assistant")]
    saved = {"format": "dspark-chat", "version": 1, "model": ESCAPES, "messages": turns}
    (tmp_path / "chat.json").write_text(json.dumps(saved))
    reply = [{"thought": ESCAPES}, f"{ESCAPES}\n```sh\n{ESCAPES}\n```\n|a|\n|-|\n|{ESCAPES}|"]
    mock.script(go=reply, refuse=[{"error": ESCAPES}], die=[{"die": f"error: {ESCAPES}"}])
    with chat(size=(24, 200)) as terminal:
        assert terminal.enter("go").count("A]0;titleB") == 4
        assert terminal.enter(f"/load {tmp_path}/chat.json").count("A]0;titleB") == 3
        assert "A]0;titleB" in terminal.enter("/system")
        assert "refused the request: A]0;titleB" in terminal.enter("refuse")
        terminal.type("die\r")
        assert terminal.exit_code() == 1
        assert "error: A]0;titleB" in terminal.text
        assert not re.search(r"\x1b\]|\x1b\[2J|\x9b|\x07", terminal.raw)


def test_the_conversation_is_saved_when_the_engine_dies(mock, chats):
    mock.script(die=["Half a", {"die": "error: out of memory"}])
    with chat() as terminal:
        terminal.enter("Hello")
        terminal.type("die\r")
        assert terminal.exit_code() == 1
        assert "out of memory" in terminal.text
        name = re.search(r"--load (\S+)", terminal.text)[1]
    messages = json.loads((chats / f"{name}.json").read_text())["messages"]
    assert [message["content"] for message in messages] == ["Hello", "Noted.", "die", "Half a"]


def test_a_chat_whose_output_is_piped_writes_only_plain_replies(mock, tmp_path):
    mock.script(go=["**plain**"])
    line = f"{shlex.join([*DSPARK, 'chat', str(MODEL)])} > {tmp_path}/out"
    with Terminal(line, command=["sh", "-c"]) as terminal:
        terminal.at_prompt().enter("go")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    assert (tmp_path / "out").read_text() == "**plain**\n"


def test_a_dumb_terminal_gets_plain_text(mock):
    mock.script(go=["**plain**"])
    with chat(TERM="dumb") as terminal:
        assert "**plain**" in terminal.enter("go")
        terminal.enter('"""one\rtwo"""')
        assert mock.last_contents[-1] == "one\ntwo"
        assert "\x1b" not in terminal.raw
