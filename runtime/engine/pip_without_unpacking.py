"""Runs pip until it would unpack a source archive, and saves that archive under the first argument.

pip knows the user's index, certificates and passwords, but has no option for this. It unpacks even what it only
downloads, and some paths in llama.cpp's archive are too long for Windows. This runs as a process of its own.
"""

import os
import runpy
import shutil
import sys
import tarfile
from typing import NoReturn

if __name__ == "__main__":
    destination = sys.argv.pop(1)

    def save(archive: str, *_: object, **__: object) -> NoReturn:
        shutil.copyfile(archive, destination)
        os._exit(0)  # pip would report an exception as a failure

    tarfile.open = save  # type: ignore[assignment]
    runpy.run_module("pip", run_name="__main__")
