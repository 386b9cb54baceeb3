"""A server for other programs: its address and guards, and a launch for each of its models."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.web_app import build_app, ready_made_app
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.pooling import check_pooling
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.sharing import registration_of
from dspark.runtime.launch.start import start
from dspark.runtime.progress import Reporter
from dspark.runtime.server import arguments
from dspark.runtime.server.access import allowed_origins, api_key, require_key_beyond_loopback
from dspark.runtime.server.command import Launch
from dspark.runtime.server.process import Address, ServerProcess, claim_port
from dspark.runtime.settings.request_defaults import request_defaults
from dspark.runtime.settings.run import RunSettings, with_base_for_adapters

OUR_FLAGS = ("--host", "--port", "--api-key", "--api-key-file")


def prepare_serving(
    runs: Sequence[RunSettings],
    reporter: Reporter,
    *,
    host: str,
    port: int,
    api_key_file: str | Path | None,
    allow_origin: Sequence[str] | None,
    parallel: int,
    idle: int,
    extra: Sequence[str],
    needs_port: bool = True,
    ui: bool | None = None,
) -> tuple[list[Launch], Address]:
    """Every mistake shows before the minutes of downloading and compiling.

    Unless `ui` says otherwise, the chat app is served if it came with the package.
    """
    if len(runs) > 1 and runs[0].draft and all(run.draft == runs[0].draft for run in runs):
        raise DsparkError(
            "--draft belongs to one model, and there are several.",
            "Serve that model on its own port, or name the draft in its table in the settings file.",
        )
    if taken := [name for flag in arguments.flags(extra) if (name := flag.partition("=")[0]) in OUR_FLAGS]:
        raise DsparkError(
            f"{taken[0]} cannot go to llama-server directly.", "Use --host, --port and --api-key-file before --."
        )
    runs = [replace(run, defaults=request_defaults(run.name)) for run in with_base_for_adapters(runs)]
    key = api_key(api_key_file)
    require_key_beyond_loopback(host, key)
    origins = allowed_origins(allow_origin or (), key)
    if needs_port:
        claim_port(host, port)
    web_app = ready_made_app() if ui is None else build_app(reporter) if ui else None

    launches: list[Launch] = []
    for run in runs:
        run = replace(run, parallel=parallel, idle=idle, origins=origins, extra=tuple(extra))
        run = replace(run, keeps_prompts=True, may_embed=True)
        shared_gpu = next((launch.backend for launch in launches if launch.gpu), None)  # a server has one engine
        launches.append(replace(prepare(run, reporter, shared_gpu), web_app=web_app))
    if len({launch.backend for launch in launches if launch.gpu}) > 1:
        raise DsparkError(
            "The models' settings name two GPU backends, and a server has one.", "Choose it with --backend."
        )
    check_pooling(launches)
    return launches, Address(host, port, key)


def serve_in_foreground(
    launches: Sequence[Launch],
    address: Address,
    reporter: Reporter,
    when_ready: Callable[[Sequence[Launch], ServerProcess], None],
    logs_to_file: bool = False,
) -> None:
    """Returns when the server has been stopped."""
    address = replace(address, port=claim_port(address.host, address.port))
    log = _log_file(address) if logs_to_file and paths.writable("servers") else None
    with start(launches, reporter, address, log) as (placed, server):
        registration = registration_of(server, placed)
        try:
            with suppress(DsparkError, OSError):  # on a read-only home it still serves, though ps cannot show it
                registration.save()
            when_ready(placed, server)
            if server.process.wait():
                raise server.failure()
        finally:
            registration.forget()


def serve_detached(
    launches: Sequence[Launch], address: Address, reporter: Reporter
) -> tuple[Sequence[Launch], ServerProcess]:
    """Returns once the server answers, and leaves it running."""
    address = replace(address, port=claim_port(address.host, address.port))
    with start(launches, reporter, address, _log_file(address), outlives=True) as (placed, server):
        registration_of(server, placed).save()
    return placed, server


def _log_file(address: Address) -> Path:
    return paths.stored("servers") / f"{address.port}.log"
