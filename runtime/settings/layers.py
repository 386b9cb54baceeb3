"""A setting's value: from a flag, or else a DSPARK_ variable, a preset, the model's table, or the top of the file."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from dspark.runtime.models.resolve import may_be_borrowed
from dspark.runtime.settings.file import Chosen, Layer, read_tables
from dspark.runtime.settings.table import DEFAULTS, SETTINGS


def is_preset(name: str) -> bool:
    return name.lower() in read_tables().presets


def model_of(name: str) -> str:
    """A preset's model. Any other name stays as it is."""
    return str(preset["model"].value) if (preset := read_tables().presets.get(name.lower())) else name


def own_settings(model: str) -> dict[str, Any]:
    """The settings that come with a model of Ollama's. All of the user's win over them."""
    if not may_be_borrowed(model):
        return {}
    from dspark.runtime.settings.ollama import ollama_settings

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


def settings_or_defaults(model: str | None, names: Iterable[str], **given: Any) -> dict[str, Any]:
    """As `load_settings`, with a value for every name."""
    defaults = {name: DEFAULTS[name] for name in names}
    return defaults | load_settings(model, defaults, **given)


def default_model() -> str:
    return str(settings_or_defaults(None, ["model"])["model"])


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
