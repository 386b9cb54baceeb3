"""show."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dspark.cli import options
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.launch.prepare import context_for, draft_for
from dspark.runtime.launch.settings import RunSettings
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.draft_match import check_files_match, is_dspark_draft, is_ordinary_draft
from dspark.runtime.modelfile.embedding import EMBEDDING_CONTEXT, embedding_of
from dspark.runtime.modelfile.footprint import bits_per_weight, embedding_bytes
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.models.catalog import offer
from dspark.runtime.models.resolve import DEFAULT_MODEL, HubSource, Model, Source, find_model
from dspark.runtime.models.store import is_stored, stored_draft, stored_gguf
from dspark.runtime.server.command import KvType, Launch
from dspark.runtime.server.memory import fit_in_memory, memory_budget, memory_needed

TEMPLATE_FEATURES = {"tools": r"\btools\b", "thinking": r"thinking|think>|reasoning_content"}
"""What a template's text holds if it has the feature. Asking the engine would mean compiling it and loading the model."""
Rows = dict[str, str]


@options.with_run_options
def show(settings_for: options.SettingsFor, model: options.ModelArgument = DEFAULT_MODEL) -> None:
    """Show a model's type, context, draft, template features and memory. Downloads no model."""
    settings, found = settings_for(model), find_model(model)
    draft = draft_for(found, settings)
    if is_ready := _is_ready(found.source, found.target):
        rows = _file_rows(found, draft, settings)
    else:
        rows = {"Draft": draft.name} if draft else {}
    rows = {"Model": found.name} | rows | _origin_rows(found, is_ready)
    print(table([[label, printable(text)] for label, text in rows.items()]), flush=True)
    if not is_ready:
        REPORTER.note(f"\nIts type, context, template and memory show once it is here. Get it: dspark convert {model}")


def _is_ready(source: Source, target: Source | None) -> bool:
    """Whether its GGUF file can be had with no download, and without minutes of quantizing."""
    if is_stored(source, target):
        return True
    with suppress(DsparkError):  # the Hub may be out of reach
        return not source.quantized_to and source.is_at_hand() and (not target or target.is_at_hand())
    return False


def _origin_rows(model: Model, is_ready: bool) -> Rows:
    lock = load_lockfile()
    if not isinstance(model.source, HubSource):
        return {}
    rows, size = {"Source": model.source.origin}, sum(file.size or 0 for file in model.source.pinned.files.values())
    if model.name in (*lock.pairs, *lock.checkpoints):
        pinned = offer(lock, model.name)
        rows["Licence"], size = pinned.licence, pinned.download_bytes
    return rows | ({"Download": human_size(size)} if size and not is_ready else {})


def _file_rows(model: Model, draft: Source | None, settings: RunSettings) -> Rows:
    file = stored_gguf(model.source, target=model.target, reporter=REPORTER)
    header = read_header(file)
    weights = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    count = f"{weights / 1e9:.1f} billion" if weights >= 1e9 else f"{weights / 1e6:.0f} million"
    kind = "DSpark draft" if is_dspark_draft(header) else header.fields.get("general.architecture")
    rows = {"Architecture": f"{kind}, {count} parameters", "Type": _type(file, header)}
    if is_dspark_draft(header):
        return rows | {"File": str(file)}

    draft_file = None
    if embedding_of(header):
        settings = replace(settings, auto_ctx=EMBEDDING_CONTEXT)
        drafting = "none, as it is an embedding model"
    elif not draft:
        drafting = "none" if settings.no_draft else "none, so it drafts by n-gram lookup"
    elif _is_ready(draft, model.source):
        draft_file = stored_draft(draft, model.source, reporter=REPORTER)
        check_files_match(draft_file, draft_header := read_header(draft_file), file, header)
        kind = "an ordinary model" if is_ordinary_draft(draft_file) else "DSpark"
        drafting = f"{draft.name}: {kind}, {_type(draft_file, draft_header)}"
    else:
        drafting = f"{draft.name}, which is not here yet, and not counted in the memory"

    context, is_auto = context_for(settings, model.name, file, REPORTER)
    launch = Launch(
        model.name,
        file,
        draft_file,
        context=context,
        engine=Path(),  # nothing is started
        auto_context=context if is_auto else None,
        kv_type=KvType.f16 if settings.kv_type == KvType.auto else settings.kv_type,
        may_quantize_kv=settings.kv_type == KvType.auto,
    )
    available = memory_budget()
    try:
        launch = fit_in_memory(launch)
        on_disk = embedding_bytes(launch.target)
        memory = (
            f"{human_size(memory_needed(replace(launch, context=0)) - on_disk)} at the start, and "
            f"{human_size(memory_needed(launch) - on_disk)} with its {launch.kv_type.upper()} cache full; "
            f"{human_size(available)} is available"
        )
    except DsparkError as error:
        memory = f"{error.cause} {error.remedy}"
    limit = header.model_field("context_length")
    return rows | {
        "Context": f"{launch.context} tokens" + f", of at most {limit}" * bool(limit),
        "Draft": drafting,
        "Template": _features(header),
        "Memory": memory,
        "File": str(file),
    }


def _type(file: Path, header: Header) -> str:
    if not (name := header.fields.get("dspark.type")):
        from gguf import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2].lower() for kind in LlamaFileType}
        name = names.get(header.fields.get("general.file_type", -1), "unknown")
    if not header.tensors:
        raise DsparkError(f"{file} holds no weights.", "Pass a model's GGUF file.")
    return f"{name}, {human_size(file.stat().st_size)}, {bits_per_weight(file):.1f} bits per weight"


def _features(header: Header) -> str:
    template = "".join(str(text) for key, text in header.fields.items() if key.startswith("tokenizer.chat_template"))
    if not template:
        return "none"
    found = {name: re.search(pattern, template) for name, pattern in TEMPLATE_FEATURES.items()}
    return ", ".join(name if has else f"no {name}" for name, has in found.items())
