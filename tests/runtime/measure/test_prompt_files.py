"""Prompt and task files, as people save them, and the checks of a task."""

import json

import pytest
from harness import ROOT

from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.prompts import load_prompts, questions
from dspark.runtime.measure.tasks import load_tasks
from dspark.runtime.text import read_text

FORMATS = ROOT / "tests/formats"
PROMPTS = ["Why is the sky blue?", "天空为什么是蓝色的？"]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS]
LAYOUTS = {
    "plain.txt": "\n".join(PROMPTS),
    "spaced.txt": f"\n  {PROMPTS[0]} \n\n \n{PROMPTS[1]}\n\n",
    "lines.jsonl": f"{LINES[0]}\n\n{LINES[1]}\n",
    "joined.jsonl": f"{LINES[0]}\n\ufeff{LINES[1]}\n",
    "pasted.jsonl": f"```json\n# mine\n{LINES[0]},\n// Chinese\n{LINES[1]}\n```",
    "lines.txt": "\n".join(LINES),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "list.json": json.dumps([{"Question": prompt} for prompt in PROMPTS], indent=2),
    "turns.jsonl": "\n".join(json.dumps({"turns": [prompt, "And then?"]}) for prompt in PROMPTS),
}


def texts(path):
    return [prompt.messages[-1]["content"] for prompt in load_prompts(path)]


def task(folder, **fields):
    (folder / "task.jsonl").write_text(json.dumps({"prompt": "?"} | fields))
    return load_tasks(folder / "task.jsonl")[0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(LAYOUTS[name], encoding=encoding, newline=newline)
            assert texts(tmp_path / name) == PROMPTS


def test_text_may_begin_with_a_bracket(tmp_path):
    (tmp_path / "a.txt").write_text("[urgent] Say hello.\n{name} is a placeholder.\n")
    assert texts(tmp_path / "a.txt") == ["[urgent] Say hello.", "{name} is a placeholder."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": "b}\n', "line 3: this is not valid JSON"),
        (b'{"prompt": "a"}\n{"title": "b"}\n', "line 2: there is no prompt"),
        (b'[{"prompt": "a"}, 7]', "item 2: there is no prompt"),
        (b'{"messages": "a"}', "not a list of messages"),
        (b'{"prompt": "a", "dspark_version": 3}', "Upgrade dspark"),
        (b'{"prompt": "a", "dspark_version": 2, "schema": "{}"}', '"schema" is not a JSON Schema'),
        (b'{"prompt": "a", "dspark_version": 2, "tools": {}}', '"tools" is not a list'),
        ('{"prompt": "天空"}'.encode("gbk"), "Save it as UTF-8"),
        (b"GGUF\3\0\0\0", "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(DsparkError, match=message):
        load_prompts(tmp_path / "a.jsonl")


def test_a_long_text_is_read_only_as_far_as_asked(tmp_path):
    (tmp_path / "a.txt").write_bytes("天".encode() * 100_000 + b"\xff")
    assert read_text(tmp_path / "a.txt", 5) == "天" * 5


def test_version_1_files():
    prompts = load_prompts(FORMATS / "prompts-v1.jsonl")
    assert [(prompt.kind, [m["role"] for m in prompt.messages]) for prompt in prompts] == [
        ("chat", ["user"]),
        ("own", ["system", "user"]),
        ("code", ["user"]),
    ]
    replies = ["It is 42.", "Yes.", "AB-12", '{"n": 1}', "Oslo", ""]
    tasks = load_tasks(FORMATS / "tasks-v1.jsonl")
    call = {"name": "get_time", "arguments": {"city": "Oslo"}}
    assert all(task.is_solved_by(reply, [call]) for task, reply in zip(tasks, replies, strict=True))


def test_version_2_files_carry_a_schema_or_tools():
    with_schema, with_tools = (prompt.fields for prompt in load_prompts(FORMATS / "prompts-v2.jsonl"))
    assert with_schema["response_format"]["json_schema"]["schema"]["required"] == ["name", "age"]
    assert with_tools["tools"][0]["function"]["name"] == "get_time"
    assert "tools" not in with_schema and "response_format" not in with_tools


def test_a_version_1_file_may_mean_something_else_by_schema(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Count the books.", "schema": "CREATE TABLE books (title)"}')
    assert load_prompts(tmp_path / "a.jsonl")[0].fields.keys() == {"messages"}


def test_kinds_alternate_and_a_short_list_comes_round_again():
    shipped = load_prompts(None)
    assert {prompt.kind for prompt in shipped[:7]} == {"chat", "code", "math", "edit", "chinese", "schema", "tools"}
    assert {len(prompt.schema["required"]) for prompt in shipped if prompt.kind == "schema"} == {7}
    assert all(prompt.tools for prompt in shipped if prompt.kind == "tools")
    assert len(questions(shipped)) == 2 * len(shipped)
    assert len({(question.temperature, question.seed) for question in questions(shipped[:1])}) == 24


def test_no_shipped_task_is_solved_by_silence_or_an_echo():
    tasks = load_tasks(None)
    assert len(tasks) >= 20
    assert {task.kind for task in tasks} == {"arithmetic", "format", "facts", "json", "tool call", "chinese"}
    assert not any(task.is_solved_by("", []) for task in tasks)
    assert not [task for task in tasks if task.is_solved_by(task.messages[-1]["content"], [])]


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        (
            {"answer": 85},
            ["47 + 38 = **85**.", "85.0", "共８５瓶", "90-85", "第1，85"],
            ["185", "-85", "85, no: 84", "8.5"],
        ),
        ({"answer": "1,200"}, ["$1200", "It is 1,200."], ["1,200,000", "1, 200"]),
        ({"answer": -3}, ["x = −3"], ["5-3"]),
        ({"answer": ["red", "红"]}, ["RED.", "是红色的"], ["hundred", "reddish"]),
        ({"answer": False}, ["False."], ["0"]),
        ({"exact": "yes"}, ["**Yes.**", " yes\n"], ["yes, it is", "no"]),
        ({"answer": "blue", "avoid": ["red"]}, ["blue"], ["red or blue"]),
        ({"pattern": "[A-Z]+"}, ["ABC\n"], ["abc", "ABC d"]),
        (
            {"json": {"a": [1, True]}},
            ['```json\n{"a": [1.0, true]}\n```'],
            ['{"a": [1, 1]}', "{'a': [1, True]}", "[" * 9999],
        ),
    ],
)
def test_checks(tmp_path, check, right, wrong):
    checked = task(tmp_path, **check)
    assert [reply for reply in right + wrong if checked.is_solved_by(reply, [])] == right


def test_a_tool_call_must_be_the_only_one_and_have_the_arguments(tmp_path):
    call = {"name": "light", "arguments": {"on": False}}
    checked = task(tmp_path, call=call, tools=[{"type": "function"}])
    assert checked.is_solved_by("", [call])
    for calls in (
        [],
        [call, call],
        [call | {"name": "lamp"}],
        [call | {"arguments": {"on": 0}}],
        [call | {"arguments": "{"}],
    ):
        assert not checked.is_solved_by(json.dumps(call), calls)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"anwser": 4}, "nothing to check"),
        ({"answer": ""}, "empty"),
        ({"answer": []}, "empty"),
        ({"pattern": "("}, "not a regular expression"),
        ({"call": {"name": "f"}}, "list the .tools"),
    ],
)
def test_a_task_that_cannot_be_checked_is_refused(tmp_path, check, message):
    with pytest.raises(DsparkError, match=message):
        task(tmp_path, **check)
