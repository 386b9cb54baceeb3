"""Reads the settings file, and names the line of any mistake in it."""

import functools
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.settings.table import SETTINGS, flag_name
from dspark.runtime.text import read_text

MODELS, PRESETS, MCP_SERVERS = "models", "presets", "mcpServers"
Place = tuple[str, ...]
"""The tables around a key, then the key."""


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
    """Do not change the result, which is shared for as long as the file's text stays the same."""
    return _tables(_settings_file())


@functools.lru_cache(1)
def _tables(file: "_File") -> Tables:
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
        if SETTINGS[name].kind is Path or (SETTINGS[name].names_model and re.match(r"\.\.?[/\\]", value)):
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
            raise file.mistake(
                place, f"The preset {preset} names no model.", f'Add model = "{SETTINGS["model"].default}" to it.'
            )
        if model.value.lower() in tables.presets.keys() - {preset}:
            raise file.mistake(place, f"{model.value} is a preset, and not a model.", "Name that preset's model.")
    return tables


def _leaves(table: dict[str, Any], around: Place = ()) -> Iterator[tuple[Place, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*around, key))
        else:
            yield (*around, key), value


class _File(NamedTuple):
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
            keys = map(flag_name, SETTINGS)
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
