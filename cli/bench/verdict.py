"""A benchmark in one line."""

from collections.abc import Sequence

from dspark.runtime.measure.summary import Report

SUBJECTS = {"plain": "", "draft": " with its draft", "lookup": " with n-gram lookup"}
BASELINES = {"plain": "plain decoding", "stock": "stock llama.cpp"}
NOTABLE = 1.2
"""A kind of prompt is named if its ratio is this far from the overall one."""


def verdict(models: Sequence[Report]) -> str:
    sentences = []
    for model in models:
        ratios = model["ratios"].items()
        clauses = [_clause(cells[-1]["ratio"], BASELINES.get(role, role), cells) for role, cells in ratios]
        if model is not models[0]:
            clauses.append(_clause(model["against_first_model"], models[0]["name"]))
        default = next(runner for runner in model["runners"] if runner["role"] == model["default"])
        speed = default["replies"][-1]["tokens_per_second"]["median"]
        subject = f"{model['name']}{SUBJECTS[model['default']]} writes {speed:.1f} tokens/s"
        sentences.append(f"{subject}: {', and '.join(clauses)}" if clauses else subject)
    simulated = any(model["simulated_acceptance"] for model in models)
    return "With simulated acceptance, " * simulated + "; ".join(sentences) + "."


def _clause(ratio: Report | None, baseline: str, cells: Sequence[Report] = ()) -> str:
    if not ratio:
        return f"too few replies to compare it with {baseline}"
    of_kinds = [cell for cell in cells if cell["kind"] and cell["temperature"] is None and cell["ratio"]]
    kinds = {cell["kind"]: cell["ratio"]["median"] for cell in of_kinds}
    extremes = dict.fromkeys(pick(kinds, key=lambda kind: kinds[kind]) for pick in (min, max)) if kinds else {}
    notable = [kind for kind in extremes if not 1 / NOTABLE < kinds[kind] / ratio["median"] < NOTABLE]
    notable = [] if ratio["finding"] == "unclear" else notable
    overall = f"{ratio['median']:.2f}x over {ratio['count']} {'reply' if ratio['count'] == 1 else 'replies'}"
    figures = "; ".join([overall, *(f"{kinds[kind]:.2f}x on {kind} prompts" for kind in notable)])
    return {
        "faster": f"faster than {baseline} ({figures})",
        "slower": f"slower than {baseline} ({figures})",
        "level": f"no clear difference from {baseline} ({figures})",
        "unclear": f"too few replies to rank it against {baseline} ({figures})",
    }[ratio["finding"]]
