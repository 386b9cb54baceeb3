"""eval."""

import json
import math
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.cli.tables import figure, table
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.scores import (
    Report,
    compare_on_text,
    score_on_tasks,
)
from dspark.runtime.models.resolve import find_model
from dspark.runtime.server.command import DEFAULT_CONTEXT
from dspark.runtime.settings.run import with_base_for_adapters

JSON_VERSION = 1
MAX_TOKENS, MAX_TOKENS_THINKING = 256, 4096


@options.with_settings()
def evaluate(
    settings_for: options.SettingsFor,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A pinned name, a repository, a folder or a GGUF file.")
    ],
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A reference: adds identical answers, KL and top-1 agreement.")
    ] = None,
    tasks: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own tasks, as JSON Lines.")] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure only KL and top-1 agreement, on this text.")
    ] = None,
    kl_tokens: Annotated[int, typer.Option(metavar="N", min=2, max=2**24, help="The most tokens to compare.")] = 4096,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every reply.")] = False,
    think: Annotated[bool, typer.Option("--think", help="Let the models reason first.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=2**30, help="A longer reply is a runaway. Default: 256; 4096 with --think."
        ),
    ] = None,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="Above 0, with a fixed seed.")] = 0.0,
) -> None:
    """Score a model on short tasks with checkable answers, or compare it with another.

    \b
      dspark eval demo
      dspark eval minicpm5-2b --against minicpm5-2b-bf16
      dspark eval model-w4.gguf --against model-bf16.gguf --text book.txt
    """
    runs = [replace(settings_for(model), auto_ctx=DEFAULT_CONTEXT)]
    if against is not None:
        reference = replace(settings_for(against), draft=None, auto_ctx=DEFAULT_CONTEXT)
        find_model(reference.model)  # a mistyped name shows before the first model is converted
        runs = with_base_for_adapters([*runs, reference])
    if not math.isfinite(temperature):
        raise DsparkError(f"--temperature {temperature} is not a temperature.", "Use a number such as 0.7.")
    if text and tasks:
        raise DsparkError("--text runs no tasks, so --tasks would be ignored.", "Give one of them.")
    if text and against is None:
        raise DsparkError("--text compares two models.", "Name the reference with --against.")

    if text:
        report = compare_on_text(runs, text, kl_tokens, REPORTER)
    else:
        limit = max_tokens or (MAX_TOKENS_THINKING if think else MAX_TOKENS)
        settings = {"temperature": temperature, "max_tokens": limit, "think": think}
        report = score_on_tasks(runs, tasks, settings, kl_tokens, REPORTER)
    print(json.dumps({"version": JSON_VERSION} | report, indent=1) if as_json else _describe(report))


def _describe(report: Report) -> str:
    parts = _score_table(report) if report["models"] else []
    if comparison := report["comparison"]:
        rows = [[f"{comparison['model']} against {comparison['reference']}"]]
        if report["models"]:
            count = f"{comparison['identical_answers']} of {report['models'][0]['score']['tasks']}"
            rows.append(["Identical answers", count])
        if found := comparison["divergence"]:
            where = f"{comparison['reference']}'s replies" if report["models"] else report["source"]
            rows.append(["KL divergence", f"{found['mean_kl']:.4f} nats (99th percentile {found['p99_kl']:.4f})"])
            rows.append(["Top-1 agreement", f"{found['top1_agreement']:.1%}"])
            rows.append(["Measured on", f"{found['positions']} tokens of {where}"])
        else:
            rows.append(["KL divergence", "none, as the vocabularies differ"])
        parts.append(table(rows))
    return "\n\n".join(parts)


def _score_table(report: Report) -> list[str]:
    models, settings = report["models"], report["settings"]
    scores = [model["score"] for model in models]
    rows = [["", *(model["name"] for model in models)]]
    for kinds in zip(*(model["kinds"] for model in models), strict=True):
        rows.append([f"  {kinds[0]['kind']}", *(f"{kind['correct']} of {kind['tasks']}" for kind in kinds)])
    rows.append(["Score", *(f"{s['correct']} of {s['tasks']} ({s['correct'] / s['tasks']:.0%})" for s in scores)])
    for label, key, form in (
        ("Runaway replies", "runaway", "{}"),
        ("Median time to a correct answer", "seconds_to_correct_answer", "{:.2f} s"),
        ("Total time per correct answer", "seconds_per_correct_answer", "{:.2f} s"),
    ):
        rows.append([label, *(figure(score[key], form) for score in scores)])

    tasks = "model-written tasks" if report["source"] == "model-written" else f"tasks from {report['source']}"
    heading = (
        f"{scores[0]['tasks']} {tasks}, at temperature {settings['temperature']:g}, "
        f"thinking {'on' if settings['think'] else 'off'}, up to {settings['max_tokens']} tokens each"
    )
    refusals = [
        f"{model['name']} could not run {len(refused)} of the tasks, which count as wrong. "
        + textwrap.shorten(refused[0]["text"], 200)
        for model in models
        if (refused := [answer for answer in model["answers"] if answer["outcome"] == "refused"])
    ]
    has_failures = any(score["correct"] < score["tasks"] for score in scores)
    hint = ['To read the replies that failed, add --json: each is under "answers", with its "outcome".'] * has_failures
    return [heading, table(rows), *refusals, *hint]
