"""Which model a path on this computer stands for, or why it stands for none."""

import os
import re
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.parts import SPLIT_PART, is_later_part

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def model_at(path: Path, argument: str) -> Path:
    """The checkpoint folder or GGUF file for a path that exists."""
    if path.is_dir():
        return _model_in(path.resolve())
    if path.suffix in (".safetensors", ".json"):
        raise DsparkError(f"{argument} is one file of a checkpoint.", f"Pass its folder: {path.absolute().parent}")
    # A Hub cache keeps a file's name on a link. But a split model's other parts lie beside the file that has its name.
    file = path.absolute()
    while file.is_symlink() and SPLIT_PART.search(file.readlink().name):
        if SPLIT_PART.search(file.name) and len(list(file.parent.glob("*-of-*.gguf"))) > 1:
            break
        file = file.parent / file.readlink()
    return file


def _model_in(folder: Path) -> Path:
    """A folder without a checkpoint's weights may hold a GGUF file, as a download of one does."""
    if any(folder.glob("[!.]*.safetensors")):
        return folder
    files = [file for file in sorted(folder.glob("[!.]*.[gG][gG][uU][fF]")) if not is_later_part(file.name)]
    files = [file for file in files if not re.search("mmproj|imatrix", file.name, re.IGNORECASE)] or files
    if len(files) == 1:
        explain_absence(files[0], str(files[0]))
        return files[0]
    if files:
        raise DsparkError(
            f"{folder} holds {len(files)} GGUF files.", f"Name one of them: {', '.join(file.name for file in files)}"
        )
    if snapshots := sorted(folder.glob("snapshots/*/")):
        raise DsparkError(f"{folder} is a repository in a Hub cache.", f"Pass a snapshot's folder: {snapshots[0]}")
    if not (folder / "config.json").exists() and (inner := next(folder.glob("*/[!.]*.gguf"), None)):
        raise DsparkError(f"{folder} holds no model itself.", f"Pass a GGUF file from a folder inside it: {inner}")
    return folder


def explain_absence(path: Path, argument: str) -> None:
    """Raises if something is at the path, but cannot be reached."""
    if os.path.islink(path) and not os.path.exists(path):
        raise DsparkError(
            f"{argument} is a link to {path.readlink()}, which does not exist.",
            "Restore that, or connect the disk that holds it.",
        )
    try:
        path.stat()
    except PermissionError as error:
        raise DsparkError(f"{argument} cannot be read: {error.strerror}.", "Check its folders' permissions.") from error
    except (OSError, ValueError):
        pass


def refuse_question(argument: str) -> None:
    """For a MODEL argument that is neither a file nor shaped like a name."""
    is_prose = re.search(r"\s|[?？。!！]$", argument) and not re.search(r"^[.~]|^\S*[/\\]|\.gguf$", argument)
    if is_prose and not os.path.lexists(argument):
        raise DsparkError(
            f"'{argument}' stands where the model goes, and is not a known model, a file or a folder.",
            'To ask a question, put -p before it: dspark chat -p "QUESTION"',
        )
