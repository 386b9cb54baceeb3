"""A benchmark as a table: a column for each way to run each model."""

from collections.abc import Callable, Iterator
from pathlib import Path

from dspark.cli.tables import table
from dspark.runtime.files import human_size
from dspark.runtime.measure.prompts import TEMPERATURES
from dspark.runtime.measure.summary import Report

Row = list[str]


def describe(report: Report) -> str:
    models, machine = report["models"], report["machine"]
    heading = (
        f"{machine['processor']}, {machine['threads']} thread{'s' * (machine['threads'] > 1)}, "
        f"memory read at {human_size(machine['bandwidth_bytes_per_second'])}/s\n"
        f"Prompts: {report['prompts']}; replies of up to {_each(models, 'reply_tokens')} tokens"
    )
    if any(model["simulated_acceptance"] for model in models):
        heading += "\nSimulated acceptance: the rates were given, and say nothing about the model or its draft."
    details = [f"{model['name']}: {line}" for model in models for line in _details(model)]
    parts = (heading, table(list(_rows(models))), "\n".join(details), f"Verdict: {report['verdict']}")
    return "\n\n".join(filter(None, parts))


def find_cell(cells: list[Report], kind: str | None, temperature: int | None) -> Report | None:
    return next((cell for cell in cells if (cell["kind"], cell["temperature"]) == (kind, temperature)), None)


def kinds_of(models: list[Report]) -> list[str | None]:
    """None, for all, comes last, and alone if there is one kind."""
    named = dict.fromkeys(cell["kind"] for model in models for cell in model["runners"][0]["replies"] if cell["kind"])
    return [*named, None] if len(named) > 1 else [None]


def _each(models: list[Report], key: str) -> str:
    return "/".join(dict.fromkeys(str(model[key]) for model in models))


def _spread(spread: Report, digits: int) -> str:
    text = f"{spread['median']:.{digits}f}"
    return f"{text} ({spread['low']:.{digits}f}-{spread['high']:.{digits}f})" if spread["count"] > 1 else text


def _rows(models: list[Report]) -> Iterator[Row]:
    def row(
        label: str, of_runner: Callable[[Report], str], of_ratio: Callable[[list[Report]], str] | None = None
    ) -> Row:
        cells = [label]
        for model in models:
            cells += map(of_runner, model["runners"])
            cells += [of_ratio(ratios) if of_ratio else "" for ratios in model["ratios"].values()]
        return cells

    def speeds(label: str, kind: str | None, temperature: int | None) -> Row:
        def speed(runner: Report) -> str:
            cell = find_cell(runner["replies"], kind, temperature)
            return _spread(cell["tokens_per_second"], 1) if cell else "-"

        def ratio(cells: list[Report]) -> str:
            cell = find_cell(cells, kind, temperature)
            return f"{cell['ratio']['median']:.2f}x" if cell else "-"

        return row(label, speed, ratio)

    def per_round(temperature: int) -> Row:
        def tokens(runner: Report) -> str:
            cell = find_cell(runner["replies"], None, temperature)
            return f"{cell['tokens_per_round']:.2f}" if cell else "-"

        return row(f"Tokens per round, temperature {temperature}", tokens)

    columns = [
        [*(runner["role"] for runner in model["runners"]), *(f"vs {role}" for role in model["ratios"])]
        for model in models
    ]
    yield ["", *(model["name"] * (i == 0) for model, its in zip(models, columns, strict=True) for i in range(len(its)))]
    yield ["Tokens/s: median (quartiles)", *(label for its in columns for label in its)]
    for temperature in TEMPERATURES:
        yield [f"  Temperature {temperature}"]
        yield from (speeds(f"    {kind or 'all'}", kind, temperature) for kind in kinds_of(models))
    yield speeds("  Both temperatures", None, None)
    yield from map(per_round, TEMPERATURES)
    yield row(
        f"Prompt of {_each(models, 'prompt_tokens')}, tokens/s", lambda r: _spread(r["prompt_tokens_per_second"], 0)
    )
    yield row("Launch to first token, s", lambda runner: _spread(runner["start_seconds"], 2))
    yield row("Peak memory", lambda runner: human_size(runner["peak_memory_bytes"]))
    yield row("Share of memory bandwidth", lambda runner: f"{runner['bandwidth_share']:.0%}")


def _details(model: Report) -> Iterator[str]:
    if model.get("device"):
        yield f"ran on {model['device']}. Peak memory and the share of bandwidth leave out a GPU's own memory."
    for runner in model["runners"]:
        for temperature in TEMPERATURES:
            cell = find_cell(runner["replies"], None, temperature)
            if cell and (shares := cell["acceptance_by_position"]):
                listed = " ".join(f"{share:.0%}" for share in shares[:9]) + " ..." * (len(shares) > 9)
                yield (
                    f"{runner['role']} at temperature {temperature} drafted in {cell['drafted_share']:.0%} of rounds; "
                    f"accepted by position: {listed}"
                )
    if same := model["same_greedy_text"]:
        yield f"{same['same']} of {same['of']} replies at temperature 0 were the same as in plain decoding."
    if stock := model["stock"]:
        tried = "; ".join(f"{each['setting']}: {each['tokens_per_second']:.1f}" for each in stock["trial"])
        yield (
            f"stock ran {Path(stock['target']).name}, {stock['setting']}."
            + f" Its trial, in tokens/s: {tried}." * bool(tried)
        )
        yield f"launch to first token took {model['start_against_stock']:.2f} of stock's time."
    if restart := model["restart"]:
        yield (
            f"a prompt of {restart['prompt_tokens']} tokens took {restart['computed_seconds']:.2f} s to compute, and "
            f"{restart['restarted_seconds']:.2f} s after a restart ({restart['ratio']:.1f}x), "
            f"with {restart['reused_tokens']} tokens from disk."
        )
    yield from model["notes"]
