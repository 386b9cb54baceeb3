"""Converts a checkpoint folder, of whichever kind its contents show."""

from pathlib import Path

from dspark.convert.adapters import Adapted
from dspark.convert.checkpoint import Checkpoint
from dspark.convert.draft import Target, plan_draft
from dspark.convert.encoders.bert import ENCODERS
from dspark.convert.lora.merged import open_checkpoint
from dspark.convert.omissions import warn_of_omissions
from dspark.convert.target import plan_target
from dspark.convert.writer import FILE_TYPES, write
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import is_gguf
from dspark.runtime.progress import SILENT, Reporter

HEAD_TYPES = ("w4", "w6", "q4_0", "q5_0", "q6_k", "q8_0", "bf16", "f16", "f32")


def check_types(file_type: str | None, head: str | None) -> None:
    for option, value, choices in (("--type", file_type, tuple(FILE_TYPES)), ("--head", head, HEAD_TYPES)):
        if value is not None and value not in choices:
            raise DsparkError(
                f"{option} {value} is not a type that dspark writes.", f"Use one of: {', '.join(choices)}."
            )
    if head in ("w4", "w6") and file_type not in (None, "w4"):
        raise DsparkError(
            f"--head {head} would keep stock llama.cpp from loading this {file_type} file.",
            "Use --head q8_0, or --type w4.",
        )


def check_output(output: Path, target: Path | Adapted | None = None) -> None:
    """Only an earlier GGUF file is ever replaced."""
    if output.is_dir():
        raise DsparkError(f"{output} is a folder.", f"Name a file, such as {output / 'model.gguf'}.")
    if output.exists() and not (output.is_file() and (output.stat().st_size == 0 or is_gguf(output))):
        raise DsparkError(f"{output} exists and is not a GGUF file.", "Name another output, or remove that file first.")
    if output.exists() and isinstance(target, Path) and output.samefile(target):
        raise DsparkError(f"{output} is the draft's target.", "Name another output.")


def default_type(checkpoint: Checkpoint) -> str:
    if checkpoint.is_draft or checkpoint.is_quantized:
        return "w4"
    return "f16" if checkpoint.architecture in ENCODERS else "q8_0"


def convert(
    model: Path | Adapted,
    output: Path,
    file_type: str | None = None,
    head: str | None = None,
    target: Path | Adapted | None = None,
    source: str | None = None,
    reporter: Reporter = SILENT,
) -> None:
    """Writes `output` whole, or not at all.

    Without `file_type`, AWQ checkpoints and drafts become w4, encoders f16, and others q8_0. A draft needs its `target`,
    a checkpoint folder or a GGUF file. `source` is recorded in the file, as `repo@revision`; it defaults to the folder's
    name.
    """
    checkpoint = open_checkpoint(model)
    folder = checkpoint.folder
    file_type = file_type or default_type(checkpoint)
    check_types(file_type, head)
    check_output(output, target)

    if not checkpoint.is_draft:
        if target:
            raise DsparkError(f"--target is for drafts, and {folder} is not one.", "Leave out --target.")
        plan = plan_target(checkpoint, file_type, head, reporter)
    elif target:
        plan = plan_draft(checkpoint, Target.open(target, reporter), file_type, head)
    else:
        raise DsparkError(
            f"{folder} is a draft, which cannot answer alone and has no tokenizer.",
            f"To run it: dspark chat TARGET --draft {folder}\nTo convert it: dspark convert {folder} --target TARGET",
        )

    warn_of_omissions(checkpoint, plan, reporter)
    source = source or folder.resolve().name
    output.parent.mkdir(parents=True, exist_ok=True)
    write(plan, output, source.partition("@")[0].rpartition("/")[2], source, reporter)
