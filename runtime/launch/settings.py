"""What a user chooses about how a model runs."""

from dataclasses import dataclass

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.models.resolve import DEFAULT_MODEL
from dspark.runtime.server.command import DEFAULT_CONTEXT

DRAFT_LENGTHS = ("auto", *"01234567")


@dataclass(frozen=True)
class RunSettings:
    """The fields up to `idle` are named after their flags."""

    model: str = DEFAULT_MODEL
    draft: str | None = None
    no_draft: bool = False
    draft_length: str = "auto"
    ctx: int = DEFAULT_CONTEXT
    threads: int | None = None
    backend: Backend = Backend.auto
    parallel: int = 1
    idle: int = 0
    origins: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    """Arguments for llama-server."""
    keeps_prompts: bool = False
    """Whether the state of prompts goes to disk, where a later server finds it."""

    def __post_init__(self) -> None:
        if self.draft and self.no_draft:
            raise DsparkError("--draft and --no-draft contradict each other.", "Give one of them.")
        if self.draft_length not in DRAFT_LENGTHS:
            raise DsparkError(
                f"--draft-length {self.draft_length} is not a length.", "Use auto, or a number from 0 to 7."
            )
