"""Settings that last. A DSPARK_ variable wins over a preset, that over the model's table, and that over the file's top."""

import math
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.host.backends import Backend
from dspark.runtime.models.resolve import DEFAULT_MODEL, may_be_borrowed
from dspark.runtime.server.command import KvType
from dspark.runtime.server.process import LOOPBACK
from dspark.runtime.text import read_text

TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
MODELS, PRESETS, MCP_SERVERS = "models", "presets", "mcpServers"
Place = tuple[str, ...]
"""The tables around a key, then the key."""


class Setting(NamedTuple):
    kind: type
    default: Any = None
    low: float = -math.inf
    high: float = math.inf
    choices: Sequence[str] = ()
    """For text, all that it may be. For a number, the words that it may be instead."""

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
    "base": Setting(str),
    "draft": Setting(str),
    "no_draft": Setting(bool, False),
    "draft_length": Setting(str, "auto", choices=("auto", *"01234567")),
    "ctx": Setting(int, "auto", 16, 2**24, choices=["auto"]),
    "kv_type": Setting(str, KvType.auto, choices=list(KvType)),
    "threads": Setting(int, None, 1, 512),
    "backend": Setting(str, Backend.auto, choices=list(Backend)),
}
COMMAND_SETTINGS = {
    "chat": {
        "system": Setting(str),
        "schema": Setting(Path),
        "think": Setting(bool, False),
        "max_tokens": Setting(int, None, 1, 2**30),
        "temperature": Setting(float, None, 0),
        "top_p": Setting(float, None, 0, 1),
        "top_k": Setting(int, None, 0, 2**30),
        "min_p": Setting(float, None, 0, 1),
        "repeat_penalty": Setting(float, None, 0.01),
        "presence_penalty": Setting(float),
        "frequency_penalty": Setting(float),
        "seed": Setting(int, None, 0, 2**32 - 2),
        "no_history": Setting(bool, False),
    },
    "serve": {
        "host": Setting(str, LOOPBACK),
        "port": Setting(int, 8080, 0, 65535),
        "api_key_file": Setting(Path),
        "allow_origin": Setting(list),
        "parallel": Setting(int, 2, 1, 64),
        "idle": Setting(int, 0, 0, 2_000_000),
    },
}
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "seed")
SETTINGS = {"model": Setting(str, DEFAULT_MODEL)} | RUN_SETTINGS | COMMAND_SETTINGS["chat"] | COMMAND_SETTINGS["serve"]


class Chosen(NamedTuple):
    value: Any
    origin: str
    """A variable's name, or a place in the file."""


Layer = dict[str, Chosen]


class Tables(NamedTuple):
    """The settings file. Names are in lower case."""

    top: Layer
    models: dict[str, Layer]
    presets: dict[str, Layer]


def config_path() -> Path:
    if chosen := os.environ.get("DSPARK_CONFIG"):
        return Path(os.path.expanduser(chosen)).absolute()
    return platformdirs.user_config_path("dspark", appauthor=False) / "config.toml"


def _settings_file() -> "_File":
    path = config_path()
    return _File(path, read_text(path) if path.exists() or os.environ.get("DSPARK_CONFIG") else "")


def mcp_server_tables() -> dict[str, Any]:
    """The file's mcpServers table, as it is written."""
    file = _settings_file()
    if not isinstance(servers := file.parse().get(MCP_SERVERS, {}), dict):
        raise file.mistake(
            (MCP_SERVERS,), f"{MCP_SERVERS} is not a table.", f"Describe each server under [{MCP_SERVERS}.NAME]."
        )
    return servers


def read_tables() -> Tables:
    file = _settings_file()
    path = file.path
    tables = Tables({}, {}, {})
    preset_places: dict[str, Place] = {}
    for place, value in _leaves(file.parse()):
        if place[0] == MCP_SERVERS:
            continue
        table, name = file.name_of(place)
        try:
            value = SETTINGS[name].parse(value, place[-1])
        except DsparkError as error:
            raise file.mistake(place, error.cause, error.remedy) from None
        if SETTINGS[name].kind is Path or (name in ("model", "base", "draft") and re.match(r"\.\.?[/\\]", value)):
            value = os.path.normpath(path.parent / os.path.expanduser(value))
        layer = (
            (tables.presets if place[0] == PRESETS else tables.models).setdefault(table, {}) if table else tables.top
        )
        if name in layer:
            raise file.mistake(place, f"{place[-1]} is set twice.", "Keep one of them.")
        layer[name] = Chosen(value, f"[{place[0]}.{table}]" if table else path.name)
        if place[0] == PRESETS and (name == "model" or table not in preset_places):
            preset_places[table] = place

    for preset, place in preset_places.items():
        if not (model := tables.presets[preset].get("model")):
            raise file.mistake(place, f"The preset {preset} names no model.", f'Add model = "{DEFAULT_MODEL}" to it.')
        if model.value.lower() in tables.presets.keys() - {preset}:
            raise file.mistake(place, f"{model.value} is a preset, and not a model.", "Name that preset's model.")
    return tables


def is_preset(name: str) -> bool:
    return name.lower() in read_tables().presets


def model_of(name: str) -> str:
    """A preset's model. Any other name stays as it is."""
    return str(preset["model"].value) if (preset := read_tables().presets.get(name.lower())) else name


def own_settings(model: str) -> dict[str, Any]:
    """The settings that come with a model of Ollama's. All of the user's win over them."""
    if not may_be_borrowed(model):
        return {}
    from dspark.runtime.launch.ollama_settings import ollama_settings

    return ollama_settings(model).values


def chosen_settings(model: str | None = None, names: Iterable[str] = SETTINGS, **given: Any) -> Layer:
    """Those of `names` that are set for `model`, which may be a preset. What is `given` comes from flags, and wins."""
    tables, names = read_tables(), list(names)
    preset = tables.presets.get((model or "").lower(), {})
    model = preset["model"].value if preset else model
    layers = [tables.top, *(tables.models.get(name, {}) for name in (_table_names(model) if model else ())), preset]
    layers.insert(0, {name: Chosen(value, "Ollama") for name, value in own_settings(model).items()} if model else {})
    if os.environ.get("DSPARK_API_KEY", "").strip():  # a variable, and so above the file
        layers = [{name: found for name, found in layer.items() if name != "api_key_file"} for layer in layers]
    layers += [dict(_variables(names)), {name: Chosen(value, "flag") for name, value in given.items()}]

    merged: Layer = {}
    for layer in layers:
        for name, opposite in (("draft", "no_draft"), ("no_draft", "draft")):
            if name in layer and layer[name].value:
                merged.pop(opposite, None)
        merged |= layer
    return {name: merged[name] for name in names if name in merged}


def load_settings(model: str | None = None, names: Iterable[str] = SETTINGS, **given: Any) -> dict[str, Any]:
    """The values of `chosen_settings`."""
    return {name: chosen.value for name, chosen in chosen_settings(model, names, **given).items()}


def default_model() -> str:
    return str(load_settings(names=["model"]).get("model", DEFAULT_MODEL))


def _variables(names: Iterable[str]) -> Iterator[tuple[str, Chosen]]:
    for name in names:
        variable = f"DSPARK_{name.upper()}"
        if text := os.environ.get(variable):
            # Any text at all turns the history off, as a mistake should not record what was meant to stay private.
            yield name, Chosen(name == "no_history" or SETTINGS[name].parse(text, variable), variable)


def _table_names(model: str) -> Iterable[str]:
    """A repository, a folder or a file also goes by the last part of its name."""
    last = os.path.basename(os.path.abspath(model)).lower()
    return dict.fromkeys([last.removesuffix(".gguf"), last, model.lower()])


def _leaves(table: dict[str, Any], around: Place = ()) -> Iterator[tuple[Place, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*around, key))
        else:
            yield (*around, key), value


@dataclass(frozen=True)
class _File:
    path: Path
    text: str

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text + "\n")  # or a mistake in the last line has no number
        except tomllib.TOMLDecodeError as error:
            raise DsparkError(
                f"{self.path} is not valid TOML: {error}.",
                "Replace its no-break spaces, which come with text from a web page, with ordinary ones."
                if "\xa0" in self.text
                else "Write each setting once, as in ctx = 4096 or think = true. Put text in straight quotes, "
                "and in single ones if it has a backslash.",
            ) from error

    def name_of(self, place: Place) -> tuple[str, str]:
        """The model or preset, and the setting. TOML reads the dot in [models.lfm2.5] as one more table."""
        *tables, key = place
        if tables and (tables[0] not in (MODELS, PRESETS) or len(tables) == 1):
            model = ".".join(tables[tables[0] in ("model", MODELS, "preset", PRESETS) :]) or "NAME"
            raise self.mistake(
                place,
                f"{key} is under [{'.'.join(tables)}], which dspark does not read.",
                f"Put it above the first table, for one model under [models.{model}], or for a preset under "
                f"[presets.{model}].",
            )
        if tables[:1] == [PRESETS] and tables[2:3] == ["schema"]:
            raise self.mistake(place, "schema is a table.", 'Save the schema as JSON, and write schema = "FILE".')
        if (name := key.lower().replace("-", "_")) not in SETTINGS:
            keys = [name.replace("_", "-") for name in SETTINGS]
            raise self.mistake(
                place, f"{key} is not a setting.", f"{did_you_mean(name, keys, 0)}dspark config lists them."
            )
        if tables[:1] == [MODELS] and name == "model":
            remedy = f"Put it above the first table, or make this table a preset: [presets.{'.'.join(tables[1:])}]."
            raise self.mistake(place, "model is inside a model's table.", remedy)
        return ".".join(tables[1:]).lower(), name

    def mistake(self, place: Place, cause: str, remedy: str) -> DsparkError:
        """tomllib keeps no positions, so this finds the shortest beginning of the file that has the key."""
        lines = self.text.split("\n")
        for number in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                if place in dict(_leaves(tomllib.loads("\n".join(lines[:number])))):
                    break
        return DsparkError(f"{self.path}, line {number}: {cause}", remedy)
