"""config."""

import json
from typing import Annotated

import typer

from dspark.cli.options import model_names, pinned_names
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import did_you_mean
from dspark.runtime.models.resolve import LM_STUDIO, OLLAMA
from dspark.runtime.settings.file import Chosen, config_path, read_tables
from dspark.runtime.settings.layers import chosen_settings, default_model
from dspark.runtime.settings.table import SETTINGS, flag_name


def config(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="Whose settings to show. Default: the default model's.", autocompletion=model_names
        ),
    ] = None,
) -> None:
    """Show where the settings file is, and each setting's value and origin."""
    path = config_path()
    print(printable(f"Settings file: {path}{'' if path.exists() else ' (not there yet)'}\n"), flush=True)

    tables, chosen = read_tables(), chosen_settings(name or default_model())
    if preset := tables.presets.get((name or default_model()).lower()):
        chosen["model"] = preset["model"]
    elif name:
        chosen["model"] = Chosen(name, "argument")
    rows = [["SETTING", "VALUE", "ORIGIN"]]
    for key, setting in SETTINGS.items():
        value, origin = chosen.get(key, (setting.default, "default"))
        rows.append([flag_name(key), "-" if value is None else json.dumps(value, ensure_ascii=False), origin])
    print(printable(table(rows)), flush=True)

    if tables.presets:
        listed = [f"{preset} ({layer['model'].value})" for preset, layer in tables.presets.items()]
        print(printable(f"\nPresets: {', '.join(listed)}"), flush=True)

    pinned = pinned_names()
    for model in tables.models:
        if model not in pinned and not model.startswith((OLLAMA, LM_STUDIO)):
            REPORTER.note(
                f"[models.{model}] names no pinned model, so it applies to a repository, folder or file of that name. "
                + did_you_mean(model, pinned)
            )
