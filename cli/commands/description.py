"""What `show` finds out about a model. The fields of these classes are the keys of its JSON."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import draft_for, offered_draft, sized_launch
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.draft_match import DRAFT_ARCHITECTURE, check_files_match
from dspark.runtime.modelfile.embedding import EMBEDDING_CONTEXT, Embedding, embedding_of
from dspark.runtime.modelfile.footprint import bits_per_weight, count_weights
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.modelfile.kinds import require_runnable
from dspark.runtime.modelfile.parts import model_bytes
from dspark.runtime.models.catalog import offer
from dspark.runtime.models.resolve import HubSource, Model, Source, find_model
from dspark.runtime.models.store import is_stored, stored_draft, stored_gguf
from dspark.runtime.server.command import KvType
from dspark.runtime.server.memory import crowding_warning, fit_in_memory, memory_budget, memory_needed
from dspark.runtime.settings.run import RunSettings

TEMPLATE_FEATURES = {"tools": r"\btools\b", "thinking": r"thinking|think>|reasoning_content"}
"""What a template's text holds if it has the feature. Asking the engine would mean compiling it and loading the model."""


@dataclass(frozen=True)
class Weights:
    file: Path
    architecture: str | None
    parameters: int
    type: str
    bytes: int
    bits_per_weight: float

    @property
    def is_dspark_draft(self) -> bool:
        return self.architecture == DRAFT_ARCHITECTURE


@dataclass(frozen=True)
class Draft:
    name: str
    weights: Weights | None = None


@dataclass(frozen=True)
class Memory:
    start_bytes: int
    full_bytes: int
    available_bytes: int
    kv_type: KvType
    problem: str | None
    """Why it does not fit."""


@dataclass
class Description:
    """None stands for what does not apply, or is not known before the model is here."""

    model: str
    kind: Literal["chat", "embedding", "reranker", "draft"] | None = None
    weights: Weights | None = None
    context: int | None = None
    context_limit: int | None = None
    draft: Draft | None = None
    lookup: bool | None = None
    template_features: dict[str, bool] | None = None
    memory: Memory | None = None
    source: str | None = None
    licence: str | None = None
    download_bytes: int | None = None


def describe(settings: RunSettings) -> Description:
    model = find_model(settings.model, reporter=REPORTER, base=settings.base)
    draft = draft_for(model, settings)
    found = Description(model.name, draft=Draft(draft.name) if draft else None)
    if _is_ready(model.source, model.target):
        _add_file(found, model, draft, settings)
    if isinstance(model.source, HubSource):
        _add_origin(found, model.source)
    return found


def _is_ready(source: Source, target: Source | None) -> bool:
    """Whether its GGUF file can be had with no download, and without minutes of quantizing."""
    if is_stored(source, target):
        return True
    with suppress(DsparkError):  # the Hub may be out of reach
        return not source.quantized_to and source.is_at_hand() and (not target or target.is_at_hand())
    return False


def _add_origin(found: Description, source: HubSource) -> None:
    lock = load_lockfile()
    found.source, size = source.origin, sum(file.size or 0 for file in source.pinned.files.values())
    if found.model in (*lock.pairs, *lock.checkpoints):
        pinned = offer(lock, found.model)
        found.licence, size = pinned.licence, pinned.download_bytes
    found.download_bytes = size if size and not found.weights else None


def _add_file(found: Description, model: Model, draft: Source | None, settings: RunSettings) -> None:
    file = stored_gguf(model.source, target=model.target, reporter=REPORTER)
    header = read_header(file)
    found.weights = _weights(file, header)
    if embedding := embedding_of(header):
        found.kind = "reranker" if embedding == Embedding.reranker else "embedding"
    else:
        found.kind = "draft" if found.weights.is_dspark_draft else "chat"
    if found.kind != "chat":
        found.draft = None
    if found.kind == "draft":
        return

    draft_file, draft = None, draft or offered_draft(model, header, settings, REPORTER)
    if embedding:
        settings = replace(settings, auto_ctx=EMBEDDING_CONTEXT)
    elif draft and _is_ready(draft, model.source):
        draft_file = stored_draft(draft, model.source, reporter=REPORTER)
        check_files_match(draft_file, draft_header := read_header(draft_file), file, header)
        found.draft = Draft(draft.name, _weights(draft_file, draft_header))
    found.lookup = found.kind == "chat" and not draft and not settings.no_draft
    found.template_features = _features(header)
    found.context_limit = header.model_field("context_length")
    found.context, found.memory = _plan_memory(model.name, file, draft_file, settings)


def _plan_memory(name: str, file: Path, draft: Path | None, settings: RunSettings) -> tuple[int, Memory]:
    """The context that fits, and what it takes."""
    launch = sized_launch(settings, name, file, draft, REPORTER)
    available, problem = memory_budget(), None
    try:
        launch = fit_in_memory(launch)
        if warning := crowding_warning(launch):
            REPORTER.note(warning)
    except DsparkError as error:
        problem = f"{error.cause} {error.remedy}"
    at_start = memory_needed(replace(launch, context=0))
    return launch.context, Memory(at_start, memory_needed(launch), available, launch.kv_type, problem)


def _weights(file: Path, header: Header) -> Weights:
    require_runnable(str(file), header)
    if not (parameters := count_weights(file)):
        raise DsparkError(f"{file} holds no weights.", "Pass a model's GGUF file.")
    if not (name := header.fields.get("dspark.type")):
        from gguf import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2].lower() for kind in LlamaFileType}
        name = names.get(header.fields.get("general.file_type", -1), "unknown")
    architecture = header.fields.get("general.architecture")
    return Weights(file, architecture, parameters, name, model_bytes(file), bits_per_weight(file))


def _features(header: Header) -> dict[str, bool]:
    """Empty for a model without a template."""
    template = "".join(str(text) for key, text in header.fields.items() if key.startswith("tokenizer.chat_template"))
    return {name: bool(re.search(pattern, template)) for name, pattern in TEMPLATE_FEATURES.items() if template}
