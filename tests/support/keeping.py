"""What takes the tests long to make is kept between runs, under a hash of everything that went into it."""

import os
import shutil
import time
from contextlib import suppress

from filelock import FileLock

from dspark.runtime import paths
from dspark.runtime.files import short_hash

KEPT = paths.stored("test-engines") / "kept"
UNUSED_SECONDS = 3 * 24 * 3600


def forget_unused():
    for folder in KEPT.iterdir():
        with suppress(OSError):  # another worker was first
            if folder.stat().st_mtime < time.time() - UNUSED_SECONDS:
                (folder / "finished").unlink(missing_ok=True)
                shutil.rmtree(folder)


def kept(make, *inputs):
    """The folder that `make(folder)` filled, now or in an earlier run. Read only."""
    (folder := KEPT / short_hash(*inputs)).mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    with FileLock(folder / "lock"):  # another worker may be making it
        if not (folder / "finished").exists():
            forget_unused()
            make(folder)
            (folder / "finished").touch()
    return folder
