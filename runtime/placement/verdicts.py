"""What --backend auto has found out about each GPU, so that a warm start asks nothing. docs/formats.md has the file."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.gpu_build import gpu_engine_folder
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.host.gpus import FOLDER, forget_devices, known_devices
from dspark.runtime.placement.gpu_trial import gpu_split
from dspark.runtime.placement.ranking import forget_rankings
from dspark.runtime.records import read_record, write_record
from dspark.runtime.server.command import Launch

VERSION = 1
CLEAR_LEAD = 1.1
"""A trial is short, so a smaller lead may be noise."""


@dataclass(frozen=True)
class Verdict:
    model: str
    gpu: Gpu
    fault: str | None = None
    """Why the GPU cannot be trusted."""
    speedup: float = 0.0
    """Its speed divided by the CPU's."""

    def objection(self) -> str | None:
        if self.fault or self.speedup >= CLEAR_LEAD:
            return self.fault
        return f"It ran {self.model} at {self.speedup:.2f} times the CPU's speed, which is no clear gain."


def _path(launch: Launch, backend: Backend) -> Path:
    engine = gpu_engine_folder(backend)
    built = [file.stat().st_mtime_ns for file in engine.glob(f"*ggml-{backend}.*")]
    sources = [source and source.key() for source in (launch.source, launch.draft_source)]
    # They choose the device and the kernels, and are how people work around a driver.
    variables = sorted(item for item in os.environ.items() if re.match("GGML_|.*_VISIBLE_DEVICES", item[0]))
    settings = (str(launch.kv_type), launch.threads, gpu_split(launch), variables)
    key = short_hash(str(engine), built, known_devices(backend), sources, settings)
    return paths.home() / FOLDER / f"verdict-{backend}-{key}.json"


def load_verdict(launch: Launch, backend: Backend) -> Verdict | None:
    return read_record(_path(launch, backend), Verdict, VERSION)


def save_verdict(launch: Launch, verdict: Verdict) -> None:
    if paths.writable(FOLDER):
        write_record(_path(launch, verdict.gpu.backend), verdict, VERSION)


def forget_verdict(launch: Launch) -> None:
    with suppress(OSError, DsparkError):
        _path(launch, launch.backend).unlink()


def all_verdicts() -> list[Verdict]:
    files = sorted((paths.home() / FOLDER).glob("verdict-*.json"), key=lambda file: file.stat().st_mtime)
    latest = {(each.model, each.gpu.name): each for file in files if (each := read_record(file, Verdict, VERSION))}
    return list(latest.values())


def is_news(text: str) -> bool:
    """True only the first time, so that a reason is given once."""
    if folder := paths.writable(FOLDER):
        try:
            (folder / f"said-{short_hash(text)}").touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def forget_all() -> None:
    """Deletes only what dspark wrote, as the folders may hold the user's files too."""
    forget_rankings()
    forget_devices()
    for file in list((paths.home() / FOLDER).glob("*")):
        is_said = re.fullmatch("said-[0-9a-f]{12}", file.name) and file.is_file() and file.stat().st_size == 0
        if is_said or (file.match("verdict-*.json") and read_record(file, Verdict, VERSION)):
            file.unlink()
