"""Which files running engines need, now or at a later request."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path


def files_in_use() -> dict[str, int]:
    """Maps the real path of each running engine's folder, and of each file that it was given, to its process id."""
    import psutil

    used = {}
    for process in psutil.process_iter(["name"]):
        if (process.info["name"] or "").startswith("llama-"):
            with suppress(psutil.Error, OSError):
                folder, words = process.cwd(), process.cmdline()
                for path in (os.path.dirname(process.exe()), *words, *_offered_models(words, folder)):
                    used[os.path.realpath(os.path.join(folder, path))] = process.pid
    return used


def _offered_models(words: list[str], folder: str) -> Iterator[str]:
    """A server of several models opens each only when a request asks for it."""
    for flag, value in pairwise(words):
        with suppress(OSError, ValueError):
            if flag == "--models-dir":
                yield from map(str, Path(folder, value).iterdir())
            elif flag == "--models-preset":
                presets = Path(folder, value).read_text(encoding="utf-8")
                for setting in re.findall(r"^[\w-]+ *= *(.+?) *$", presets, re.MULTILINE):
                    yield json.loads(setting) if setting.startswith('"') else setting
