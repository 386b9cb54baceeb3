"""What a server gives the requests of other programs, which do not read the user's settings themselves."""

import json
from pathlib import Path

from dspark.runtime.schemas import load_schema
from dspark.runtime.server.command import CHAT_DEFAULTS, Flags
from dspark.runtime.settings.layers import is_preset, load_settings, own_settings
from dspark.runtime.settings.table import REPLY_SETTINGS, SAMPLING, flag_name

ENGINE_NAMES = {"temperature": "temp", "max_tokens": "n-predict"}


def request_defaults(name: str) -> Flags:
    """llama-server's flags for the settings of a model or a preset."""
    # For a plain model, the reply's settings are the terminal's alone: an app expects the model as it is.
    chosen = load_settings(name, SAMPLING | (REPLY_SETTINGS if is_preset(name) else {}))
    if not is_preset(name):  # an app that asks for a model of Ollama's expects it as Ollama serves it
        chosen |= {key: value for key, value in own_settings(name).items() if key in REPLY_SETTINGS}
    chat: dict[str, object] = {"system": system} if (system := chosen.pop("system", None)) else {}
    if schema := chosen.pop("schema", None):
        chat["schema"] = load_schema(Path(schema))
    flags = {"reasoning": "on"} if chosen.pop("think", False) else {}
    flags |= {ENGINE_NAMES.get(key, flag_name(key)): str(value) for key, value in chosen.items()}
    return flags | ({CHAT_DEFAULTS: json.dumps(chat)} if chat else {})
