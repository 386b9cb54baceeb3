"""Where `build` keeps the engine of this release, found without building it."""

import os
from pathlib import Path

from dspark.runtime import build, paths
from dspark.runtime.files import short_hash
from dspark.runtime.lock import load_lock
from dspark.runtime.machine import processor_features
from dspark.runtime.source import overlay_files, patch_series


def engine_folder(stock: bool) -> Path:
    additions = [] if stock else [*overlay_files(), *patch_series()]
    key = short_hash(
        load_lock().engine.sha256,
        build.CMAKE_FLAGS if stock else build.PATCHED_FLAGS,
        build.STOCK_TARGETS if stock else build.PATCHED_TARGETS,
        [(file.relative_to(paths.PATCHES).as_posix(), file.read_bytes()) for file in additions],
        [os.environ.get(name) for name in build.COMPILER_VARIABLES],
        processor_features(),  # the code is compiled for this processor
    )
    return paths.stored("engines") / f"{'stock' if stock else 'dspark'}-cpu-{key}"
