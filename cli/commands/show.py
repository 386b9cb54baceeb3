"""show."""

from collections.abc import Iterator
from dataclasses import asdict

from dspark.cli import options
from dspark.cli.commands.description import Description, Draft, Memory, Weights, describe
from dspark.cli.json_output import JsonOption, print_json
from dspark.cli.tables import table
from dspark.runtime.console import REPORTER, printable
from dspark.runtime.files import human_size
from dspark.runtime.models.resolve import DEFAULT_MODEL


@options.with_settings()
def show(
    settings_for: options.SettingsFor, model: options.ModelArgument = DEFAULT_MODEL, as_json: JsonOption = False
) -> None:
    """Show a model's type, context, draft, template features and memory. Downloads no model."""
    found = describe(settings_for(model))
    if as_json:
        print_json(asdict(found))
    else:
        print(table([[label, printable(text)] for label, text in _rows(found) if text]), flush=True)
    if not found.weights:
        REPORTER.note(f"\nIts type, context, template and memory show once it is here. Get it: dspark convert {model}")


def _rows(found: Description) -> Iterator[tuple[str, str | None]]:
    yield "Model", found.model
    if weights := found.weights:
        count = weights.parameters
        rounded = f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.0f} million"
        yield (
            "Architecture",
            f"{'DSpark draft' if found.kind == 'draft' else weights.architecture}, {rounded} parameters",
        )
        yield "Type", _type(weights)
    if found.memory and found.template_features is not None:
        yield "Context", f"{found.context} tokens" + f", of at most {found.context_limit}" * bool(found.context_limit)
        yield "Draft", _draft(found.draft) if found.draft else _why_no_draft(found)
        features = [name if has else f"no {name}" for name, has in found.template_features.items()]
        yield "Template", ", ".join(features) or "none"
        yield "Memory", _memory(found.memory)
    elif found.draft:
        yield "Draft", found.draft.name
    yield "File", str(weights.file) if weights else None
    yield "Source", found.source
    yield "Licence", found.licence
    yield "Download", human_size(found.download_bytes) if found.download_bytes else None


def _type(weights: Weights) -> str:
    return f"{weights.type}, {human_size(weights.bytes)}, {weights.bits_per_weight:.1f} bits per weight"


def _draft(draft: Draft) -> str:
    if not draft.weights:
        return f"{draft.name}, which is not here yet, and not counted in the memory"
    kind = "DSpark" if draft.weights.is_dspark_draft else "an ordinary model"
    return f"{draft.name}: {kind}, {_type(draft.weights)}"


def _why_no_draft(found: Description) -> str:
    if found.kind != "chat":
        return f"none, as it is {'a reranker' if found.kind == 'reranker' else 'an embedding model'}"
    return "none, so it drafts by n-gram lookup" if found.lookup else "none"


def _memory(memory: Memory) -> str:
    return memory.problem or (
        f"{human_size(memory.start_bytes)} at the start, and {human_size(memory.full_bytes)} with its "
        f"{memory.kv_type.upper()} cache full; {human_size(memory.available_bytes)} is available"
    )
