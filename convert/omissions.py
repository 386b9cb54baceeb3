"""Warnings for what a checkpoint holds, or lacks, that the converted file does not reflect."""

from pathlib import Path

from dspark.convert.adapters import warn_of_adapter
from dspark.convert.checkpoint import Checkpoint, name_some
from dspark.convert.config import Config, read_json
from dspark.convert.writer import Plan
from dspark.runtime.progress import Reporter

ADAPTER_MAY_CHANGE = {
    *("vocab_size", "tie_word_embeddings", "quantization_config", "dtype", "torch_dtype", "use_cache"),
    *("pad_token_id", "transformers_version", "_name_or_path"),
}
"""The keys of a config that the adapter's tensors settle, or that have no bearing on replies."""


def warn_of_omissions(checkpoint: Checkpoint, plan: Plan, reporter: Reporter) -> None:
    folder, config = checkpoint.folder, checkpoint.config
    if checkpoint.base:
        _warn_of_merge(folder, checkpoint.base, reporter)
        folder = checkpoint.base.folder
    else:
        warn_of_adapter(folder, reporter)
    if unread := [file.name for file in checkpoint.unread_files]:
        read = sorted({tensor.file.name for tensor in checkpoint.tensors.values()})
        reporter.note(f"Warning: {name_some(unread)} in {folder} is left out. The weights come from {name_some(read)}.")

    if base := plan.fields.get(f"{plan.architecture}.rope.freq_base"):
        _warn_of_rope_base(config, base, reporter)

    if checkpoint.is_draft:
        if copies := [name for name in ("embed_tokens.weight", "lm_head.weight") if name in checkpoint.tensors]:
            reporter.note(f"The draft's copy of {' and '.join(copies)} is left out, because it uses its target's.")
    elif config.get("auto_map"):
        reporter.note(
            f"Warning: {config.path} names code of its own (auto_map), which dspark does not run. "
            f"The model is converted as a standard {checkpoint.architecture}."
        )


def _warn_of_merge(folder: Path, base: Checkpoint, reporter: Reporter) -> None:
    if base.is_quantized:
        reporter.note(
            f"Warning: {base.folder} holds AWQ weights, whose channels are rescaled. The adapter fits them only if it "
            "was trained on them. Otherwise name the 16-bit model with --base."
        )
    own = read_json(folder / "config.json", required=False)
    if differing := [
        key for key in own if key not in ADAPTER_MAY_CHANGE and base.config.get(key, own[key]) != own[key]
    ]:
        reporter.note(
            f"Warning: {folder / 'config.json'} differs from the base's in {name_some(differing)}. "
            "As in peft, the base's is used."
        )


def _warn_of_rope_base(config: Config, base: float, reporter: Reporter) -> None:
    places = (config, *map(config.section, ("rope_parameters", "rope_scaling", "dflash_config")))
    declared = [place.get("rope_theta") for place in places if place.get("rope_theta") is not None]
    if not declared:
        reporter.note(
            f"Warning: {config.path} has no RoPE base (rope_theta), so transformers' default of {base:.0f} is used. "
            "A model that was trained with another will answer badly: copy the value from its base model's config.json."
        )
    elif others := [value for value in declared if value != base]:
        reporter.note(
            f"Warning: {config.path} gives rope_theta as both {others[0]} and {base:.0f}. The latter is used."
        )
