"""--file, /file and the progress of a long prompt, with scripted replies."""

import pytest
from harness import ROOT, dspark, refusal
from hypothesis import given
from hypothesis import strategies as st
from mock_engine import MockEngine
from sample_documents import SCAN, paragraph, write_docx, write_pdf
from terminal import Terminal

from dspark.cli.chat.attachments import Attachment, join_message, split_message

MODEL = ROOT / "tests/formats/target-v1.gguf"


@pytest.fixture
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return MockEngine(tmp_path / "engine", monkeypatch)


def fenced(name, text):
    return f"File: {name}\n```\n{text}\n```\n\n"


def test_files_come_before_the_question_however_they_were_saved(mock, tmp_path):
    encodings = ["utf-8", "utf-8-sig", "utf-16"]
    for encoding in encodings:
        (tmp_path / encoding).write_text("  模型 é\nsecond\n", encoding=encoding, newline="\r\n")
    dspark("chat", MODEL, *(f"--file={name}" for name in encodings), "-p", "Compare")
    assert mock.last_contents == ["".join(fenced(name, "  模型 é\nsecond") for name in encodings) + "Compare"]


def test_an_unusable_file_is_refused_by_name(mock, tmp_path):
    (tmp_path / "long.txt").write_text("word " * 300)
    (tmp_path / "empty.txt").touch()
    for name, message in [
        (MODEL, f"{MODEL} is not text"),
        ("long.txt", "long.txt is too large: it has 304 tokens, and the context of 256 has room for 192"),
        ("empty.txt", "empty.txt is empty"),
        ("*.md", "No file matches *.md"),
        ("/dev/zero", "/dev/zero is not text"),
        ("missing.txt", "no file at missing.txt"),
    ]:
        assert message in refusal("chat", MODEL, "--ctx", 256, "--file", name, "-p", "Hi")


def test_a_folder_of_documents(mock, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    write_pdf(folder / "a.pdf", "First")
    write_docx(folder / "b.docx", paragraph("Second"))
    write_docx(folder / "blank.docx", "")
    (folder / ".env").write_text("KEY=1")
    notes = dspark("chat", MODEL, "-f", "papers", "-p", "Compare").stderr
    assert notes.splitlines()[0] == "Left out: 1 empty (papers/blank.docx); 1 hidden (papers/.env)."
    assert mock.last_contents == [fenced("papers/a.pdf", "First") + fenced("papers/b.docx", "Second") + "Compare"]
    write_pdf(folder / "c.pdf", SCAN)
    assert "papers/c.pdf has no text" in refusal("chat", MODEL, "-f", "papers", "-p", "Compare")


@pytest.mark.parametrize(
    "arguments",
    [
        [MODEL, "-f", "__init__.py", "-f", "a.py", "-f", "b.py", "-p", "Review these"],
        [MODEL, "-f", "*.py", "-p", "Review these"],
        [MODEL, "-f", "__init__.py", "a.py", "b.py", "-p", "Review these"],
        ["-f", "__init__.py", "a.py", "b.py", "-p", "Review these"],
        ["-f", "__init__.py", "a.py", "b.py", MODEL, "Review these"],
    ],
)
def test_the_files_of_a_wildcard_are_read_whatever_the_shell_made_of_it(mock, tmp_path, config, arguments):
    config.write_text(f"model = '{MODEL}'")
    for name, text in {"__init__.py": "", "a.py": "A", "b.py": "B"}.items():
        (tmp_path / name).write_text(text)
    assert "Left out: 1 empty (__init__.py)." in dspark("chat", *arguments).stderr
    assert mock.last_contents == [fenced("a.py", "A") + fenced("b.py", "B") + "Review these"]


def test_a_word_that_may_be_a_file_is_not_guessed_at(mock, tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).write_text("code")
    assert 'as -p "TEXT"' in refusal("chat", MODEL, "-f", "a.py", "b.py", "Review")
    dspark("chat", MODEL, "Explain", "a.py", "-f", "a.py")
    assert mock.last_contents == [fenced("a.py", "code") + "Explain a.py"]


def test_files_that_do_not_fit_together_are_refused_with_the_largest(mock, tmp_path):
    for name, words in {"a.txt": 50, "b.txt": 150, "c.txt": 100}.items():
        (tmp_path / name).write_text("word " * words)
    command = ("chat", MODEL, "--ctx", 256, "-f", "*.txt", "-p", "Hi")
    assert "Largest: b.txt (154 tokens), c.txt (104 tokens), a.txt (54 tokens)." in refusal(*command)
    (tmp_path / "d.txt").write_text("word " * 4000)
    assert "Largest: d.txt (20.0 kB), b.txt (750 bytes)" in refusal(*command)


def test_paths_complete_and_follow_up_questions_see_the_file(mock, tmp_path):
    (tmp_path / "my docs").mkdir()
    for name in ("my docs/plan.txt", "a.md", "b.md"):
        (tmp_path / name).write_text(name.upper())
    with Terminal("chat", MODEL) as terminal:
        terminal.at_prompt().type("/file my\t")
        terminal.expect("my docs/")
        assert "Added my docs/plan.txt" in terminal.enter("\t")
        assert "no file at missing" in terminal.enter("/file a.md missing")
        assert terminal.enter("/file").endswith("includes my docs/plan.txt.")
        terminal.enter("What?")
        terminal.enter("/file *.md")
        terminal.enter("And?")
        terminal.enter("/edit Why?")
    first, second = fenced("my docs/plan.txt", "MY DOCS/PLAN.TXT"), fenced("a.md", "A.MD") + fenced("b.md", "B.MD")
    assert mock.last_contents == [first + "What?", "Noted.", second + "Why?"]


def test_a_file_outlasts_the_messages_that_a_full_context_drops(mock, tmp_path):
    (tmp_path / "notes").write_text("fact")
    with Terminal("chat", MODEL, "--ctx", 40, "--file", "notes") as terminal:
        terminal.at_prompt().enter("a " * 20)
        assert "no longer sees the first 2 messages (--ctx)" in terminal.enter("b " * 20)
        assert mock.last_contents == [fenced("notes", "fact") + "b " * 20]
        assert "the first 4 messages or notes" in terminal.enter("c " * 37)


def test_a_long_prompt_shows_its_progress_and_the_time_left(mock):
    mock.script(go=[{"progress": [0, 2000]}, {"wait": "a"}, {"progress": [512, 2000]}, {"wait": "b"}, "Done."])
    with Terminal("chat", MODEL) as terminal:
        terminal.at_prompt().type("go\r")
        terminal.expect("Reading the prompt.* 0 of 2000 tokens")
        mock.release("a")
        terminal.expect(r"512 of 2000 tokens, \d+:\d\d left")
        mock.release("b")
        assert ">>> go\nDone.\n[7 tokens" in terminal.at_prompt().text


@given(st.lists(st.text("`\nFile: a", min_size=1), max_size=3), st.text("`\nab"))
def test_files_can_be_told_from_the_question_again(texts, question):
    files = [Attachment("name", text) for text in texts]
    assert split_message(join_message(files, question)) == (files, question)
