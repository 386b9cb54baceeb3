"""Times drafting on what agents and apps ask for, against the same model without a draft.

    python tools/bench/agent_work.py [--model smollm2-1.7b-w4] [--twin FOLDER] [--rows schema edit ...]

Each temperature gets new servers, with no stored costs, that take turns. A figure is the ratio of the replies' summed
writing times, and the tool fails if a drafted text differs from the plain one. With --twin, which needs 2 GB in FOLDER,
it also times a draft that is never right.
"""

import argparse
import json
import os
import sys
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from twin import TARGET, write_twin

from dspark.runtime.console import REPORTER
from dspark.runtime.host.backends import Backend
from dspark.runtime.host.cpu import processor_name
from dspark.runtime.launch.prepare import prepare
from dspark.runtime.server.client import Client, Summary, Text
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server
from dspark.runtime.settings.run import RunSettings

Request = dict[str, Any]

INPUTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 0.5}
REJECT_ALL = ("--spec-synth-rates", "0,0,0,0,0,0,0")
"""Otherwise lookup and the shared noise foresee a few of the twin's tokens."""
REMEMBERED = {"cache_prompt": True}


def asking(text: str, tokens: int, **fields: object) -> Request:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens} | fields


def json_with(types: dict[str, str]) -> dict[str, object]:
    schema: Request = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    schema |= {"required": list(types), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def extraction(record: dict[str, Any]) -> Request:
    text = f"Extract a JSON record with the fields {', '.join(record['fields'])} from this text:\n\n{record['text']}"
    return asking(text, 128, response_format=json_with(record["fields"]))


def renaming(edit: dict[str, str]) -> Request:
    task = f"Rename `{edit['old']}` to `{edit['new']}` in this file. Print the whole file and nothing else."
    return asking(f"```{edit['language']}\n{edit['file']}```\n\n{task}", 256)


def saving(edit: dict[str, str]) -> Request:
    task = 'Save this code as main.py. Answer in JSON, with the "path" and the whole, unchanged code as "content".'
    answer = json_with({"path": "string", "content": "string"})
    return asking(f"```{edit['language']}\n{edit['file']}```\n\n{task}", 256, response_format=answer)


@dataclass(frozen=True)
class Replies:
    texts: list[str]
    tokens: int
    rounds: int
    seconds: float


@dataclass(frozen=True)
class Race:
    plain: Client
    drafted: Client
    temperature: float

    def run(self, requests: Sequence[Request], *ways: tuple[Client, Request]) -> list[Replies]:
        """Each request in each way, in turn. A way is a server and more fields."""
        usual = {"temperature": self.temperature, "seed": 1, "cache_prompt": False}
        turns = [[list(client.chat(usual | request | more)) for client, more in ways] for request in requests]
        columns = [summed(column) for column in zip(*turns, strict=True)]
        if any(column.texts != columns[0].texts for column in columns):
            sys.exit(f"The replies differ:\n{json.dumps([column.texts for column in columns], indent=1)}")
        return columns

    def gain(self, name: str, requests: Sequence[Request]) -> float:
        plain, drafted = self.run(requests, (self.plain, {}), (self.drafted, {}))
        return report(name, plain, drafted)


def summed(replies: Sequence[Sequence[object]]) -> Replies:
    summaries = [event for events in replies for event in events if isinstance(event, Summary)]
    return Replies(
        ["".join(event.text for event in events if isinstance(event, Text)) for events in replies],
        sum(summary.tokens for summary in summaries),
        sum(summary.tokens - summary.accepted for summary in summaries),
        sum(summary.tokens / summary.tokens_per_second for summary in summaries),
    )


def report(name: str, base: Replies, other: Replies) -> float:
    gain, speed = base.seconds / other.seconds, other.tokens / other.seconds
    print(f"  {name:52}{gain:6.2f}x{speed:7.1f} tokens/s{other.tokens / other.rounds:6.1f} a round", flush=True)
    return gain


def schemas(race: Race) -> None:
    race.gain("A record of seven fields", [extraction(record) for record in INPUTS["records"]])


def edits(race: Race) -> None:
    plain, drafted = race.run([renaming(edit) for edit in INPUTS["edits"]], (race.plain, {}), (race.drafted, {}))
    obeyed = [edit["new"] in text for edit, text in zip(INPUTS["edits"], plain.texts, strict=True)]
    report(f"A file with one name changed ({sum(obeyed)} of {len(obeyed)} obeyed)", plain, drafted)


def escapes(race: Race) -> None:
    race.gain("A file copied into a JSON string", [saving(INPUTS["edits"][-1])])


def problems(race: Race) -> None:
    requests = [asking(text, 96) for text in INPUTS["problems"]]
    drafted = [(race.drafted, more) for more in ({}, REMEMBERED, REMEMBERED)]
    plain, forgetful, first, again = race.run(requests, (race.plain, {}), *drafted)
    gain = report("Math and code", plain, forgetful)
    penalised = race.gain("The same with penalties", [request | PENALTIES for request in requests])
    print(f"  {'  as a share of the gain without':52}{penalised / gain:7.0%}")
    report("With a memory of other replies, over none", forgetful, first)
    report("A request seen before, over its first time", first, again)


def useless_draft(race: Race) -> None:
    race.gain("A draft that is never right", [asking("Hi", 128, seed=seed, ignore_eos=True) for seed in (1, 2, 3)])


ROWS: dict[str, Callable[[Race], None]] = {"problems": problems, "schema": schemas, "edit": edits, "escape": escapes}


@contextmanager
def racing(launch: Launch, temperature: float, *flags: str) -> Iterator[Race]:
    plain = server_command(replace(launch, draft=None, lookup=False))
    drafted = server_command(replace(launch, extra=("--draft-costs", "", *flags)))
    with run_server(plain) as first, run_server(drafted) as second:
        race = Race(first.client, second.client, temperature)
        race.run([asking("Hi", 2, ignore_eos=True)], (race.plain, {}), (race.drafted, {}))
        yield race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="smollm2-1.7b-w4")
    parser.add_argument("--twin", type=Path, metavar="FOLDER")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    os.environ["DSPARK_CONFIG"] = os.devnull

    launch = prepare(RunSettings(arguments.model, backend=Backend.cpu, ctx=2048), REPORTER)
    print(f"{arguments.model} on {launch.threads} threads of {processor_name()}")
    for temperature in arguments.temperatures:
        print(f"Temperature {temperature:g}")
        with racing(launch, temperature) as race:
            for row in arguments.rows:
                ROWS[row](race)
        if arguments.twin and temperature == arguments.temperatures[-1]:
            twin = Launch("twin", *write_twin(arguments.twin, False, TARGET.layers), engine=launch.engine)
            with racing(twin, temperature, *REJECT_ALL) as race:
                useless_draft(race)


if __name__ == "__main__":
    main()
