"""Whether a model could run here, judged without downloading, converting or compiling anything."""

import os

from dspark.runtime import paths
from dspark.runtime.engine.build import WORK_BYTES, engine_folder, ready_made_engine, server_path
from dspark.runtime.engine.toolchain import system_compiler
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size, require_space
from dspark.runtime.launch.prepare import draft_for
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.models import inventory
from dspark.runtime.models.resolve import HubSource, LocalSource, find_model
from dspark.runtime.placement.backend import check_backend
from dspark.runtime.server.memory import least_memory, memory_budget
from dspark.runtime.settings.run import RunSettings


def first_run_steps(settings: RunSettings) -> list[str]:
    """What a start would have to do first. Raises the error that would stop it."""
    check_backend(settings.backend)
    model, lock = find_model(settings.model, base=settings.base), load_lockfile()
    draft = draft_for(model, settings)
    stored = {item.name: item.size for item in inventory.stored_models(lock)}
    downloaded = {item.name for item in inventory.downloads(lock)}

    weights = to_download = to_write = 0
    for source in filter(None, (model.source, draft)):
        size = 0
        whole = source.base or source
        if isinstance(whole, HubSource):
            size = sum(file.size or 0 for file in whole.pinned.files.values())
            to_download += 0 if source.name in stored or whole.name in downloaded else size
        elif isinstance(whole, LocalSource):
            size = inventory.size_of(whole.path)
        # Conversion halves a BF16 checkpoint, and takes less off others.
        converted = size if source.is_gguf else stored.get(source.name, size // 2)
        weights += converted
        to_write += 0 if source.is_gguf or source.name in stored else converted

    if (needed := least_memory(weights)) > (budget := memory_budget()):
        raise DsparkError(
            f"{model.name} needs at least {human_size(needed)} of memory, and {human_size(budget)} is available.",
            "Close other programs, or try a small model: dspark chat demo",
        )
    steps = [f"download {human_size(to_download)}"] * bool(to_download) + ["convert the model"] * bool(to_write)
    if not ready_made_engine() and not server_path(engine_folder(stock=False)).is_file():
        if (chosen := os.environ.get("CXX", "").strip()) and not system_compiler():
            raise DsparkError(f"CXX={chosen} is not a compiler.", "Correct it, or unset it.")
        steps.append("compile the engine, which takes minutes")
        to_write += WORK_BYTES
    if steps:
        if not paths.writable("models"):
            raise DsparkError(f"Cannot write to {paths.home()}.", "Set DSPARK_HOME to a folder that you can write to.")
        require_space(
            paths.home(), to_download + to_write, "The first run", "set DSPARK_HOME and HF_HOME to another disk"
        )
    return steps
