"""The llama-server command line for one or several models and their settings."""

import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.build import server_path
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash, whole_file
from dspark.runtime.host.backends import GPU_BACKENDS, Backend, Gpu, has_module
from dspark.runtime.modelfile.draft_match import spec_type
from dspark.runtime.modelfile.embedding import Embedding
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.resolve import Source

DEFAULT_CONTEXT = 8192
"""For measurements and the bindings. The commands' default is auto."""
VENDOR_SAMPLING = {"temp": "1.0", "top-p": "0.95", "top-k": "0", "min-p": "0"}
"""llama.cpp's own min-p of 0.05 makes MiniCPM5 repeat itself."""
REPLY_BOUNDS = ("--reasoning-budget", "2048", "--loop-limit", "384")
REQUEST_LIMITS = ("--max-body", "4", "--max-queue", "64")
BATCH = 512
"""Larger ones only make buffers larger."""
SWITCH = "true"
"""The value, in a router's file, of a flag that takes none."""
CHAT_DEFAULTS = "chat-defaults"
Flags = dict[str, str]
"""llama-server's flags, without their hyphens."""


class KvType(StrEnum):
    """The type of the target's KV cache."""

    auto = "auto"
    f16 = "f16"
    q8_0 = "q8_0"


@dataclass(frozen=True)
class Launch:
    """All that a server needs to run one model."""

    name: str
    target: Path
    draft: Path | None = None
    draft_length: str = "auto"
    context: int = DEFAULT_CONTEXT
    threads: int | None = None
    parallel: int = 1
    extra: Sequence[str] = ()
    """Passed to llama-server last, so they win."""
    _: KW_ONLY
    most_threads: int | None = None
    """If given, the CPU's engine measures which number between `threads` and this is fastest."""
    engine: Path
    """The folder of the CPU's engine."""
    source: Source | None = None
    draft_source: Source | None = None
    """`source` and `draft_source` are what the files were made from."""
    argument: str | None = None
    """The model as the user named it, for the command that the server's start page shows."""
    lookup: bool = False
    """Whether to draft by lookup when there is no draft model."""
    auto_context: int | None = None
    """With --ctx auto, the size that it aims for. `context` is as much of that as fits in memory."""
    kv_type: KvType = KvType.f16
    may_quantize_kv: bool = False
    """Whether Q8_0 may take the place of an F16 cache, where it is faster or F16 does not fit."""
    prompt_cache: Path | None = None
    slot_folder: Path | None = None
    idle_seconds: int | None = None
    origins: Sequence[str] = ()
    web_app: Path | None = None
    """The folder of the chat app, to serve at /."""
    embedding: Embedding | None = None
    defaults: Flags = field(default_factory=dict, hash=False)
    """For requests that do not choose."""
    gpu: Gpu | None = None
    """Its engine then runs in place of the CPU's."""
    may_leave_gpu: bool = False

    @property
    def backend(self) -> Backend:
        return self.gpu.backend if self.gpu else Backend.cpu

    @property
    def alias(self) -> str:
        return alias_of(self.name)


def alias_of(name: str) -> str:
    """The name that requests use, without the characters that mean something to llama-server."""
    return re.sub(r"[,:\[\]*\x00-\x1f]", "_", name).strip() or "_"


def server_command(launch: Launch) -> list[str]:
    engine = _engine_for([launch])
    own = []
    for flag, value in _model_flags(engine, launch).items():
        own += [f"--{flag}"] if value == SWITCH else [f"--{flag}", value]
    return [str(server_path(engine)), "--alias", launch.alias, *own, *_shared_flags([launch])]


def router_command(launches: Sequence[Launch], max_loaded: int) -> list[str]:
    """A server that starts one more for each model when it is asked for. Guards and limits are the first launch's."""
    names = [launch.alias for launch in launches]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DsparkError(
            f"Two models are named {repeated[0]}, so requests could not choose.", "Rename one's file or folder."
        )
    engine, text = _engine_for(launches), ""
    for launch in launches:
        text += f"[{launch.alias}]\n"
        for flag, value in _model_flags(engine, launch).items():
            quoted = json.dumps(value).replace("#", r"\u0023").replace(";", r"\u003b")  # or they start a comment
            text += f"{flag} = {quoted}\n"
    presets = (paths.writable("presets") or Path(tempfile.mkdtemp())) / f"{short_hash(text)}.ini"
    with whole_file(presets) as partial:
        partial.write_text(text, encoding="utf-8")

    routing = ["--models-preset", str(presets), "--models-max", str(max_loaded), "--models-fixed"]
    return [str(server_path(engine)), *routing, *_shared_flags(launches)]


def _engine_for(launches: Sequence[Launch]) -> Path:
    """Launches that share a server share a backend, unless they are on the CPU."""
    return next((launch.gpu.engine for launch in launches if launch.gpu), launches[0].engine)


def _device_flags(engine: Path, launch: Launch) -> dict[str, str]:
    if launch.gpu:
        device = launch.gpu.device
        flags = {"device": device, "n-gpu-layers": "all"}
        return flags | ({"spec-draft-device": device, "spec-draft-ngl": "all"} if launch.draft else {})
    if any(has_module(engine, backend) for backend in GPU_BACKENDS):
        return {"device": "none"} | ({"spec-draft-device": "none"} if launch.draft else {})
    return {}


def _batch_flags(launch: Launch) -> dict[str, str]:
    flags = {"batch-size": str(BATCH)}
    if launch.embedding:
        flags["reranking" if launch.embedding == Embedding.reranker else "embeddings"] = SWITCH
    if launch.embedding in (Embedding.at_once, Embedding.reranker):
        whole = launch.context + -launch.context % BATCH  # the engine rounds its context up too
        flags |= dict.fromkeys(("batch-size", "ubatch-size"), str(whole))
    return flags


def _sampling_flags(model: Path) -> dict[str, str]:
    """The engine takes a file's own settings only where it is given no flag. It also reports a file that is unreadable."""
    own = {}
    with suppress(DsparkError, OSError):
        own = read_header(model, brief=True).fields
    return {
        flag: value
        for flag, value in VENDOR_SAMPLING.items()
        if f"general.sampling.{flag.replace('-', '_')}" not in own
    }


def _thread_flags(launch: Launch) -> dict[str, str]:
    if launch.most_threads and not launch.gpu:
        return {"threads": str(launch.most_threads), "threads-min": str(launch.threads)}
    return {"threads": str(launch.threads)} if launch.threads else {}


def _model_flags(engine: Path, launch: Launch) -> dict[str, str]:
    flags = {"model": str(launch.target)} | _device_flags(engine, launch) | _batch_flags(launch)
    flags |= {"ctx-size": str(launch.context)} | _thread_flags(launch)
    flags |= _sampling_flags(launch.target) | {"reasoning": "off"} | launch.defaults
    flags |= {"model-argument": launch.argument} if launch.argument and launch.argument != launch.alias else {}
    quantized = [] if launch.kv_type == KvType.f16 else [str(launch.kv_type)]
    flags |= {f"cache-type-{part}": kind for kind in quantized for part in "kv"}
    if launch.draft:
        flags |= {"model-draft": str(launch.draft), "spec-type": spec_type(launch.draft)}
    elif launch.lookup:
        flags["spec-type"] = "ngram-simple"
    else:
        return flags
    models = [(str(model), model.stat().st_size) for model in (launch.target, launch.draft) if model]
    device = [launch.gpu.name] if launch.gpu else []
    if costs := paths.writable("costs"):
        key = short_hash(engine.name, *models, _thread_flags(launch), launch.extra, *device, *quantized)
        flags["draft-costs"] = str(costs / f"{key}.txt")
    return flags | {"draft-length": launch.draft_length}


def _shared_flags(launches: Sequence[Launch]) -> list[str]:
    launch = launches[0]
    flags = ["--path", str(launch.web_app)] if launch.web_app else ["--no-ui"]
    flags += ["--metrics", "--sse-ping-interval", "10", *REQUEST_LIMITS]
    flags += ["--cors-origins", ",".join(launch.origins) or "localhost"]
    if launch.origins:
        flags += ["--cors-headers", "*, Authorization", "--no-cors-credentials"]  # to a browser, * leaves that one out
    flags += ["--parallel", str(launch.parallel), "--kv-unified"]
    flags += REPLY_BOUNDS
    # Fitting loads every model twice. A warm-up only delays the first request, but it shows at once if a GPU fails.
    flags += ["--fit", "off", *([] if any(each.gpu for each in launches) else ["--no-warmup", "--lazy-mode", "on"])]
    flags += ["--poll", "2"]  # at llama.cpp's own, threads spin on long after a reply
    # Prompts wait on disk instead, where the system's file cache holds them while there is memory to spare.
    flags += ["--cache-ram", "0", "--no-cache-idle-slots"]
    for flag, value in (
        ("--prompt-dir", launch.prompt_cache),
        ("--slot-save-path", launch.slot_folder),
        ("--sleep-idle-seconds", launch.idle_seconds),
    ):
        flags += [flag, str(value)] if value else []
    return [*flags, *launch.extra]
