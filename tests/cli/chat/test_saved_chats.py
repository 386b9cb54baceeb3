import json

import pytest
from harness import ROOT

from dspark.cli.chat.saved_chats import load_chat, save_chat
from dspark.runtime.errors import DsparkError

RELEASED = (ROOT / "tests/formats/chat-v1.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_of_version_1_is_read(tmp_path, encoding):
    (tmp_path / "chat.json").write_text(RELEASED, encoding=encoding, newline="\r\n")
    chat = load_chat(tmp_path / "chat.json")
    assert (chat.model, chat.think, chat.system) == ("demo", True, "Be brief.")
    assert [turn["content"] for turn in chat.turns] == ["How do I say 模型 in French?\nOne word.", "**Modèle.**"]


def test_a_chat_with_options_and_a_file_is_read_and_written_back(tmp_path):
    chat = load_chat(sample := ROOT / "tests/formats/chat-v1-options.json")
    assert chat.options == {"temperature": 0.2, "ctx": 256, "model": "demo"}
    assert [(file.name, file.text) for file in chat.files] == [("notes.md", "```\nBuy milk.\n```")]
    assert [turn["content"] for turn in chat.prompt()] == [chat.files[0].fenced() + "When?", "Today."]
    save_chat(tmp_path / "again.json", chat)
    assert (tmp_path / "again.json").read_bytes() == sample.read_bytes()


def test_a_chat_of_version_2_keeps_its_calls(tmp_path):
    chat = load_chat(sample := ROOT / "tests/formats/chat-v2.json")
    assert chat.prompt() == json.loads(sample.read_bytes())["messages"]
    save_chat(tmp_path / "again.json", chat)
    assert (tmp_path / "again.json").read_bytes() == sample.read_bytes()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 3}, "Upgrade dspark"),
        ({"version": "1"}, "whole number"),
        ({"format": None}, '"format"'),
        ({"think": "no"}, "neither true nor false"),
        ({"options": []}, "not an object"),
        ({"messages": {}}, "no list"),
        ({"messages": ["Hi"]}, "message 1 needs"),
        ({"messages": [{"role": "user", "content": None}]}, "message 1 needs"),
        ({"messages": [{"role": "system", "content": "a"}] * 2}, "message 2 needs"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "tool_call_id"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{"id": "a"}]}]}, "each call of message 1"),
    ],
)
def test_a_wrong_chat_is_refused_with_the_reason(tmp_path, change, reason):
    (tmp_path / "chat.json").write_text(json.dumps(json.loads(RELEASED) | change))
    with pytest.raises(DsparkError, match=reason):
        load_chat(tmp_path / "chat.json")


@pytest.mark.parametrize("data", [b"", RELEASED.encode()[:-20], b"\xff\x00\xfe", b"[" * 100_000], ids=range(4))
def test_a_file_that_is_not_json(tmp_path, data):
    (tmp_path / "chat.json").write_bytes(data)
    with pytest.raises(DsparkError, match="not JSON"):
        load_chat(tmp_path / "chat.json")


def test_half_a_surrogate_pair_can_be_saved_again(tmp_path):
    (tmp_path / "chat.json").write_text(RELEASED.replace("One word", "\\ud83d"), encoding="utf-8")
    save_chat(tmp_path / "again.json", chat := load_chat(tmp_path / "chat.json"))
    assert load_chat(tmp_path / "again.json") == chat
