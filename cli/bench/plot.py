"""A benchmark as a picture: speed by kind of prompt at each temperature, and acceptance by position."""

import textwrap
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from dspark.cli.bench.table import find_cell, kinds_of
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file
from dspark.runtime.measure.prompts import TEMPERATURES
from dspark.runtime.measure.summary import Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = ("png", "svg", "pdf")
SETTINGS = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True}


def check_plot_path(path: Path) -> None:
    """Refuses a path that cannot be written, before minutes are spent on measuring."""
    if path.suffix[1:].lower() not in FORMATS or path.is_dir():
        raise DsparkError(f"--plot {path} does not name a picture.", "Give a file that ends in .png, .svg or .pdf.")
    if not path.absolute().parent.is_dir():
        raise DsparkError(f"--plot {path} is in a folder that does not exist.", "Make it, or choose another.")


def write_plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = report["models"]
    series = [(f"{model['name']}, {runner['role']}", runner) for model in models for runner in model["runners"]]
    peers = [(peer["role"], peer) for model in models for peer in model["peers"]]
    has_drafts = any(runner["replies"][-1]["acceptance_by_position"] for _, runner in series)
    with rc_context(SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type, unused-ignore]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure = Figure((13, 4.8), layout="constrained")
        panels = figure.subplots(1, len(TEMPERATURES) + has_drafts)
        panels[1].sharey(panels[0])
        for panel, temperature in zip(panels, TEMPERATURES, strict=False):
            _draw_speeds(panel, series + peers, kinds_of(models), temperature)
        if has_drafts:
            _draw_acceptance(panels[-1], series, any(model["simulated_acceptance"] for model in models))
        machine = f"{report['machine']['processor']}, threads: {report['machine']['threads']}"
        figure.suptitle(f"{textwrap.fill(report['verdict'], 140)}\n{machine}", fontsize=11)
        figure.legend(
            panels[0].containers[1::2],
            [name for name, _ in series + peers],
            loc="outside lower center",
            ncols=6,
            frameon=False,
        )
        with whole_file(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)


def _draw_speeds(panel: "Axes", series: list[tuple[str, Report]], kinds: list[str | None], temperature: int) -> None:
    width = 0.8 / len(series)
    for index, (_, runner) in enumerate(series):
        cells = {place: find_cell(runner["replies"], kind, temperature) for place, kind in enumerate(kinds)}
        spreads = {place: cell["tokens_per_second"] for place, cell in cells.items() if cell}
        places = [place - 0.4 + (index + 0.5) * width for place in spreads]
        medians = [spread["median"] for spread in spreads.values()]
        errors = [[abs(spread[end] - spread["median"]) for spread in spreads.values()] for end in ("low", "high")]
        panel.bar(places, medians, width, yerr=errors, color=f"C{index}", error_kw={"linewidth": 1})
    panel.set_xticks(range(len(kinds)), [kind or "all" for kind in kinds], rotation=45 * (len(kinds) > 7))
    panel.set(title=f"Temperature {temperature}", ylabel="Tokens per second (median, quartiles)")
    panel.grid(axis="y", alpha=0.3)


def _draw_acceptance(panel: "Axes", series: list[tuple[str, Report]], simulated: bool) -> None:
    for temperature, style in zip(TEMPERATURES, ("-", "--"), strict=True):
        for index, (_, runner) in enumerate(series):
            cell = find_cell(runner["replies"], None, temperature)
            if cell and (shares := cell["acceptance_by_position"]):
                percents = [100 * share for share in shares]
                panel.plot(range(1, len(shares) + 1), percents, style, marker="o", markersize=4, color=f"C{index}")
        panel.plot([], [], style, color="grey", label=f"temperature {temperature}")
    title = "Simulated acceptance" if simulated else "Acceptance"
    panel.set(title=title, xlabel="Position in the draft", ylabel="Accepted, % of drafted rounds", ylim=(0, 102))
    panel.locator_params(axis="x", integer=True)
    panel.legend(frameon=False)
    panel.grid(axis="y", alpha=0.3)
