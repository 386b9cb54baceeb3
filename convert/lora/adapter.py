"""An adapter's folder: its settings, and its tensors sorted by what each does to the base."""

import re
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path

from dspark.convert.adapters import ADAPTER_WEIGHTS, MERGE_IT
from dspark.convert.checkpoint import Tensor, map_file, name_some
from dspark.convert.lora.settings import LoraSettings
from dspark.runtime.errors import DsparkError


class Role(Enum):
    own = auto()
    """Takes the place of the base's tensor in this module alone."""
    shared = auto()
    """The base's tensor as it was in training, such as a resized embedding. A tied head has it too."""
    down = auto()
    up = auto()
    magnitude = auto()
    token_rows = auto()


ROLES = {
    r"lora_A\.weight|lora_embedding_A": Role.down,
    r"lora_B\.weight|lora_embedding_B": Role.up,
    r"lora_magnitude_vector(\.weight)?": Role.magnitude,
    r"token_adapter\.trainable_tokens_delta": Role.token_rows,
    r"modules_to_save\.(?P<kind>weight|bias)": Role.own,
    r"(token_adapter\.)?(base_layer|original_module)\.(?P<kind>weight|bias)": Role.shared,
    r"(?P<kind>weight|bias)": None,
}
"""By the end of a tensor's name. For a plain name, the settings tell whether it is the module's own."""


class Adapter:
    """Raises for whatever can be refused without the base."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, LoraSettings(folder)
        if not (file := folder / ADAPTER_WEIGHTS).is_file():
            if (folder / "adapter_model.bin").exists():
                raise DsparkError(
                    f"{folder} has its weights in adapter_model.bin, and .bin files are not read.",
                    "Load the adapter with peft and save it again, which writes safetensors.",
                )
            raise DsparkError(f"{folder} has no {ADAPTER_WEIGHTS}.", "Copy or download it again, with all its files.")
        if not (tensors := map_file(file)):
            raise DsparkError(f"{file} holds no tensors.", "Save the adapter again, with its weights gathered.")

        self.changes: dict[str, dict[Role, Tensor]] = defaultdict(dict)
        """By the name of the base's tensor."""
        places = [(tensor, self._place(tensor)) for tensor in tensors]
        if refused := [tensor.name for tensor, place in places if not place]:
            raise DsparkError(f"{file} holds tensors that dspark does not merge: {name_some(refused)}.", MERGE_IT)
        for tensor, place in places:
            if place:
                self.changes[place[0]][place[1]] = tensor

    def _place(self, tensor: Tensor) -> tuple[str, Role] | None:
        if tensor.dtype not in ("BF16", "F16", "F32"):
            return None
        for ending, role in ROLES.items():
            found = re.fullmatch(rf"(base_model\.model\.)?(?P<module>.+?)\.(?:{ending})", tensor.name)
            if found and "lora_" not in (module := found["module"]):
                name = f"{module}.{found.groupdict().get('kind', 'weight')}"
                return name, role or (Role.own if self.settings.is_copied(module) else Role.shared)
        return None
