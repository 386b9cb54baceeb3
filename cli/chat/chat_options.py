"""The options of a running chat: those typed as flags or with /set, those of a resumed chat, and the user's settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dspark.cli.chat.conversation import Conversation
from dspark.cli.options import SettingsFor
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.models.resolve import find_model
from dspark.runtime.schemas import load_schema, response_format
from dspark.runtime.settings.file import read_tables
from dspark.runtime.settings.layers import is_preset, load_settings, model_of, own_settings
from dspark.runtime.settings.run import RunSettings, run_settings
from dspark.runtime.settings.table import SAMPLING, parse_settings

REQUEST_OPTIONS = (*SAMPLING, "max_tokens")
"""Each goes into the request under this name. One that the user has not set is left to the server."""
SETTABLE = (*REQUEST_OPTIONS, "ctx")
DRAFT_OPTIONS = ("draft", "no_draft")


def portable_name(model: str) -> str:
    """A name for the model that also works from another folder. Fails if there is no such model."""
    place = find_model(model_of(model)).source.place
    return str(place) if place and not is_preset(model) else model


def preset_values(model: str) -> dict[str, Any]:
    """The parts of a conversation that a preset or a model of Ollama's sets, when the user turns to it in mid-chat."""
    preset = read_tables().presets.get(model.lower(), {}) | own_settings(model_of(model))
    return load_settings(model, [name for name in ("system", "think") if name in preset])


def _parsed(values: dict[str, Any], names: Iterable[str], label: str) -> dict[str, Any]:
    return parse_settings({name: values[name] for name in names if name in values}, label)


def _chosen_format(typed: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The options `schema` and `json`. Either flag takes the place of what a resumed chat had."""
    if "schema" in typed:
        if typed.get("json") is False:
            raise DsparkError("--schema and --no-json contradict each other.", "Give one of them.")
        return {"schema": os.path.abspath(os.path.expanduser(typed["schema"]))}
    if "json" in typed:
        return {"json": typed["json"]}
    restored = _parsed(saved, ["schema"], "The saved chat's {}")
    return restored | ({"json": bool(saved["json"])} if "json" in saved else {})


@dataclass(frozen=True)
class ChatOptions:
    settings_for: SettingsFor
    model: str
    chosen: dict[str, Any]
    """What the user chose for this chat, which wins over their settings and is saved with the chat."""

    @classmethod
    def from_flags(cls, settings_for: SettingsFor, model: str, typed: dict[str, Any], chat: Conversation) -> Self:
        """`typed` holds the flags that were given. `chat` is the conversation that is being resumed, or an empty one."""
        restored = _parsed(chat.options, SETTABLE, "The saved chat's {}")
        if chat.model and "model" not in typed:
            try:
                own_model = portable_name(str(chat.options.get("model", chat.model)))
                if not typed.keys() & DRAFT_OPTIONS:
                    drafting = _parsed(chat.options, DRAFT_OPTIONS, "The saved chat's {}")
                    restored |= drafting | ({"draft": portable_name(drafting["draft"])} if "draft" in drafting else {})
                if "base" in chat.options:
                    restored["base"] = str(chat.options["base"])
                model = own_model
            except DsparkError as error:
                REPORTER.note(f"The chat goes on with {model}, as its own model was not found. {error.cause}")
        chosen = restored | _parsed(typed, (*SETTABLE, *DRAFT_OPTIONS, "base"), "--{}")
        return cls(settings_for, model, chosen | _chosen_format(typed, chat.options))

    def with_value(self, name: str, text: str | None) -> Self:
        """None returns the option to the user's setting or its default."""
        others = {key: value for key, value in self.chosen.items() if key != name}
        return replace(self, chosen=others if text is None else others | _parsed({name: text}, [name], "{}"))

    def with_model(self, model: str) -> Self:
        """A draft or a base that was named belongs to the model before."""
        chosen = {name: value for name, value in self.chosen.items() if name not in ("draft", "base")}
        return replace(self, model=portable_name(model), chosen=chosen)

    def request_fields(self) -> dict[str, Any]:
        return load_settings(self.model, REQUEST_OPTIONS, **self.chosen)

    def response_format(self) -> dict[str, Any] | None:
        """None for an answer in prose."""
        wants_json, schema = self.chosen.get("json"), load_settings(self.model, ["schema"], **self.chosen).get("schema")
        if wants_json is False or not (wants_json or schema):
            return None
        return response_format(None if schema is None else load_schema(Path(schema)))

    def run_settings(self) -> RunSettings:
        """The chat's own choices take the place of their flags, which may since have been taken back."""
        names = ("ctx", "base", *DRAFT_OPTIONS)
        own = run_settings(self.model, **{name: self.chosen[name] for name in names if name in self.chosen})
        return replace(self.settings_for(self.model), **{name: getattr(own, name) for name in names})

    def to_save(self) -> dict[str, Any]:
        models = {"model": self.model, "draft": self.chosen.get("draft"), "base": self.chosen.get("base")}
        return self.chosen | {key: portable_name(name) for key, name in models.items() if name}
