"""What a user chooses about how a model runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.models.resolve import find_plain_model, takes_base
from dspark.runtime.server.command import Flags, KvType
from dspark.runtime.settings.layers import is_preset, load_settings, model_of
from dspark.runtime.settings.table import DEFAULTS, RUN_SETTINGS, parse_settings

AUTO_CONTEXT = 32768
REPLY_TOKENS = 4096
LONGEST_CONTEXT = 2**20


@dataclass(frozen=True)
class RunSettings:
    """The fields up to `backend` are the settings of those names. A command chooses the others."""

    model: str = DEFAULTS["model"]
    base: str | None = DEFAULTS["base"]
    draft: str | None = DEFAULTS["draft"]
    no_draft: bool = DEFAULTS["no_draft"]
    draft_length: str = DEFAULTS["draft_length"]
    ctx: int | Literal["auto"] = DEFAULTS["ctx"]
    kv_type: KvType = DEFAULTS["kv_type"]
    threads: int | None = DEFAULTS["threads"]
    backend: Backend = DEFAULTS["backend"]
    parallel: int = 1
    idle: int = 0
    origins: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    """Arguments for llama-server."""
    keeps_prompts: bool = False
    """Whether the state of prompts goes to disk, where a later server finds it."""
    slot_folder: Path | None = None
    """Where the /slots route keeps the states that it saves."""
    may_embed: bool = False
    """Whether the model may be one that gives embeddings, and no replies."""
    auto_ctx: int = AUTO_CONTEXT
    """The most that --ctx auto takes, unless `opening` needs more."""
    opening: str = field(default="", repr=False)
    """The text that the first prompt is known to hold."""
    preset: str | None = None
    """The preset that named the model, whose name it then goes by."""
    defaults: Flags = field(default_factory=dict, hash=False)
    """For a server that answers other programs."""

    def __post_init__(self) -> None:
        if self.draft and self.no_draft:
            raise DsparkError("--draft and --no-draft contradict each other.", "Give one of them.")

    @property
    def name(self) -> str:
        """What the user called it, and what its settings are found by."""
        return self.preset or self.model

    @property
    def ctx_bound(self) -> int:
        """What the context cannot exceed, known before the model is."""
        return LONGEST_CONTEXT if self.ctx == "auto" else self.ctx

    @property
    def wanted_ctx(self) -> int:
        """What --ctx auto aims for. No token is shorter than a byte, and spare room takes no memory."""
        return max(self.auto_ctx, len(self.opening.encode(errors="replace")) + REPLY_TOKENS)


def with_base_for_adapters(runs: Sequence[RunSettings]) -> list[RunSettings]:
    """Among several models, --base is for those that are adapters. If none is, it stays, to be refused."""
    fits = [bool(run.base) and takes_base(find_plain_model(run.model).source) for run in runs]
    return [run if is_fit or not any(fits) else replace(run, base=None) for run, is_fit in zip(runs, fits, strict=True)]


def run_settings(model: str, **given: Any) -> RunSettings:
    """The run options that are given, and the settings for the others. `model` may be a preset."""
    chosen = load_settings(model, RUN_SETTINGS, **parse_settings(given))
    chosen |= {name: model_of(chosen[name]) for name in ("base", "draft") if chosen.get(name)}
    return RunSettings(model_of(model), **chosen, preset=model.lower() if is_preset(model) else None)
