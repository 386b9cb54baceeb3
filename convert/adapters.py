"""PEFT adapters such as LoRA, which conversion does not apply and so must not pass over in silence."""

import re
from collections.abc import Iterable
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter

ADAPTER_CONFIG = "adapter_config.json"
UNMERGED_TENSOR = re.compile(r"^base_model\.model\.|\.(base_layer|lora_\w+|modules_to_save)\.")
MERGE_IT = (
    "Merge the adapter into its base model with peft's merge_and_unload(), save the result and its tokenizer to a new "
    "folder with save_pretrained(), and pass that folder."
)


def _adapter_folders(folder: Path) -> list[Path]:
    """peft saves a named adapter in a subfolder, and so does a trainer at each checkpoint."""
    return [path.parent for pattern in (ADAPTER_CONFIG, f"*/{ADAPTER_CONFIG}") for path in sorted(folder.glob(pattern))]


def refuse_adapter_alone(folder: Path) -> None:
    """Refuses a folder that holds an adapter, and no weights of a whole model."""
    if adapters := _adapter_folders(folder):
        raise DsparkError(f"{adapters[0]} holds a PEFT adapter, such as LoRA, and not a whole model.", MERGE_IT)


def refuse_unmerged(folder: Path, tensor_names: Iterable[str]) -> None:
    if name := next(filter(UNMERGED_TENSOR.search, tensor_names), None):
        raise DsparkError(f"{folder} was saved with a PEFT adapter that is not merged: it holds {name}.", MERGE_IT)


def warn_of_adapter(folder: Path, reporter: Reporter) -> None:
    """Names an adapter beside the weights. It only warns, since the adapter has often been merged into them."""
    if adapters := _adapter_folders(folder):
        reporter.note(
            f"Warning: the PEFT adapter in {adapters[0]} is NOT applied. Unless the weights already include it, this is "
            f"the model from before the fine-tuning. {MERGE_IT}"
        )
