"""An adapter's adapter_config.json. A setting is obeyed, has no bearing on the weights, or is refused."""

import json
import math
import re
from pathlib import Path

from dspark.convert.adapters import ADAPTER_CONFIG, MERGE_IT
from dspark.convert.config import Config, read_json
from dspark.runtime.errors import DsparkError

OBEYED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save"),
    *("trainable_token_indices", "base_model_name_or_path", "revision"),
}
SHOWN_BY_TENSORS = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
WITHOUT_BEARING = {
    *("lora_dropout", "inference_mode", "auto_mapping", "peft_version", "runtime_config", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # init_lora_weights decides
    *("megatron_core", "qalora_group_size"),  # each needs another setting, which is refused
    "fan_in_fan_out",  # peft turns it off for the layers that these models have
}
MERGEABLE = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),  # PiSSA and its like change the base too
}
"""Any other setting must be off."""


class LoraSettings:
    def __init__(self, folder: Path) -> None:
        self.config = config = Config(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG))
        others = {key: config.values[key] for key in config.values.keys() - OBEYED - SHOWN_BY_TENSORS - WITHOUT_BEARING}
        refused = {key: value for key, value in sorted(others.items()) if value and value not in MERGEABLE.get(key, ())}
        if "peft_type" in refused:  # the other settings are that method's own
            refused = {"peft_type": refused["peft_type"]}
        if refused:
            named = ", ".join(f"{key} to {json.dumps(value)}" for key, value in refused.items())
            raise DsparkError(f"{config.path} sets {named}, which dspark does not merge.", MERGE_IT)
        self.is_dora = config.switch("use_dora", False)

    def rank(self, module: str) -> int:
        section, key = self._place(module, "r", "rank_pattern")
        return section.count(key, 8)

    def scale(self, module: str) -> float:
        section, key = self._place(module, "lora_alpha", "alpha_pattern")
        rank = self.rank(module)
        return section.number(key, 8) / (math.sqrt(rank) if self.config.switch("use_rslora", False) else rank)

    def is_copied(self, module: str) -> bool:
        """Whether the module was trained as a whole copy, which shares its weights with no other."""
        names = self.config.get("modules_to_save", [])
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self.config.wrong("modules_to_save", "a list of names")
        return module.endswith(tuple(names))

    def trained_tokens(self, module: str, count: int, vocabulary: int) -> list[int]:
        """A tied head that is not listed itself has the embedding's tokens."""
        tokens = self.config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            own = [listed for name, listed in tokens.items() if module.endswith(name)]
            tokens = next(iter(own or tokens.values()), None)
        is_list = isinstance(tokens, list) and len(tokens) == count
        if not (is_list and all(type(token) is int and 0 <= token < vocabulary for token in tokens)):
            raise self.config.wrong("trainable_token_indices", f"{count} token ids below {vocabulary} for {module}")
        return list(tokens)

    def _place(self, module: str, usual: str, patterns: str) -> tuple[Config, str]:
        """Where a module's value is: under the first pattern that matches the end of its name, or else the usual key."""
        section = self.config.section(patterns)
        try:
            pattern = next((each for each in section.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
        except re.error as error:
            raise self.config.wrong(patterns, "keyed by regular expressions") from error
        return (self.config, usual) if pattern is None else (section, pattern)
