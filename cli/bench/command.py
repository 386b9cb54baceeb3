"""bench."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.bench.plot import check_plot_path, write_plot
from dspark.cli.bench.table import describe
from dspark.cli.bench.verdict import verdict
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.host.cpu import default_threads, processor_name
from dspark.runtime.host.memory import memory_bandwidth
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.start import settle_backend
from dspark.runtime.measure.backends import on_each_backend, remember_order
from dspark.runtime.measure.baseline_files import prepare_stock
from dspark.runtime.measure.bench import Bench, Entry
from dspark.runtime.measure.peers import connect, parse_peers
from dspark.runtime.measure.prompts import load_prompts, questions
from dspark.runtime.measure.summary import summarize
from dspark.runtime.measure.timing import FEWEST_TOKENS
from dspark.runtime.models.resolve import DEFAULT_MODEL, find_model
from dspark.runtime.server import arguments
from dspark.runtime.server.command import DEFAULT_CONTEXT, Launch
from dspark.runtime.settings.run import with_base_for_adapters

JSON_VERSION = 1
SMALLEST_CONTEXT = 256
OUR_FLAGS = ("--host", "--port", "--api-key", "--api-key-file", "--model", "-m", "--model-draft", "-md")


@options.with_settings()
def bench(
    settings_for: options.SettingsFor,
    context: typer.Context,
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names, repositories, folders or GGUF files.")
    ] = None,
    stock: Annotated[bool, typer.Option("--stock", help="Also time unpatched llama.cpp, at its best setting.")] = False,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=URL", help="Also time an OpenAI-compatible server that you run. Add #MODEL to choose."
        ),
    ] = None,
    compare_backends: Annotated[
        bool, typer.Option("--compare-backends", help="Time the CPU and each GPU; auto then uses the fastest.")
    ] = False,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own: text with one on each line, or JSON Lines.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf file.")] = None,
    seconds: Annotated[float, typer.Option(metavar="S", min=0, help="About how long to measure.")] = 120,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=FEWEST_TOKENS, max=2**30, help="Per reply. Default: what fits the time, to 128."),
    ] = None,
    system_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help="The prompt kept over a restart; 0 for none. Default: what fits the time, to 2000."
        ),
    ] = None,
) -> None:
    """Measure the speed on this machine, with and without the draft. Arguments after -- go to llama-server.

    \b
      dspark bench demo
      dspark bench --compare-backends
      dspark bench --stock --plot speed.png
      dspark bench --peer ollama=http://localhost:11434/v1
      dspark bench minicpm5-2b minicpm5-1b --prompts mine.txt
    """
    extra = context.meta[options.ENGINE_ARGUMENTS]
    runs = [replace(settings_for(model), extra=extra, auto_ctx=DEFAULT_CONTEXT) for model in models or [DEFAULT_MODEL]]
    runs = with_base_for_adapters(runs)
    if compare_backends:
        if context.params["backend"] != Backend.auto:
            raise DsparkError("--compare-backends times every backend, and --backend names one.", "Give one of them.")
        runs = [replace(run, backend=Backend.cpu) for run in runs]
    _check_arguments(extra, stock, seconds, min(run.ctx_bound for run in runs))
    if plot:
        check_plot_path(plot)
    asked = load_prompts(prompts)
    for run in runs:
        find_model(run.model)  # a mistyped name shows before the first model is converted
    peers = [connect(each) for each in parse_peers(peer or [])]

    prepared = [settle_backend(prepare(run, REPORTER), REPORTER) for run in runs]
    groups = [on_each_backend(launch, REPORTER) if compare_backends else [launch] for launch in prepared]
    origins = [launch for launch, group in zip(prepared, groups, strict=True) for _ in group]
    launches = _with_distinct_names([launch for group in groups for launch in group])
    if arguments.is_simulated(extra) and not all(launch.draft for launch in launches):
        raise DsparkError("Simulated acceptance needs a draft for every model.", "Give one with --draft.")
    entries = [Entry(launch, prepare_stock(launch, REPORTER) if stock else None) for launch in launches]
    entries[0] = replace(entries[0], peers=peers)

    REPORTER.note(f"Measuring for about {seconds:g} s. Other busy programs will disturb it.")
    cores = launches[0].threads or default_threads()
    bandwidth = memory_bandwidth(cores)
    found = Bench(asked, REPORTER, max_tokens, system_tokens).run(entries, seconds)
    summaries = summarize(found, questions(asked), bandwidth)
    report = {
        "version": JSON_VERSION,
        "machine": {"processor": processor_name(), "threads": cores, "bandwidth_bytes_per_second": bandwidth},
        "prompts": str(prompts or "model-written"),
        "engine_arguments": extra,
        "models": summaries,
        "verdict": verdict(summaries),
    }
    print(json.dumps(report, indent=1) if as_json else describe(report), flush=True)
    if compare_backends and not extra:  # with other arguments, it is not what chat and serve would run
        for launch in prepared:
            own = [summary for summary, origin in zip(summaries, origins, strict=True) if origin is launch]
            remember_order(launch, own, REPORTER)
    if plot:
        write_plot(report, plot)


def _check_arguments(extra: Sequence[str], stock: bool, seconds: float, context: int) -> None:
    given = arguments.flags(extra)
    if taken := [flag for flag in OUR_FLAGS if flag in given]:
        raise DsparkError(f"bench sets {taken[0]} for each server itself.", "Leave it out; name models before --.")
    if stock and arguments.SYNTHETIC_LENGTH in given:
        raise DsparkError(
            f"{arguments.SYNTHETIC_LENGTH} cannot be cut to each of stock's draft lengths.", f"Use {arguments.RATES}."
        )
    if not math.isfinite(seconds):
        raise DsparkError(f"--seconds {seconds} is not a time.", "Use a number such as 120.")
    if context < SMALLEST_CONTEXT:
        raise DsparkError(f"--ctx {context} is too small to measure in.", f"Use at least {SMALLEST_CONTEXT}.")


def _with_distinct_names(launches: Sequence[Launch]) -> list[Launch]:
    names = [launch.name for launch in launches]
    return [
        replace(launch, name=f"{launch.name} #{place}") if names.count(launch.name) > 1 else launch
        for place, launch in enumerate(launches, 1)
    ]
