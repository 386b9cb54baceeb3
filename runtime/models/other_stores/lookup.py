"""Names such as ollama:llama3.2:3b and lmstudio:Qwen3-4B-Q4_K_M, and the files that they stand for."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.models.other_stores import lm_studio, ollama
from dspark.runtime.models.resolve import LM_STUDIO, OLLAMA, LocalSource, Model


@dataclass(frozen=True)
class BorrowedSource(LocalSource):
    @property
    def place(self) -> None:
        """Its name works from any folder, and outlasts the file when the model is pulled again."""


def borrowed_files() -> dict[str, Path]:
    """Those that can run, by the name to type."""
    files = {}
    for model in ollama.ollama_models():
        with suppress(DsparkError):
            files[OLLAMA + model.name] = model.file()
    return files | {LM_STUDIO + name: file for name, file in lm_studio.lm_studio_models().items()}


def closed_stores() -> list[str]:
    """A sentence for each folder that this user may not read, as that of Ollama's Linux service often is."""
    notes = []
    for program, store in (("Ollama", ollama), ("LM Studio", lm_studio)):
        for folder in store.store_folders():
            try:
                os.listdir(folder)
            except PermissionError:
                notes.append(f"{program}'s folder {folder} cannot be read. To use its models, join its owner's group.")
            except OSError:
                pass
    return notes


def _split(argument: str) -> tuple[str, str]:
    """The store's prefix, which may be empty, and the name within it."""
    prefix = next((prefix for prefix in (OLLAMA, LM_STUDIO) if argument.lower().startswith(prefix)), "")
    return prefix, argument[len(prefix) :]


def ollama_model(argument: str) -> ollama.OllamaModel | None:
    prefix, name = _split(argument)
    return None if prefix == LM_STUDIO else ollama.find_in_ollama(name)


def find_borrowed(argument: str) -> Model | None:
    """None only for a name without a prefix, which may be meant for neither store."""
    prefix, name = _split(argument)
    if found := ollama_model(argument):
        return _model(found.name, found.file())
    if prefix != OLLAMA and (file := lm_studio.find_in_lm_studio(name)):
        return _model(file.stem, file)
    if not prefix:
        return None

    program, store = ("Ollama", ollama) if prefix == OLLAMA else ("LM Studio", lm_studio)
    variable = "OLLAMA_MODELS" if prefix == OLLAMA else "DSPARK_LMSTUDIO_MODELS"
    raise DsparkError(
        " ".join([f"{program} has no model {name} in {', '.join(map(str, store.store_folders()))}.", *closed_stores()]),
        did_you_mean(argument, borrowed_files())
        + f"dspark list shows its models. If it keeps them elsewhere, set {variable} to that folder.",
    )


def _model(name: str, file: Path) -> Model:
    # A source's name becomes part of the name of a file that is made from it.
    return Model(name, BorrowedSource(re.sub(r"[^\w.-]", "-", name), file))
