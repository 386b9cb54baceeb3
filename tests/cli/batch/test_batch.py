"""batch, with scripted replies. The script goes by the last word of a prompt."""

import csv
import json
import shutil
import signal
import subprocess
import tracemalloc
from contextlib import contextmanager

import pytest
from harness import DSPARK, ROOT, dspark, refusal, wait_for
from mock_engine import MockEngine

from dspark.cli.batch.answers import Answer
from dspark.cli.batch.inputs import Row
from dspark.cli.batch.journal import open_journal

MODEL = ROOT / "tests/formats/target-v1.gguf"
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "tags": {"type": "array"}}}


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return MockEngine(tmp_path / "engine", monkeypatch)


def write(name, text):
    with open(name, "w", encoding="utf-8") as file:
        file.write(text)


def arguments(source="in.csv", template="Say {word}", output="out.csv"):
    return ["batch", source, "--model", str(MODEL), "-p", template, "-o", output]


def table(name="out.csv", **options):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **options))


def lines(name="out.jsonl"):
    with open(name, encoding="utf-8") as file:
        return list(map(json.loads, file))


def prompts(mock):
    """Those of the rows. The request that shares the prefix names its slot."""
    return [request["messages"][-1]["content"] for request in mock.requests if "id_slot" not in request]


def has_asked(mock, prompt):
    log = mock.folder / "requests.jsonl"
    return log.exists() and json.dumps(prompt) in log.read_text()


@contextmanager
def running(*words):
    with subprocess.Popen([*DSPARK, *words], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_answers_come_beside_their_rows_and_in_their_order(mock):
    words = [f"w{number}" for number in range(40)]
    write("in.csv", "id,word\n" + "".join(f"{number},{word}\n" for number, word in enumerate(words)))
    mock.script(**{word: [word.upper()] for word in words} | {"w0": [{"wait": "go"}, "W0"]})
    with running(*arguments(), "--system", "Be brief.", "--temperature", "0") as process:
        wait_for(lambda: has_asked(mock, "Say w39"))  # a slow row holds up no other
        assert "Another batch is writing out.csv" in refusal(*arguments())
        mock.release("go")
        assert process.wait() == 0
    assert table() == [["id", "word", "answer", "error"], *([word[1:], word, word.upper(), ""] for word in words)]

    first, *rest = mock.requests
    assert [message["content"] for message in first["messages"]] == ["Be brief.", "Say "]
    assert {(request["store_prompt"], request["temperature"]) for request in rest} == {(False, 0)}
    flags = " ".join(first["arguments"])
    assert "--parallel 16" in flags and "--prompt-dir" not in flags and "--spec-type" not in flags


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_batch_goes_on(mock, tmp_path, stop):
    write("in.csv", "word\na\nb\nslow\nc\nd\nstuck\n")
    mock.script(slow=[{"wait": "go"}, "Late."], stuck=[{"wait": "go"}, "Late."], b=["Two\nlines."])
    with running(*arguments(), "--parallel", "1") as process:
        wait_for(lambda: has_asked(mock, "Say stuck"))  # a row starts only once an earlier answer is on disk
        process.send_signal(stop)
        assert process.wait() and "Traceback" not in process.stderr.read()
    before = len(prompts(mock))
    if stop == signal.SIGKILL:
        with open("out.csv", "a") as file:
            file.write('slow,"half a')
    mock.release("go")

    assert "Going on" in dspark(*arguments()).stderr
    assert [row[:2] for row in table()[1:]] == [
        ["a", "Noted."],
        ["b", "Two\nlines."],
        ["slow", "Late."],
        ["c", "Noted."],
        ["d", "Noted."],
        ["stuck", "Late."],
    ]
    assert {"Say slow", "Say stuck"} <= set(again := prompts(mock)[before:]) and len(again) <= 3

    finished, asked = table(), len(mock.requests)
    assert "already has all 6 answers" in dspark(*arguments()).stderr
    assert (table(), len(mock.requests)) == (finished, asked)
    assert b"Noted." not in (tmp_path / ".out.csv.batch").read_bytes()


def test_a_failed_row_has_its_cause_and_is_tried_again(mock):
    rows = [{"word": "a"}, {"word": "bad"}, {"other": 1}, {"word": "long " * 99}, {"word": "loop"}, {"word": "mute"}]
    write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + "{oops\n[1]\n")
    loop = {"finish_reason": "length", "stopped": "repetition"}
    mock.script(bad=[{"error": "minimum is not met"}], loop=["la la", {"final": loop}], mute=[])
    command = arguments("in.jsonl", output="out.jsonl")
    assert "7 of 8 rows failed. Row 2: " in refusal(*command, "--ctx", 64)
    good, *failed = lines()
    assert good == {"word": "a", "answer": "Noted."}
    causes = [
        "minimum",
        "has no word",
        "100 tokens",
        "repeating",
        "without an answer",
        "Line 7 is not",
        "Line 8 is not",
    ]
    assert [cause in row["error"] for cause, row in zip(causes, failed, strict=True)] == [True] * 7

    before = len(prompts(mock))
    mock.script()
    write("in.jsonl", "".join(json.dumps({"word": "new"} | row) + "\n" for row in rows))
    dspark(*command, "--ctx", 256)
    assert [row["answer"] for row in lines()] == ["Noted."] * 6 and len(prompts(mock)) - before == 5


def test_a_dead_engine_fails_no_row(mock):
    write("in.csv", "word\na\nb\n")
    mock.script(b=[{"die": "error: out of memory"}])
    assert "out of memory" in refusal(*arguments())
    mock.script()
    dspark(*arguments())
    assert table()[1:] == [["a", "Noted.", ""], ["b", "Noted.", ""]]


def test_a_schemas_fields_become_columns(mock):
    write("in.csv", "word,name\nfull,x\npart,y\ncut,z\nmore,w\n")
    write("schema.json", json.dumps(PERSON))
    mock.script(
        full=['{"tags": ["é"], "name": "Ann"}'],
        part=['{"name": "Bo"}'],
        cut=['{"name": "C', {"final": {"finish_reason": "length"}}],
        more=['{"age": 3}'],
    )
    assert "2 of 4 rows failed" in refusal(*arguments(), "--schema", "schema.json", "--max-tokens", 7)
    assert table() == [
        ["word", "name", "name_2", "tags", "error"],
        ["full", "x", "Ann", '["é"]', ""],
        ["part", "y", "Bo", "", ""],
        ["cut", "z", "", "", "The reply was cut at --max-tokens."],
        ["more", "w", "", "", 'The reply does not keep to the schema: {"age": 3}'],
    ]
    assert mock.requests[-1]["response_format"]["json_schema"]["schema"] == PERSON


def test_an_answer_without_fixed_fields_stays_whole(mock):
    write("in.jsonl", '{"word": "a", "id": 12345678901234567890, "odd": "\\ud83d\\u2028"}\n')
    write("schema.json", json.dumps(PERSON | {"additionalProperties": True}))
    mock.script(a=['{"age": 3}'])
    dspark(*arguments("in.jsonl", "{{{id}}} {odd} {word}", "out.jsonl"), "--schema", "schema.json")
    assert lines() == [{"word": "a", "id": 12345678901234567890, "odd": "\ud83d\u2028", "answer": {"age": 3}}]
    assert prompts(mock) == ["{12345678901234567890} ?\u2028 a"]


def test_formulas_stay_text_and_the_file_stays_excels(mock, tmp_path):
    (tmp_path / "in.csv").write_text("word;@n\n=1+1;-2,5\nb;+A1\n", encoding="utf-8-sig")
    mock.script(b=["=cmd|' /C calc'!A0", {"final": {"finish_reason": "length"}}])
    assert "stopped at --max-tokens in 1 row." in dspark(*arguments(), "--max-tokens", 7).stderr
    assert table(delimiter=";") == [
        ["\ufeffword", "'@n", "answer", "error"],
        ["'=1+1", "-2,5", "Noted.", ""],
        ["b", "'+A1", "'=cmd|' /C calc'!A0", ""],
    ]
    assert "Say =1+1" in prompts(mock)


def test_each_file_of_a_folder_is_a_row(mock, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for name, text in {"a.md": "first", "b.html": "<p>second</p>", "c.pdf": "%PDF-1.4 broken", ".key": "x"}.items():
        (folder / name).write_text(text)
    mock.script(second=["Two."])
    for _ in range(2):  # the output is in the folder, and is no row
        said = refusal(*arguments("notes", "{file} says {text}", "notes/out.jsonl"))
        assert "Left out" in said and "1 of 3 rows failed" in said
    first, second, third = lines("notes/out.jsonl")
    assert [first, second] == [{"file": "notes/a.md", "answer": "Noted."}, {"file": "notes/b.html", "answer": "Two."}]
    assert "c.pdf" in third["error"] and sorted(prompts(mock)) == ["notes/a.md says first", "notes/b.html says second"]


def test_no_file_of_the_users_is_overwritten(tmp_path):
    write("in.csv", "word\na\n")
    write("out.csv", "mine")
    assert "out.csv exists" in refusal(*arguments())
    assert "both the input and the output" in refusal(*arguments(output="in.csv"))
    assert table() == [["mine"]] and not list(tmp_path.glob(".*.batch"))

    (tmp_path / "out.csv").unlink()
    dspark(*arguments())
    assert "answers for another template" in refusal(*arguments(template="Shout {word}"))
    write("in.csv", "word\nb\n")
    assert "the input has changed" in refusal(*arguments())
    write("out.csv", "edited")
    assert "has been changed" in refusal(*arguments()) and table() == [["edited"]]

    (tmp_path / "out.csv").unlink()
    dspark(*arguments(template="Shout {word}"))
    assert table()[1] == ["b", "Noted.", ""]


def test_a_stopped_batch_of_version_1_goes_on(mock):
    write("in.csv", "word\nkept\nbad\n")
    write("out.csv", "")
    shutil.copy(ROOT / "tests/formats/batch-v1.sqlite", ".out.csv.batch")
    dspark(*arguments())
    assert table()[1:] == [["kept", "From version 1.", ""], ["bad", "Noted.", ""]]


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        tracemalloc.start()
        with open_journal(tmp_path / f"{count}.csv") as journal:
            journal.read_input(Row({"text": "x" * 1000}) for _ in range(count))
            journal.begin({})
            for number, _ in journal.unanswered():
                if number <= 20:
                    journal.record({number: Answer({"answer": "y"})})
        assert number == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3000) < peak(30) + 100_000
