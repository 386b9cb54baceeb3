"""Conversations as JSON files that only their owner can read."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs

from dspark.cli.chat.conversation import Conversation, Dropped, Message, message, tool_result, well_formed
from dspark.runtime import paths
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.files import whole_file, write_error
from dspark.runtime.server.client import ToolCall

CHAT_FORMAT = "dspark-chat"
CHAT_VERSION = 2
"""Version 2 adds tool calls. A chat without any is written as version 1, which every release opens."""
LARGEST_BYTES = 64_000_000


def chats_folder() -> Path:
    """It is outside DSPARK_HOME, which is a cache that users and their systems feel free to delete."""
    if chosen := os.environ.get("DSPARK_CHATS"):
        return Path(os.path.expanduser(chosen)).absolute()
    return platformdirs.user_data_path("dspark", appauthor=False, roaming=True) / "chats"


def _earlier_folder() -> Path:
    """Where earlier releases saved chats."""
    return paths.home() / "chats"


def _is_path(name: str) -> bool:
    return name.endswith(".json") or Path(name).name != name


def chat_path(name: str) -> Path:
    """Where a chat of this name is written. A name that has a slash, or that ends in .json, is a path."""
    if not name.strip() or not name.isprintable():
        raise DsparkError("A chat's name cannot be empty or hold a control character.", "Choose another name.")
    if not _is_path(name):
        return chats_folder() / f"{name}.json"
    try:
        return Path(name).expanduser().absolute()
    except RuntimeError as error:
        raise DsparkError(f"{name} starts with an unknown home folder.", "Write the path in full.") from error


def find_chat(name: str) -> Path:
    """Where a chat of this name is read from."""
    path = chat_path(name)
    earlier = _earlier_folder() / path.name
    return earlier if not _is_path(name) and not path.exists() and earlier.exists() else path


def chat_names() -> list[str]:
    """The names of all saved chats, with the most recently written first."""
    written = {}
    for file in (*_earlier_folder().glob("*.json"), *chats_folder().glob("*.json")):
        with suppress(OSError):
            written[file.stem] = file.stat().st_mtime_ns
    return sorted(written, key=written.__getitem__, reverse=True)


def save_chat(path: Path, chat: Conversation) -> None:
    if path.parent == chats_folder():
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise write_error(path, error) from error
    version = CHAT_VERSION if any(turn["role"] == "tool" or "tool_calls" in turn for turn in chat.turns) else 1
    data = {"format": CHAT_FORMAT, "version": version, "model": chat.model, "think": chat.think}
    if chat.options:
        data["options"] = chat.options
    if chat.dropped.messages:
        data["dropped"] = asdict(chat.dropped)
    data["messages"] = [message("system", chat.system), *chat.turns] if chat.system else chat.turns
    with whole_file(path) as partial:
        partial.touch(0o600)
        partial.write_text(well_formed(json.dumps(data, indent=1, ensure_ascii=False)) + "\n", encoding="utf-8")


def load_chat(path: Path) -> Conversation:
    data = _read(path)
    if not isinstance(data, dict) or data.get("format") != CHAT_FORMAT or not isinstance(data.get("version"), int):
        raise _unusable(path, f'it lacks "format": "{CHAT_FORMAT}" or a whole number as "version"')
    if data["version"] > CHAT_VERSION:
        raise DsparkError(
            f"{path} has format version {data['version']}, and this dspark reads up to {CHAT_VERSION}.",
            "Upgrade dspark.",
        )
    if not isinstance(think := data.get("think", False), bool):
        raise _unusable(path, '"think" is neither true nor false')
    if not isinstance(options := data.get("options", {}), dict):
        raise _unusable(path, '"options" is not an object')
    if not isinstance(data.get("messages"), list):
        raise _unusable(path, 'it has no list of "messages"')

    turns = [_message(path, number, entry) for number, entry in enumerate(data["messages"], 1)]
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else None
    dropped = _dropped(data.get("dropped"), len(turns))
    return Conversation(str(data.get("model") or ""), think, system, tuple(turns), options, dropped)


def _message(path: Path, number: int, entry: Any) -> Message:
    roles = ("user", "assistant", "tool", "system") if number == 1 else ("user", "assistant", "tool")
    if not isinstance(entry, dict) or entry.get("role") not in roles or not isinstance(entry.get("content"), str):
        raise _unusable(path, f'message {number} needs a "role" ({" or ".join(roles)}) and text as "content"')
    if entry["role"] == "tool":
        if not isinstance(entry.get("tool_call_id"), str):
            raise _unusable(path, f'message {number} needs text as "tool_call_id"')
        return tool_result(entry["tool_call_id"], entry["content"])
    with suppress(TypeError, KeyError):
        calls = [
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in entry.get("tool_calls") or ()
        ]
        if all(isinstance(part, str) for call in calls for part in call):
            return message(entry["role"], entry["content"], calls)
    raise _unusable(path, f'each call of message {number} needs an "id", and a "function" with "name" and "arguments"')


def _dropped(fields: Any, n_turns: int) -> Dropped:
    """The counts only save time. If editing the file has made them wrong, the next reply works them out again."""
    with suppress(TypeError):
        dropped = Dropped(**fields)
        if all(type(count) is int and count >= 0 for count in fields.values()) and dropped.messages < n_turns:
            return dropped
    return Dropped()


def _read(path: Path) -> Any:
    if not path.is_file():
        remedy = f"{did_you_mean(path.stem, chat_names())}In a chat, /load alone lists the saved chats."
        raise DsparkError(f"There is no saved chat at {path}.", remedy)
    if path.stat().st_size > LARGEST_BYTES:
        raise _unusable(path, "it is too large")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _unusable(path, f"it is not JSON ({error})") from error


def _unusable(path: Path, reason: str) -> DsparkError:
    return DsparkError(f"{path} is not a saved chat: {reason}.", "Correct it, or name another chat.")
