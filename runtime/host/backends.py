"""Where the engine can compute."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Backend(StrEnum):
    auto = "auto"
    cpu = "cpu"
    vulkan = "vulkan"
    hip = "hip"
    cuda = "cuda"
    metal = "metal"


GPU_BACKENDS = (Backend.metal, Backend.vulkan, Backend.cuda, Backend.hip)
"""The order in which auto tries them. Vulkan compiles in a fraction of the time of CUDA or HIP."""
WITHOUT_OUR_KERNELS = (Backend.metal,)


@dataclass(frozen=True)
class Gpu:
    """A device as an engine lists it."""

    backend: Backend
    engine: Path
    device: str
    """For llama-server's --device."""
    name: str
    free_bytes: int
    has_own_memory: bool


def module_files(folder: Path, backend: Backend) -> list[Path]:
    return list(folder.glob(f"*ggml-{backend}.*"))


def has_module(engine: Path, backend: Backend) -> bool:
    """The engine loads each backend's library that lies beside it."""
    return bool(module_files(engine, backend))
