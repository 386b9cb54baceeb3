"""A benchmark's samples, summed up in the form that `dspark bench --json` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from dspark.runtime.measure import stats
from dspark.runtime.measure.bench import Measurement, PeerRunner, Runner
from dspark.runtime.measure.prompts import TEMPERATURES, Question
from dspark.runtime.measure.stats import Ratio, Spread
from dspark.runtime.measure.timing import Reply
from dspark.runtime.modelfile.footprint import bytes_per_step
from dspark.runtime.server import arguments

Report = dict[str, Any]
LONG_REPLY = 128
"""Tokens. One shorter reply gives no ratio: a single pause of the machine would decide it."""


def summarize(found: Sequence[Measurement], asked: Sequence[Question], bandwidth: float) -> list[Report]:
    """One entry for each model. `asked` gives the questions by number."""
    return [_model(measurement, found[0], asked, bandwidth) for measurement in found]


def compare(runner: Runner, baseline: Runner | PeerRunner, numbers: Sequence[int]) -> Report | None:
    """The ratio of the two speeds, over those of the numbered questions that both answered."""
    both = [number for number in numbers if number in runner.replies and number in baseline.replies]
    ours, theirs = ([each.replies[number] for number in both] for each in (runner, baseline))
    if not both or (len(both) == 1 and min(ours[0].tokens, theirs[0].tokens) < LONG_REPLY):
        return None
    return asdict(Ratio.of([reply.speed for reply in ours], [reply.speed for reply in theirs]))


def _model(measurement: Measurement, first: Measurement, asked: Sequence[Question], bandwidth: float) -> Report:
    launch, stock, trial = measurement.entry.launch, measurement.entry.stock, measurement.trial
    default, plain, restart = measurement.default, measurement.runners[0], measurement.restart
    simulated = arguments.is_simulated(launch.extra)
    greedy = [number for number in plain.replies if asked[number].temperature == 0]
    same = sum(plain.replies[number].text == default.replies[number].text for number in greedy)
    answered = {asked[number].prompt.kind for number in plain.replies}
    kinds = dict.fromkeys(question.prompt.kind for question in asked if measurement.can_ask(question.prompt))
    missed = [kind for kind in kinds if kind not in answered]

    peers = [each for each in measurement.peers if each.replies]
    baselines = {"plain": plain} if default is not plain else {}
    baselines |= {runner.role: runner for runner in measurement.runners if runner.role == "stock"}
    start_ratio = None
    if "stock" in baselines:
        start_ratio = Spread.of(default.start_seconds).median / Spread.of(baselines["stock"].start_seconds).median
    return {
        "name": launch.name,
        "backend": launch.backend,
        "device": launch.gpu and launch.gpu.name,
        "target": str(launch.target),
        "draft": launch.draft and str(launch.draft),
        "simulated_acceptance": simulated,
        "reply_tokens": measurement.reply_tokens,
        "prompt_tokens": measurement.prompt_tokens,
        "default": default.role,
        "runners": [_runner(runner, asked, bandwidth) for runner in measurement.runners],
        "peers": [_peer(each, asked) for each in peers],
        "ratios": {role: _ratios(default, baseline, asked) for role, baseline in baselines.items()}
        | {each.peer.name: _ratios(default, each, asked) for each in peers},
        "against_first_model": None if measurement is first else compare(default, first.default, range(len(asked))),
        "same_greedy_text": None if simulated or default is plain else {"same": same, "of": len(greedy)},
        "start_against_stock": start_ratio,
        "restart": restart and asdict(restart) | {"ratio": restart.computed_seconds / restart.restarted_seconds},
        "stock": stock
        and trial
        and {
            "target": str(stock.target),
            "draft": stock.draft and str(stock.draft),
            "setting": trial.best.name,
            "trial": [{"setting": each.name, "tokens_per_second": speed} for each, speed in trial.speeds.items()],
        },
        "notes": measurement.notes
        + [f"No {', '.join(missed)} prompt was timed; more --seconds may help."] * bool(missed),
    }


def _cells(replies: Mapping[int, Reply], asked: Sequence[Question]) -> list[tuple[Report, list[int]]]:
    """The questions of each kind at each temperature, where None stands for all. All of both comes last."""
    kinds = dict.fromkeys(asked[number].prompt.kind for number in replies)
    cells: list[tuple[Report, list[int]]] = []
    for temperature in (*TEMPERATURES, None):
        at_heat = [number for number in replies if temperature in (None, asked[number].temperature)]
        for kind in (*kinds, None):
            if numbers := [number for number in at_heat if kind in (None, asked[number].prompt.kind)]:
                cells.append(({"kind": kind, "temperature": temperature}, numbers))
    return cells


def _ratios(runner: Runner, baseline: Runner | PeerRunner, asked: Sequence[Question]) -> list[Report]:
    return [cell | {"ratio": compare(runner, baseline, numbers)} for cell, numbers in _cells(runner.replies, asked)]


def _peer(runner: PeerRunner, asked: Sequence[Question]) -> Report:
    speeds = [
        cell | {"tokens_per_second": asdict(Spread.of([runner.replies[number].speed for number in numbers]))}
        for cell, numbers in _cells(runner.replies, asked)
    ]
    return {"role": runner.peer.name, "url": runner.peer.url, "model": runner.peer.model, "replies": speeds}


def _runner(runner: Runner, asked: Sequence[Question], bandwidth: float) -> Report:
    speeds = []
    for cell, numbers in _cells(runner.replies, asked):
        replies = [runner.replies[number] for number in numbers]
        speeds.append(
            cell
            | {
                "tokens_per_second": asdict(Spread.of([reply.speed for reply in replies])),
                "tokens_per_round": stats.tokens_per_round(replies),
                "drafted_share": stats.drafted_share(replies),
                "acceptance_by_position": stats.acceptance_by_position(replies),
            }
        )
    step = bytes_per_step(runner.target)
    return {
        "role": runner.role,
        "replies": speeds,
        "prompt_tokens_per_second": asdict(Spread.of(runner.prompt_speeds)),
        "start_seconds": asdict(Spread.of(runner.start_seconds)),
        "peak_memory_bytes": runner.peak_memory,
        "bytes_per_step": step,
        "bandwidth_share": stats.bandwidth_share(list(runner.replies.values()), step, bandwidth),
    }
