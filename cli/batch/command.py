"""The batch command: its flags, and what it tells the user."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from dspark.cli import options
from dspark.cli.batch.answers import Question
from dspark.cli.batch.inputs import open_input
from dspark.cli.batch.journal import Journal, open_journal
from dspark.cli.batch.outputs import check_output, start_output
from dspark.cli.batch.prefix import share_prefix
from dspark.cli.batch.running import ROWS_TOGETHER, Job, Writer, settings_for_rows
from dspark.cli.batch.template import Template
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.sharing import reuse_or_start
from dspark.runtime.models.resolve import DEFAULT_MODEL, find_model
from dspark.runtime.schemas import load_schema
from dspark.runtime.settings.layers import load_settings
from dspark.runtime.settings.run import RunSettings
from dspark.runtime.settings.table import REPLY_SETTINGS, SAMPLING

QUESTION_SETTINGS = REPLY_SETTINGS | SAMPLING


@options.with_settings(
    *QUESTION_SETTINGS,
    schema="A JSON Schema for each answer. Its fields become columns.",
    think="Let the model reason first. Only the answer is kept.",
)
def batch(
    settings_for: options.SettingsFor,
    given: dict[str, Any],
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A CSV or JSONL file, a folder, or a wildcard in quotes.")
    ],
    prompt: Annotated[
        str,
        typer.Option(
            "--prompt", "-p", metavar="TEMPLATE", help="Names columns as {column}. A file has {file} and {text}."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A CSV or JSONL file to write.")],
    model: Annotated[
        str, typer.Option("--model", "-m", metavar="MODEL", help="As for chat.", autocompletion=options.model_names)
    ] = DEFAULT_MODEL,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="Rows decoded together.")] = ROWS_TOGETHER,
) -> None:
    """Run one prompt over each row of a file, or each file of a folder. After a stop, the same command goes on.

    \b
      dspark batch reviews.csv -p "Translate into English: {review}" -o english.csv
      dspark batch invoices/ -p "Read this invoice: {text}" --schema invoice.json -o totals.jsonl
    """
    settings, output = settings_for(model), Path(os.path.expanduser(output))
    check_output(output)
    job = Job(open_input(source, output), Template(prompt), _question(model, given))
    identity = _identity(job, settings)

    with open_journal(output) as journal:
        journal.read_input(job.source.rows())
        if not journal.total:
            raise DsparkError(f"{source} has no rows.", "The first row of a CSV file names the columns.")
        job.template.match(job.source.template_columns, source)
        if journal.is_finished(identity):
            REPORTER.note(f"{output} already has all {journal.total} answers. To start over, delete it.")
            return
        if kept := journal.begin(identity):
            REPORTER.note(f"Going on: {kept} of {journal.total} rows have their answers.")
        try:
            with _writing(job, journal, output) as writer:
                seconds = _answer_rest(job, writer, settings, parallel, kept) if kept < journal.total else 0
        except KeyboardInterrupt:
            REPORTER.note("Stopped. The answers so far are kept, and the same command goes on.")
            raise
    _report(writer, output, journal.total - kept, seconds)


def _question(model: str, given: dict[str, Any]) -> Question:
    chosen = load_settings(model, QUESTION_SETTINGS, **given)
    schema = load_schema(Path(path)) if (path := chosen.pop("schema", None)) else None
    return Question(chosen.pop("system", None), schema, chosen.pop("think", False), chosen)


def _identity(job: Job, settings: RunSettings) -> dict[str, object]:
    """What must stay the same for a batch to go on. The rest may change, to give failed rows another chance."""
    return {
        "input": Path(os.path.abspath(job.source.path)).name,
        "model": find_model(settings.model).name,
        "template": job.template.text,
        "system prompt": job.question.system,
        "schema": job.question.schema,
    }


@contextmanager
def _writing(job: Job, journal: Journal, path: Path) -> Iterator[Writer]:
    # For half a surrogate pair, which JSON input can hold, this writes the escape that it came as.
    file = path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    writer = Writer(journal, file, start_output(path, file, job.question.fields, job.source))
    try:
        writer.catch_up()
        yield writer
    finally:
        with file:  # if this fails, as on a full disk, the journal stays as after a kill
            file.flush()
            os.fsync(file.fileno())
        journal.end(is_finished=writer.written == journal.total and not writer.failed)


def _answer_rest(job: Job, writer: Writer, settings: RunSettings, parallel: int, done: int) -> float:
    """Returns the seconds that the rows took. The server is its own, as a running one has too few slots."""
    journal = writer.journal
    slots = min(parallel, journal.total - done)
    with (
        tempfile.TemporaryDirectory() as folder,
        reuse_or_start(settings_for_rows(settings, slots, Path(folder)), REPORTER, may_share=False) as (launch, server),
        REPORTER.task(f"Answering {_rows(journal.total)}", journal.total) as update,
    ):
        began = time.perf_counter()
        update(done)
        share_prefix(server.client, job.question, job.template.prefix, slots, launch.context, Path(folder))
        for answers in job.answers(journal.unanswered(), server.client, slots):
            journal.record(answers)
            writer.catch_up()
            update(done := done + len(answers))
        return time.perf_counter() - began


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)}"


def _report(writer: Writer, output: Path, asked: int, seconds: float) -> None:
    speed = f", at {asked / seconds:.2f} rows/s" if asked else ""
    REPORTER.note(f"Wrote {_rows(writer.written)} to {output}{speed}.")
    if writer.cut:
        REPORTER.note(f"The answer stopped at --max-tokens in {_rows(writer.cut)}.")
    if writer.failed:
        raise DsparkError(
            f"{writer.failed} of {_rows(writer.written)} failed. {writer.first_failure}",
            "The output has each cause in its last column. The same command tries those rows again.",
        )
