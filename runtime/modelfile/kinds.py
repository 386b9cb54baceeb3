"""Whether a GGUF file holds something that the engine can run. The format also serves for much else."""

from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import Header

ARCHITECTURES = Path(__file__).with_name("architectures.txt")
"""Those of the pinned llama.cpp, so that a model can be refused before it is downloaded or the engine is compiled."""
NOT_MODELS = {
    "adapter": ("a LoRA adapter", "Merge it into its model with llama.cpp's llama-export-lora, and pass the result."),
    "imatrix": ("an importance matrix", "Pass the model's own GGUF file. The matrix is for quantize --imatrix."),
    "mmproj": ("a projector for images or sound", "Pass the model's own GGUF file."),
}


def require_runnable(name: str, header: Header) -> None:
    """The header may be only the start of one."""
    architecture = header.fields.get("general.architecture")
    if found := NOT_MODELS.get("mmproj" if architecture == "clip" else str(header.fields.get("general.type"))):
        raise DsparkError(f"{name} is {found[0]}, and not a model.", found[1])
    if architecture and architecture not in ARCHITECTURES.read_text(encoding="ascii").split():
        raise DsparkError(
            f"{name} has the architecture {architecture}, which this release's llama.cpp does not know.",
            "Choose another model. If it is a new language model, a later dspark may run it.",
        )
