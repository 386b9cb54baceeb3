"""Conversations as JSON files that only their owner can read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file

CHAT_FORMAT = "dspark-chat"
CHAT_VERSION = 1
LARGEST_BYTES = 64_000_000

Message = dict[str, str]


@dataclass(frozen=True)
class SavedChat:
    model: str
    think: bool
    system: str | None
    turns: list[Message]


def message(role: str, text: str) -> Message:
    return {"role": role, "content": well_formed(text)}


def well_formed(text: str) -> str:
    """Bytes that are not UTF-8 reach Python as lone surrogates, which no file or JSON parser takes."""
    return text.encode(errors="replace").decode()


def chat_path(name: str) -> Path:
    """A plain name is kept under the home. One with a slash, or that ends in .json, is a path."""
    if name.endswith(".json") or Path(name).name != name:
        return Path(name).expanduser().absolute()
    return paths.home() / "chats" / f"{name}.json"


def chat_names() -> list[str]:
    return sorted(file.stem for file in paths.home().glob("chats/*.json"))


def save_chat(path: Path, chat: SavedChat) -> None:
    if path.parent == paths.home() / "chats":
        paths.stored("chats").chmod(0o700)
    messages = [message("system", chat.system), *chat.turns] if chat.system else chat.turns
    data = {"format": CHAT_FORMAT, "version": CHAT_VERSION, "model": well_formed(chat.model), "think": chat.think}
    with whole_file(path) as partial:
        partial.touch(0o600)
        text = json.dumps(data | {"messages": messages}, indent=1, ensure_ascii=False)
        partial.write_text(f"{text}\n", encoding="utf-8")


def load_chat(path: Path) -> SavedChat:
    data = _read(path)
    if not isinstance(data, dict) or data.get("format") != CHAT_FORMAT or not isinstance(data.get("version"), int):
        raise _unusable(path, f'it lacks "format": "{CHAT_FORMAT}" or a whole number as "version"')
    if data["version"] > CHAT_VERSION:
        raise DsparkError(
            f"{path} has format version {data['version']}, and this dspark reads up to {CHAT_VERSION}.",
            "Upgrade dspark.",
        )
    if not isinstance(data.get("think", False), bool):
        raise _unusable(path, '"think" is neither true nor false')
    if not isinstance(data.get("messages"), list):
        raise _unusable(path, 'it has no list of "messages"')

    turns = []
    for number, entry in enumerate(data["messages"], 1):
        roles = ("user", "assistant", "system") if number == 1 else ("user", "assistant")
        if not isinstance(entry, dict) or entry.get("role") not in roles or not isinstance(entry.get("content"), str):
            raise _unusable(path, f'message {number} needs a "role" ({" or ".join(roles)}) and text as "content"')
        turns.append(message(entry["role"], entry["content"]))
    system = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else None
    return SavedChat(str(data.get("model") or ""), data.get("think", False), system, turns)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise DsparkError(f"There is no saved chat at {path}.", "/load alone lists the saved chats.")
    if path.stat().st_size > LARGEST_BYTES:
        raise _unusable(path, "it is too large")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _unusable(path, f"it is not JSON ({error})") from error


def _unusable(path: Path, reason: str) -> DsparkError:
    return DsparkError(f"{path} is not a saved chat: {reason}.", "Correct it, or name a file that /save wrote.")
