"""eval."""

import json
import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dspark.cli import options
from dspark.cli.options import RunOptions
from dspark.cli.tables import figure, table
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.launch.start import proven
from dspark.runtime.measure.divergence import Passage, measure_divergence, share_vocabulary, text_passages
from dspark.runtime.measure.evaluate import Answer, Score, answer_tasks, identical_answers
from dspark.runtime.measure.tasks import Task, load_tasks
from dspark.runtime.models.resolve import find_model
from dspark.runtime.server.command import DEFAULT_CONTEXT, Launch
from dspark.runtime.text import read_text

JSON_VERSION = 1
MAX_TOKENS, MAX_TOKENS_THINKING = 256, 4096
CHARACTERS_PER_TOKEN = 32
"""More than text has, so that a large file is read only as far as needed."""

Report = dict[str, Any]


def evaluate(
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
    draft: options.DraftOption = None,
    no_draft: options.NoDraftOption = False,
    draft_length: options.DraftLengthOption = "auto",
    ctx: options.ContextOption = DEFAULT_CONTEXT,
    threads: options.ThreadsOption = None,
    backend: options.BackendOption = Backend.auto,
) -> None:
    """Score a model on short tasks with checkable answers, or compare it with another.

    \b
      dspark eval demo
      dspark eval minicpm5-2b --against minicpm5-2b-bf16
      dspark eval model-w4.gguf --against model-bf16.gguf --text book.txt
    """
    runs = [RunOptions(model, draft, no_draft, draft_length, ctx, threads, backend)]
    if against is not None:
        find_model(against)  # a mistyped name shows before the first model is converted
        runs.append(replace(runs[0], model=against, draft=None))
    if not math.isfinite(temperature):
        raise DsparkError(f"--temperature {temperature} is not a temperature.", "Use a number such as 0.7.")
    if text and tasks:
        raise DsparkError("--text runs no tasks, so --tasks would be ignored.", "Give one of them.")
    if text and against is None:
        raise DsparkError("--text compares two models.", "Name the reference with --against.")

    if text:
        report = _compare_on_text(runs, text, kl_tokens)
    else:
        limit = max_tokens or (MAX_TOKENS_THINKING if think else MAX_TOKENS)
        settings = {"temperature": temperature, "max_tokens": limit, "think": think}
        report = _run_tasks(runs, tasks, settings, kl_tokens)
    print(json.dumps({"version": JSON_VERSION} | report, indent=1) if as_json else _describe(report))


def _compare_on_text(runs: Sequence[RunOptions], file: Path, limit: int) -> Report:
    text = read_text(file, CHARACTERS_PER_TOKEN * limit)
    too_short = DsparkError(f"{file} holds too little text to compare.", "Give a file with a few pages of text.")
    if not text.strip():
        raise too_short
    if runs[0].backend in GPU_BACKENDS:
        raise DsparkError("--text compares logits on the CPU alone.", "Leave out --backend.")
    model, reference = (replace(run, draft=None, no_draft=True, backend=Backend.cpu).prepare() for run in runs)
    if not share_vocabulary(model.target, reference.target):
        raise DsparkError(
            f"{model.name} and {reference.name} have different vocabularies, so their logits cannot be compared.",
            "Leave out --text to compare their answers.",
        )
    if not (passages := text_passages(reference.target, text, limit, REPORTER)):
        raise too_short
    comparison = _comparison(model, reference, passages, identical=None)
    return {"source": str(file), "settings": None, "models": [], "comparison": comparison}


def _run_tasks(runs: Sequence[RunOptions], file: Path | None, settings: dict[str, Any], limit: int) -> Report:
    tasks = load_tasks(file)
    launches = [proven(run.prepare(), REPORTER) for run in runs]
    engine = build(reporter=REPORTER)
    request = {"temperature": settings["temperature"], "max_tokens": settings["max_tokens"], "seed": 1}
    request["chat_template_kwargs"] = {"enable_thinking": settings["think"]}
    answers = [answer_tasks(engine, launch, tasks, request, REPORTER) for launch in launches]

    comparison = None
    if len(launches) == 2:
        model, reference = launches
        passages = _first_passages(answers[1], limit) if share_vocabulary(model.target, reference.target) else []
        comparison = _comparison(model, reference, passages, identical_answers(*answers))
    models = [_scored(launch, tasks, its) for launch, its in zip(launches, answers, strict=True)]
    return {"source": str(file or "model-written"), "settings": settings, "models": models, "comparison": comparison}


def _first_passages(answers: Sequence[Answer], limit: int) -> list[Passage]:
    passages = []
    for answer in answers:
        if answer.passage and answer.passage.positions and limit > 0:
            passages.append(replace(answer.passage, tokens=answer.passage.tokens[: answer.passage.given + limit]))
            limit -= passages[-1].positions
    return passages


def _comparison(model: Launch, reference: Launch, passages: Sequence[Passage], identical: int | None) -> Report:
    found = measure_divergence(model.target, reference.target, passages, model.threads, REPORTER) if passages else None
    names = {"model": model.name, "reference": reference.name}
    return names | {"identical_answers": identical, "divergence": found and asdict(found)}


def _scored(launch: Launch, tasks: Sequence[Task], answers: Sequence[Answer]) -> Report:
    kinds = dict.fromkeys(task.kind for task in tasks)
    return {
        "name": launch.name,
        "file": str(launch.target),
        "score": asdict(Score.of(answers)),
        "kinds": [{"kind": kind} | asdict(Score.of([a for a in answers if a.kind == kind])) for kind in kinds],
        "answers": [
            {"prompt": task.messages[-1].get("content"), "expected": task.expected}
            | {key: value for key, value in asdict(answer).items() if key != "passage"}
            for task, answer in zip(tasks, answers, strict=True)
        ],
    }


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
    return [heading, table(rows), *refusals]
