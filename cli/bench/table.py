"""A benchmark as a table: a column for each way to run each model."""

from collections.abc import Callable, Iterator
from pathlib import Path

from dspark.cli.tables import table
from dspark.runtime.files import human_size
from dspark.runtime.measure.prompts import TEMPERATURES
from dspark.runtime.measure.summary import LONG_REPLY, Report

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
    if any(not cell["ratio"] for model in models for cells in model["ratios"].values() for cell in cells):
        details.insert(0, f"One reply of under {LONG_REPLY} tokens gives no ratio. More --seconds will fill those in.")
    parts = (f"Verdict: {report['verdict']}", heading, table(list(_rows(models))), "\n".join(details))
    return "\n\n".join(filter(None, parts))


def find_cell(cells: list[Report], kind: str | None, temperature: int | None) -> Report | None:
    return next((cell for cell in cells if (cell["kind"], cell["temperature"]) == (kind, temperature)), None)


def kinds_of(models: list[Report]) -> list[str | None]:
    """The kinds of prompt, and then None, which stands for all of them. A single kind is not listed."""
    named = dict.fromkeys(cell["kind"] for model in models for cell in model["runners"][0]["replies"] if cell["kind"])
    return [*named, None] if len(named) > 1 else [None]


def _each(models: list[Report], key: str) -> str:
    return "/".join(dict.fromkeys(str(model[key]) for model in models))


def _spread(spread: Report, digits: int) -> str:
    text = f"{spread['median']:.{digits}f}"
    return f"{text} ({spread['low']:.{digits}f}-{spread['high']:.{digits}f})" if spread["count"] > 1 else text


def _columns(model: Report) -> list[str]:
    runners = (*model["runners"], *model["peers"])
    return ["replies", *(runner["role"] for runner in runners), *(f"vs {role}" for role in model["ratios"])]


def _count(runner: Report, kind: str | None, temperature: int | None) -> int:
    cell = find_cell(runner["replies"], kind, temperature)
    return int(cell["tokens_per_second"]["count"]) if cell else 0


def _speeds(model: Report, kind: str | None, temperature: int | None) -> Row:
    cells = [str(count := _count(model["runners"][0], kind, temperature))]
    for runner in (*model["runners"], *model["peers"]):
        cell, own = find_cell(runner["replies"], kind, temperature), _count(runner, kind, temperature)
        cells.append(_spread(cell["tokens_per_second"], 1) + f", {own} of {count}" * (own != count) if cell else "-")
    for ratios in model["ratios"].values():
        cell = find_cell(ratios, kind, temperature)
        cells.append(f"{cell['ratio']['median']:.2f}x" if cell and cell["ratio"] else "-")
    return cells


def _rows(models: list[Report]) -> Iterator[Row]:
    def speeds(label: str, kind: str | None, temperature: int | None) -> Row:
        return [label, *(cell for model in models for cell in _speeds(model, kind, temperature))]

    def row(label: str, figure: Callable[[Report], str], count: Callable[[Report], int] | None = None) -> Row:
        """A row whose figure exists only for the servers that we start, and not for peers."""
        cells = [label]
        for model in models:
            own = [str(count(model["runners"][0])) if count else "", *map(figure, model["runners"])]
            cells += own + [""] * (len(_columns(model)) - len(own))
        return cells

    def repeated(label: str, key: str, digits: int) -> Row:
        return row(label, lambda runner: _spread(runner[key], digits), lambda runner: runner[key]["count"])

    def per_round(temperature: int) -> Row:
        def tokens(runner: Report) -> str:
            cell = find_cell(runner["replies"], None, temperature)
            return f"{cell['tokens_per_round']:.2f}" if cell else "-"

        return row(f"Tokens per round, temperature {temperature}", tokens, lambda r: _count(r, None, temperature))

    yield ["", *(model["name"] * (i == 0) for model in models for i in range(len(_columns(model))))]
    yield ["Tokens/s: median (quartiles)", *(label for model in models for label in _columns(model))]
    for temperature in TEMPERATURES:
        yield [f"  Temperature {temperature}"]
        yield from (speeds(f"    {kind or 'all'}", kind, temperature) for kind in kinds_of(models))
    yield speeds("  Both temperatures", None, None)
    yield from map(per_round, TEMPERATURES)
    yield repeated(f"Prompt of {_each(models, 'prompt_tokens')}, tokens/s", "prompt_tokens_per_second", 0)
    yield repeated("Launch to first token, s", "start_seconds", 2)
    yield row("Peak memory", lambda runner: human_size(runner["peak_memory_bytes"]))
    yield row("Share of memory bandwidth", lambda r: f"{r['bandwidth_share']:.0%}", lambda r: _count(r, None, None))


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
    for peer in model["peers"]:
        yield f"{peer['role']} is {peer['model']} at {peer['url']}, with its own weights and settings."
    if restart := model["restart"]:
        yield (
            f"a prompt of {restart['prompt_tokens']} tokens took {restart['computed_seconds']:.2f} s to compute, and "
            f"{restart['restarted_seconds']:.2f} s after a restart ({restart['ratio']:.1f}x), "
            f"with {restart['reused_tokens']} tokens from disk."
        )
    yield from model["notes"]
