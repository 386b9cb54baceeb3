"""Warnings for what a checkpoint holds, or lacks, that the converted file does not reflect."""

from dspark.convert.adapters import warn_of_adapter
from dspark.convert.checkpoint import Checkpoint, name_some
from dspark.convert.config import Config
from dspark.convert.writer import Plan
from dspark.runtime.progress import Reporter


def warn_of_omissions(checkpoint: Checkpoint, plan: Plan, reporter: Reporter) -> None:
    folder, config = checkpoint.folder, checkpoint.config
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
