"""What a server gives the requests of other programs, which do not read the user's settings themselves."""

import json
from pathlib import Path

from dspark.runtime.launch.config import SAMPLING, is_preset, load_settings, own_settings
from dspark.runtime.schemas import load_schema
from dspark.runtime.server.command import CHAT_DEFAULTS, Flags

OF_PRESETS = ("system", "schema", "think", "max_tokens")
"""For a plain model, these are the terminal's alone: an app that asks for it expects the model as it is."""
ENGINE_NAMES = {"temperature": "temp", "max_tokens": "n-predict"}


def request_defaults(name: str) -> Flags:
    """llama-server's flags for the settings of a model or a preset."""
    chosen = load_settings(name, SAMPLING + (OF_PRESETS if is_preset(name) else ()))
    if not is_preset(name):  # an app that asks for a model of Ollama's expects it as Ollama serves it
        chosen |= {key: value for key, value in own_settings(name).items() if key in OF_PRESETS}
    chat: dict[str, object] = {"system": system} if (system := chosen.pop("system", None)) else {}
    if schema := chosen.pop("schema", None):
        chat["schema"] = load_schema(Path(schema))
    flags = {"reasoning": "on"} if chosen.pop("think", False) else {}
    flags |= {ENGINE_NAMES.get(key, key.replace("_", "-")): str(value) for key, value in chosen.items()}
    return flags | ({CHAT_DEFAULTS: json.dumps(chat)} if chat else {})
