"""Takes settings to a complete `Launch`: fetches, converts and builds what is missing, and chooses a backend."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.background import building_in_background
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.host.cpu import usable_cores
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.draft_match import check_files_match, is_minicpm5_2b, require_target
from dspark.runtime.modelfile.embedding import EMBEDDING_CONTEXT, Embedding, embedding_of
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.models.resolve import DEFAULT_MODEL, Model, Source, find_model, may_be_borrowed
from dspark.runtime.models.store import is_stored, stored_draft, stored_gguf
from dspark.runtime.models.upkeep import DamagedFile
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server import arguments
from dspark.runtime.server.command import KvType, Launch
from dspark.runtime.server.memory import CONTEXT_FLAGS, context_limit
from dspark.runtime.settings.run import RunSettings

FLAGS_THAT_EXTEND_A_MODEL = {"--rope-scaling", "--rope-scale", "--rope-freq-scale", "--yarn-orig-ctx", "--override-kv"}

THREAD_FLAGS = {"-t", "--threads", "-tb", "--threads-batch"}


def prepare(settings: RunSettings, reporter: Reporter = SILENT, only_gpu: Backend | None = None) -> Launch:
    """With `only_gpu`, auto chooses between that backend and the CPU."""
    from dspark.runtime.placement.backend import place

    return place(unplaced_launch(settings, reporter), settings.backend, reporter, only_gpu)


def unplaced_launch(settings: RunSettings, reporter: Reporter = SILENT) -> Launch:
    """A launch with its files and its engine. It has no backend yet, and may not fit in memory."""
    if settings.backend in GPU_BACKENDS:
        from dspark.runtime.placement.backend import check_backend

        check_backend(settings.backend)
    model = find_model(settings.model, base=settings.base, reporter=reporter)
    draft_source = draft_for(model, settings)

    with building_in_background(reporter):
        target = stored_gguf(model.source, target=model.target, reporter=reporter)
        header = read_header(target, brief=True)
        require_target(target, header)
        if embedding := embedding_of(header):
            settings = _for_embedding(settings, model.name, embedding)
        if may_be_borrowed(settings.model):
            _note_left_out(settings.model, model.name, target, header, reporter)
        draft_source = draft_source or offered_draft(model, header, settings, reporter)
        draft = _draft_file(draft_source, model.source, reporter) if draft_source else None
        draft = draft and _usable_draft(draft, target, header, reporter)
    threads, most_threads = _threads_for(settings)
    return replace(
        sized_launch(settings, settings.preset or model.name, target, draft, reporter),
        draft_length=settings.draft_length,
        threads=threads,
        most_threads=most_threads,
        engine=build(reporter=reporter),
        source=model.source,
        draft_source=draft_source,
        argument=settings.preset or settings.model,
        lookup=not draft_source and not settings.no_draft and not embedding,
        prompt_cache=_prompt_folder(settings, reporter) if settings.keeps_prompts else None,
        slot_folder=settings.slot_folder,
        idle_seconds=settings.idle,
        origins=settings.origins,
        embedding=embedding,
        defaults={} if embedding else settings.defaults,
    )


def sized_launch(settings: RunSettings, name: str, target: Path, draft: Path | None, reporter: Reporter) -> Launch:
    """The part of a launch that decides how much memory it takes. It has no engine yet."""
    context, is_auto = _context_for(settings, name, target, reporter)
    return Launch(
        name,
        target,
        draft,
        context=context,
        parallel=settings.parallel,
        extra=settings.extra,
        engine=Path(),
        auto_context=context if is_auto else None,
        kv_type=KvType.f16 if settings.kv_type == KvType.auto else settings.kv_type,
        may_quantize_kv=settings.kv_type == KvType.auto,
    )


def _threads_for(settings: RunSettings) -> tuple[int, int | None]:
    """The efficiency cores are offered to the engine too, unless the user gave a number."""
    if settings.threads:
        return settings.threads, None
    cores, is_given = usable_cores(), THREAD_FLAGS & set(arguments.flags(settings.extra))
    return cores.fast, cores.total if cores.total > cores.fast and not is_given else None


def draft_for(model: Model, settings: RunSettings) -> Source | None:
    """The draft that the settings name, or else the model's own."""
    if settings.draft:
        return find_model(settings.draft).source
    return None if settings.no_draft else model.draft


def offered_draft(model: Model, header: Header, settings: RunSettings, reporter: Reporter) -> Source | None:
    """MiniCPM5-2B's draft, for any GGUF file or adapter of it. It is only named, until the user has taken it once."""
    if settings.no_draft or not (model.source.is_gguf or model.source.base) or not is_minicpm5_2b(header):
        return None
    if settings.model.lower() in (lock := load_lockfile()).checkpoints:  # half of a pair, named so as to run alone
        return None
    if not (draft := find_model(DEFAULT_MODEL).draft) or is_stored(draft, model.source):
        return draft
    reporter.note(
        f"{model.name} is MiniCPM5-2B, which answers faster with its DSpark draft, a download of "
        f"{human_size(lock.sizes[draft.name])}. Add --draft {draft.name} once, and it is used from then on."
    )
    return None


def _note_left_out(argument: str, name: str, target: Path, header: Header, reporter: Reporter) -> None:
    from dspark.runtime.settings.ollama import ollama_settings

    header = header if header.tensors else read_header(target)  # a brief one may end before the template
    if note := ollama_settings(argument).note(name, header):
        reporter.note(note)


def _for_embedding(settings: RunSettings, name: str, embedding: Embedding) -> RunSettings:
    if not settings.may_embed:
        kind, route = (
            ("a reranker", "rerank") if embedding == Embedding.reranker else ("an embedding model", "embeddings")
        )
        raise DsparkError(
            f"{name} is {kind}, which cannot chat.",
            f"Name a chat model. To use this one, run dspark serve and call its route /v1/{route}.",
        )
    return replace(settings, auto_ctx=min(settings.auto_ctx, EMBEDDING_CONTEXT))


def _context_for(settings: RunSettings, name: str, target: Path, reporter: Reporter) -> tuple[int, bool]:
    """The context's size, and whether it may shrink to fit in memory."""
    limit = context_limit(target)
    if (passed := arguments.value(settings.extra, CONTEXT_FLAGS) or "").isdecimal():
        return int(passed) or limit or settings.auto_ctx, False
    if settings.ctx == "auto":
        return min(settings.wanted_ctx, limit or settings.wanted_ctx), True
    if limit and settings.ctx > limit and not FLAGS_THAT_EXTEND_A_MODEL & set(arguments.flags(settings.extra)):
        reporter.note(f"Warning: {name} holds at most {limit} tokens, so that is its context, not {settings.ctx}.")
        return limit, False
    return settings.ctx, False


def _draft_file(draft: Source, target: Source, reporter: Reporter) -> Path | None:
    try:
        return stored_draft(draft, target, reporter=reporter)
    except DamagedFile as error:
        reporter.note(f"Warning: {error.cause} Continuing without the draft.")
        return None


def _usable_draft(draft: Path, target: Path, target_header: Header, reporter: Reporter) -> Path | None:
    """A damaged draft only costs speed. One that was made for another target is a mistake, and stops the command."""
    try:
        header = read_header(draft, brief=True)
    except DsparkError as error:
        reporter.note(f"Warning: {error.cause} Continuing without the draft.")
        return None
    check_files_match(draft, header, target, target_header)
    return draft


def _prompt_folder(settings: RunSettings, reporter: Reporter) -> Path | None:
    if "--prompt-dir" in arguments.flags(settings.extra):
        return None
    with suppress(OSError):
        if folder := paths.writable("prompts"):
            folder.chmod(0o700)
            return folder
    reporter.note(f"Warning: prompts cannot be kept in {paths.home()}, so each start computes them again.")
    return None
