"""An Ollama model's own system prompt and parameters as settings, and the parts of it that have none."""

from dataclasses import dataclass, field
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import Header
from dspark.runtime.models.other_stores.lookup import ollama_model
from dspark.runtime.settings.table import SAMPLING, SETTINGS

SETTING_NAMES = {name: name for name in SAMPLING} | {
    "num_ctx": "ctx",
    "num_predict": "max_tokens",
    "num_thread": "threads",
}
UNSET_IF_NEGATIVE = ("num_predict", "seed")
USED_LAYERS = ("model", "system", "params", "license", "template")
LAYER_NAMES = {"messages": "its example messages", "projector": "its projector for images"}


@dataclass
class OllamaSettings:
    values: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    has_template: bool = False

    def note(self, name: str, header: Header) -> str | None:
        left_out = list(self.left_out)
        if self.has_template:
            has_own = "tokenizer.chat_template" in header.fields
            instead = "the GGUF file's own" if has_own else "ChatML, which this model may not know"
            left_out.append(f"its template, in favour of {instead}")
        return f"Left out of Ollama's {name}: {'; '.join(left_out)}." if left_out else None


def ollama_settings(argument: str) -> OllamaSettings:
    """Empty unless the argument names one of Ollama's models."""
    if not (model := ollama_model(argument)):
        return OllamaSettings()
    layers = model.layers()
    found = OllamaSettings(has_template="template" in layers)
    if system := model.system_prompt():
        found.values["system"] = system
    for key, value in model.parameters().items():
        if key in UNSET_IF_NEGATIVE and isinstance(value, int) and value < 0:
            continue
        try:
            found.values[SETTING_NAMES[key]] = SETTINGS[SETTING_NAMES[key]].parse(value, key)
        except (KeyError, DsparkError):
            found.left_out.append(f"{key} {' '.join(map(repr, value)) if isinstance(value, list) else value}")
    found.left_out += [LAYER_NAMES.get(kind, f"its {kind} layer") for kind in layers if kind not in USED_LAYERS]
    return found
