"""Every setting, once. The commands' options, the settings file, the variables and `serve()` are made from this."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server.command import KvType
from dspark.runtime.server.process import LOOPBACK

TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Setting(NamedTuple):
    kind: type
    help: str
    metavar: str | None = None
    """What stands for the value in --help."""
    default: Any = None
    low: float = -math.inf
    high: float = math.inf
    choices: Sequence[str] = ()
    """For text, all that it may be. For a number, the words that it may be instead."""

    @property
    def names_model(self) -> bool:
        return self.metavar == "MODEL"

    def parse(self, value: Any, where: str) -> Any:
        """Takes text for every kind, as that is all a variable has."""
        text = str(value).strip().lower()
        with suppress(ValueError, KeyError):
            if text in self.choices or (self.choices and self.kind is str):
                return self.choices[self.choices.index(text)]
            if self.kind is bool:
                return TRUTHS[text]
            if self.kind is list:
                items = re.split(r"\s*,\s*", value) if isinstance(value, str) else value
                if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
                    return list(items)
            elif self.kind in (int, float):
                if self.low <= (number := self.kind(text)) <= self.high and math.isfinite(number):
                    return number
            elif isinstance(value, str | os.PathLike):
                return os.fspath(value)
        raise DsparkError(f"{where} cannot be {value!r}.", f"Use {self._wanted()}.")

    def _wanted(self) -> str:
        if self.choices and self.kind is str:
            return f"one of: {', '.join(self.choices)}"
        limits = f" from {self.low} " + (f"to {self.high}" if self.high < math.inf else "up")
        limits *= self.low > -math.inf
        words = {
            bool: "true or false",
            int: f"a whole number{limits}",
            float: f"a number{limits}",
            list: "a list of texts",
        }
        return ", or ".join([words.get(self.kind, "text in quotes"), *self.choices])


RUN_SETTINGS = {
    "base": Setting(str, "The base of a LoRA adapter, in place of the one that it names.", "MODEL"),
    "draft": Setting(str, "A DSpark draft, or a small model of the same family.", "MODEL"),
    "no_draft": Setting(bool, "Decode with neither a draft nor n-gram lookup.", default=False),
    "draft_length": Setting(
        str,
        "Drafted tokens per round, 0 to 7; auto follows measured speed.",
        "auto|N",
        "auto",
        choices=("auto", *"01234567"),
    ),
    "ctx": Setting(
        int, "Context size in tokens; auto takes up to 32768, as memory allows.", "auto|N", "auto", 16, 2**24, ["auto"]
    ),
    "kv_type": Setting(
        str,
        "The context's cache; auto takes q8_0 where it is faster, or f16 would not fit in memory.",
        default=KvType.auto,
        choices=list(KvType),
    ),
    "threads": Setting(int, "CPU threads. Default: chosen for this processor.", "N", low=1, high=512),
    "backend": Setting(
        str, "Where to compute; auto takes a GPU only if it beats the CPU.", default=Backend.auto, choices=list(Backend)
    ),
}
"""How a model runs."""
REPLY_SETTINGS = {
    "system": Setting(str, "The system prompt.", "TEXT"),
    "schema": Setting(Path, "Answer in JSON that keeps to this JSON Schema.", "FILE"),
    "think": Setting(bool, "Let the model reason first.", default=False),
    "max_tokens": Setting(int, "The limit per reply.", "N", low=1, high=2**30),
}
"""What kind of reply is asked for."""
SAMPLING = {
    "temperature": Setting(float, "0 always takes the likeliest token.", "T", low=0),
    "top_p": Setting(float, "Keep the likeliest tokens that add up to P.", "P", low=0, high=1),
    "top_k": Setting(int, "Keep the K likeliest tokens; 0 keeps all.", "K", low=0, high=2**30),
    "min_p": Setting(float, "Keep tokens at least P times as likely as the best.", "P", low=0, high=1),
    "repeat_penalty": Setting(float, "Above 1, makes recent tokens less likely.", "R", low=0.01),
    "presence_penalty": Setting(float, "Subtracted from the logit of each recent token.", "X"),
    "frequency_penalty": Setting(float, "The same, once for each time that it occurred.", "X"),
    "seed": Setting(int, "Makes replies repeat.", "N", low=0, high=2**32 - 2),
}
"""Each goes into a request under its name."""
CHAT_SETTINGS = {
    "no_history": Setting(bool, "Write nothing of this chat to disk, except what you save by name.", default=False),
}
SERVE_SETTINGS = {
    "host": Setting(str, "Any address but loopback needs an API key.", "H", LOOPBACK),
    "port": Setting(int, "0 picks a free one.", "N", 8080, 0, 65535),
    "api_key_file": Setting(Path, "Holds the key that clients must send. Or set DSPARK_API_KEY.", "F"),
    "allow_origin": Setting(list, "Let web pages from this origin call the server. Repeatable.", "O"),
    "parallel": Setting(int, "Requests at once; more wait.", "N", 2, 1, 64),
    "idle": Setting(int, "Free the memory when unused; 0 is never.", "SECONDS", 0, 0, 2_000_000),
}
SETTINGS = {
    "model": Setting(
        str,
        "A pinned name such as demo, a preset, a Hub repository, a folder, a GGUF file, or ollama:NAME.",
        "MODEL",
        DEFAULT_MODEL,
    ),
    **RUN_SETTINGS,
    **REPLY_SETTINGS,
    **SAMPLING,
    **CHAT_SETTINGS,
    **SERVE_SETTINGS,
}
DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}


def flag_name(name: str) -> str:
    """As the command line and the settings file spell it."""
    return name.replace("_", "-")


def parse_settings(values: Mapping[str, Any], label: str = "--{}") -> dict[str, Any]:
    """`label` is how an error names a setting, with {} for its flag's name."""
    return {name: SETTINGS[name].parse(value, label.format(flag_name(name))) for name, value in values.items()}
