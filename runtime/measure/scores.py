"""An evaluation of one model or of two, in the form that `dspark eval --json` prints."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.launch.start import settle_backend
from dspark.runtime.measure.divergence import Passage, measure_divergence, share_vocabulary, text_passages
from dspark.runtime.measure.evaluate import Answer, Score, answer_tasks, identical_answers
from dspark.runtime.measure.tasks import Task, load_tasks
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import Launch
from dspark.runtime.settings.run import RunSettings
from dspark.runtime.text import read_text

CHARACTERS_PER_TOKEN = 32
"""An upper bound for real text, so that a large file is read only as far as needed."""
Report = dict[str, Any]


def compare_on_text(runs: Sequence[RunSettings], file: Path, limit: int, reporter: Reporter) -> Report:
    text = read_text(file, CHARACTERS_PER_TOKEN * limit)
    too_short = DsparkError(f"{file} holds too little text to compare.", "Give a file with a few pages of text.")
    if not text.strip():
        raise too_short
    if runs[0].backend in GPU_BACKENDS:
        raise DsparkError("--text compares logits on the CPU alone.", "Leave out --backend.")
    model, reference = (prepare(replace(run, draft=None, no_draft=True, backend=Backend.cpu), reporter) for run in runs)
    if not share_vocabulary(model.target, reference.target):
        raise DsparkError(
            f"{model.name} and {reference.name} have different vocabularies, so their logits cannot be compared.",
            "Leave out --text to compare their answers.",
        )
    if not (passages := text_passages(reference.target, text, limit, reporter)):
        raise too_short
    comparison = _comparison(model, reference, passages, None, reporter)
    return {"source": str(file), "settings": None, "models": [], "comparison": comparison}


def score_on_tasks(
    runs: Sequence[RunSettings], file: Path | None, settings: dict[str, Any], limit: int, reporter: Reporter
) -> Report:
    tasks = load_tasks(file)
    launches = [settle_backend(prepare(run, reporter), reporter) for run in runs]
    request = {"temperature": settings["temperature"], "max_tokens": settings["max_tokens"], "seed": 1}
    request["chat_template_kwargs"] = {"enable_thinking": settings["think"]}
    answers = [answer_tasks(launch, tasks, request, reporter) for launch in launches]

    comparison = None
    if len(launches) == 2:
        model, reference = launches
        passages = _first_passages(answers[1], limit) if share_vocabulary(model.target, reference.target) else []
        comparison = _comparison(model, reference, passages, identical_answers(*answers), reporter)
    models = [_scored(launch, tasks, its) for launch, its in zip(launches, answers, strict=True)]
    return {"source": str(file or "model-written"), "settings": settings, "models": models, "comparison": comparison}


def _first_passages(answers: Sequence[Answer], limit: int) -> list[Passage]:
    passages = []
    for answer in answers:
        if answer.passage and answer.passage.positions and limit > 0:
            passages.append(replace(answer.passage, tokens=answer.passage.tokens[: answer.passage.given + limit]))
            limit -= passages[-1].positions
    return passages


def _comparison(
    model: Launch, reference: Launch, passages: Sequence[Passage], identical: int | None, reporter: Reporter
) -> Report:
    found = measure_divergence(model.target, reference.target, passages, model.threads, reporter) if passages else None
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
