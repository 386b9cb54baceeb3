"""Lets one command use the server that another has started, and so skip loading the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server.command import CHAT_DEFAULTS, KvType, Launch
from dspark.runtime.server.process import Server, ServerProcess
from dspark.runtime.server.registry import Registration, ServedModel, running_servers
from dspark.runtime.settings.request_defaults import request_defaults
from dspark.runtime.settings.run import REPLY_TOKENS, RunSettings


def _identity(launch: Launch) -> str:
    """A hash of what decides a reply. It covers the sources and not the files, as a backend may run copies."""
    sources = [source and source.key() for source in (launch.source, launch.draft_source)]
    settings = (launch.draft_length, launch.lookup, launch.threads, launch.most_threads, tuple(launch.extra))
    return short_hash(sources, str(launch.engine), settings)


def _has_context_for(model: ServedModel, server: Server, launch: Launch, settings: RunSettings) -> bool:
    """What counts is the size that the server aimed for, as a second one would find no more memory than it did."""
    if not launch.auto_context:
        return model.context == launch.context
    if (aim := model.auto_context or model.context) >= launch.auto_context:
        return True
    if aim >= settings.auto_ctx:  # the opening was judged by its bytes, and has far fewer tokens
        with suppress(DsparkError):
            request = {"content": settings.opening.encode(errors="replace").decode(), "parse_special": False}
            return len(server.client.call("/tokenize", request)["tokens"]) + REPLY_TOKENS <= model.context
    return False


def _has_fitting_defaults(model: ServedModel, launch: Launch, settings: RunSettings) -> bool:
    """A chat sends its own settings, so the same ones as defaults do it no harm. But it can drop its system prompt."""
    if model.defaults == launch.defaults:
        return True
    return CHAT_DEFAULTS not in model.defaults and model.defaults == request_defaults(settings.name)


def registration_of(server: ServerProcess, launches: Sequence[Launch]) -> Registration:
    models = [
        ServedModel(
            each.alias, _identity(each), each.backend, each.kv_type, each.context, each.auto_context, each.defaults
        )
        for each in launches
    ]
    client = server.client
    return Registration(
        server.process.pid, list(server.arguments), client.host, client.port, client.key, server.log, models
    )


def find_server(launch: Launch, settings: RunSettings, reporter: Reporter) -> tuple[Launch, Server] | None:
    """A running server with the same model and settings, where auto accepts whatever it chose."""
    served = [(model, registration) for registration in running_servers() for model in registration.models]
    for model, registration in served:
        if (
            model.identity == _identity(launch)
            and _has_fitting_defaults(model, launch, settings)
            and settings.backend in (Backend.auto, model.backend)
            and settings.kv_type in (KvType.auto, model.kv_type)
            and (server := registration.server(model.name)).client.is_ready()
            and _has_context_for(model, server, launch, settings)
        ):
            return replace(launch, context=model.context, kv_type=KvType(model.kv_type)), server
    if urls := [registration.server().url for model, registration in served if model.name == launch.alias]:
        reporter.note(f"The server at {urls[0]} runs {launch.name} with other settings, so it is loaded once more.")
    return None


@contextmanager
def reuse_or_start(
    settings: RunSettings, reporter: Reporter = SILENT, may_share: bool = True
) -> Iterator[tuple[Launch, Server]]:
    """A running server with the same model and settings, or else a private one."""
    launch = unplaced_launch(settings, reporter)
    # Before the check of memory, of which that server holds its share already.
    if may_share and (found := find_server(launch, settings, reporter)):
        yield found
        return
    from dspark.runtime.launch.start import start  # a warm chat has no use for these
    from dspark.runtime.placement.backend import place

    with start([place(launch, settings.backend, reporter)], reporter) as (placed, server):
        yield placed[0], server
