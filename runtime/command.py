"""The llama-server command line for a model and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.build import server_path
from dspark.runtime.files import short_hash

DEFAULT_CONTEXT = 8192
VENDOR_SAMPLING = ("--temp", "1.0", "--top-p", "0.95", "--top-k", "0", "--min-p", "0")
"""llama.cpp's own min-p of 0.05 makes MiniCPM5 repeat itself."""


@dataclass(frozen=True)
class Launch:
    name: str
    target: Path
    draft: Path | None = None
    draft_length: str = "auto"
    context: int = DEFAULT_CONTEXT
    threads: int | None = None
    parallel: int = 1
    extra: Sequence[str] = ()
    """Passed to llama-server last, so they win."""


def server_command(engine: Path, launch: Launch, host: str, port: int) -> list[str]:
    command = [str(server_path(engine)), "--model", str(launch.target), "--alias", launch.name.replace(",", " ")]
    command += ["--host", host, "--port", str(port), "--cors-origins", "localhost", "--no-ui", "--metrics"]
    command += ["--ctx-size", str(launch.context), "--parallel", str(launch.parallel), "--kv-unified"]
    # Fitting loads every model twice, and the server runs a step at start even without a warm-up.
    command += ["--fit", "off", "--no-warmup", "--reasoning", "off", *VENDOR_SAMPLING]
    # Larger batches only make buffers larger. At llama.cpp's own --poll, threads spin on long after a reply.
    command += ["--batch-size", "512", "--poll", "2"]
    if launch.threads:
        command += ["--threads", str(launch.threads)]
    if launch.draft:
        costs = short_hash(engine.name, _identity(launch.target), _identity(launch.draft), launch.threads, launch.extra)
        command += ["--model-draft", str(launch.draft), "--spec-type", "draft-dspark"]
        command += ["--draft-length", launch.draft_length, "--draft-costs", str(paths.stored("costs") / f"{costs}.txt")]
    return [*command, *launch.extra]


def _identity(model: Path) -> tuple[str, int]:
    return str(model), model.stat().st_size
