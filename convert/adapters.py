"""Where PEFT adapters such as LoRA lie. One that conversion does not merge must not be passed over in silence."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
UNMERGED_TENSOR = re.compile(r"^base_model\.model\.|\.(base_layer|lora_\w+|modules_to_save)\.")
MERGE_IT = (
    "Merge the adapter into its base model with peft's merge_and_unload(), save the result and its tokenizer to a new "
    "folder with save_pretrained(), and pass that folder."
)


@dataclass(frozen=True)
class Adapted:
    """An adapter's folder, and that of the checkpoint to merge it into."""

    folder: Path
    base: Path


def named_base(settings: dict[str, Any]) -> tuple[str, str | None]:
    """The base's name or path, which may be empty, and its revision. `settings` is the content of ADAPTER_CONFIG."""
    name, revision = (settings.get(key) for key in ("base_model_name_or_path", "revision"))
    return str(name or ""), str(revision) if revision else None


def unusable_base(adapter: str, error: DsparkError) -> DsparkError:
    return DsparkError(
        f"The base of the adapter {adapter} cannot be used. {error.cause}",
        f"{error.remedy}\n--base names another, such as the 16-bit model for an adapter from QLoRA.",
    )


def _adapter_folders(folder: Path) -> list[Path]:
    """peft saves a named adapter in a subfolder, and so does a trainer at each checkpoint."""
    return [path.parent for pattern in (ADAPTER_CONFIG, f"*/{ADAPTER_CONFIG}") for path in sorted(folder.glob(pattern))]


def refuse_adapter_alone(folder: Path) -> None:
    """Refuses a folder that holds an adapter, and no weights of a whole model."""
    if adapters := _adapter_folders(folder):
        raise DsparkError(
            f"{adapters[0]} holds a PEFT adapter, such as LoRA, and not a whole model.",
            f"To have it merged into its base, pass that folder as the model: dspark chat {adapters[0]}",
        )
    if (folder / ADAPTER_WEIGHTS).exists():
        raise DsparkError(
            f"{folder} has {ADAPTER_WEIGHTS}, but no {ADAPTER_CONFIG}.", "Copy that from where the adapter was saved."
        )


def refuse_unmerged(folder: Path, tensor_names: Iterable[str]) -> None:
    if name := next(filter(UNMERGED_TENSOR.search, tensor_names), None):
        raise DsparkError(f"{folder} was saved with a PEFT adapter that is not merged: it holds {name}.", MERGE_IT)


def warn_of_adapter(folder: Path, reporter: Reporter) -> None:
    """Names an adapter beside the weights. It only warns, since the adapter has often been merged into them."""
    if adapters := _adapter_folders(folder):
        reporter.note(
            f"Warning: the PEFT adapter in {adapters[0]} is NOT applied. Unless the weights already include it, this is "
            f"the model from before the fine-tuning. To apply it, pass {adapters[0]} with --base {folder}"
        )
