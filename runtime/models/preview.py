"""Refuses a model on the Hub that could not be used, from its small files and the headers of its weights."""

import json
from contextlib import suppress
from dataclasses import replace

from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import PinnedCheckpoint
from dspark.runtime.modelfile.header import parse_start
from dspark.runtime.modelfile.kinds import require_runnable
from dspark.runtime.models.download import fetch
from dspark.runtime.models.network import Hub
from dspark.runtime.models.transfer import first_bytes
from dspark.runtime.progress import Reporter

GGUF_START_BYTES = 4096
"""Converters write the architecture and the kind of file first."""
LONGEST_HEADER = 100_000_000
"""The limit of the safetensors format."""


def check_before_download(pinned: PinnedCheckpoint, reporter: Reporter) -> None:
    hub = Hub(pinned.repo, pinned.revision)
    if ready := next((name for name in pinned.files if name.endswith(".gguf")), None):
        require_runnable(f"{ready} of {pinned.repo}", parse_start(first_bytes(hub, ready, GGUF_START_BYTES, reporter)))
        return
    from dspark.convert.rehearsal import rehearse

    small = {name: pin for name, pin in pinned.files.items() if not name.endswith(".safetensors")}
    folder = fetch(replace(pinned, files=small), reporter)
    headers = {name: _safetensors_header(hub, name, reporter) for name in pinned.files if name not in small}
    try:
        rehearse(folder, headers)
    except DsparkError as error:
        cause, remedy = (text.replace(str(folder), pinned.repo) for text in (error.cause, error.remedy))
        raise DsparkError(f"{cause} Its weights were not downloaded.", remedy) from error


def _safetensors_header(hub: Hub, name: str, reporter: Reporter) -> object:
    """None if the file has none."""
    length = int.from_bytes(first_bytes(hub, name, 8, reporter), "little")
    if length <= LONGEST_HEADER:
        with suppress(ValueError):
            return json.loads(first_bytes(hub, name, 8 + length, reporter)[8:])
    return None
