"""Unpatched llama.cpp as a baseline: its settings and its command line."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dspark.runtime.engine.build import server_path
from dspark.runtime.modelfile.draft_match import spec_type
from dspark.runtime.server import arguments


@dataclass(frozen=True)
class StockSetting:
    method: str | None = None
    """A --spec-type, or None for plain decoding."""
    length: int | None = None
    p_min: float = 0

    @property
    def name(self) -> str:
        if self.length is None:
            return self.method or "plain"
        return f"draft length {self.length}" + f", p-min {self.p_min}" * bool(self.p_min)


PLAIN = StockSetting()
# The likeliest winners first, as a short trial stops early. Stock's kernels take tokens in fours.
DRAFT_SETTINGS = tuple(
    StockSetting("draft-dspark", length, p_min)
    for length, p_min in ((3, 0), (7, 0), (7, 0.5), (1, 0), (3, 0.5), (5, 0), (7, 0.75))
)
# Not ngram-mod: it remembers earlier replies, and a benchmark asks each prompt more than once.
LOOKUP_SETTINGS = (StockSetting("ngram-simple"), StockSetting("ngram-map-k"))


@dataclass(frozen=True)
class Stock:
    engine: Path
    target: Path
    draft: Path | None
    lookup: bool
    context: int
    threads: int | None
    extra: Sequence[str] = ()

    def settings(self) -> list[StockSetting]:
        drafting = [replace(setting, method=spec_type(self.draft)) for setting in DRAFT_SETTINGS] if self.draft else []
        if rates := arguments.simulated_rates(self.extra):
            # Simulated acceptance takes no notice of the draft's confidence.
            fixed = [setting for setting in drafting if not setting.p_min]
            return [PLAIN, *(setting for setting in fixed if (setting.length or 0) <= len(rates))]
        return [PLAIN, *(drafting or (LOOKUP_SETTINGS if self.lookup else ()))]

    def command(self, setting: StockSetting) -> list[str]:
        """Stock's own defaults, but for the context: it would otherwise take the model's whole length."""
        command = [str(server_path(self.engine)), "--model", str(self.target)]
        command += ["--metrics", "--ctx-size", str(self.context)]
        if self.threads:
            command += ["--threads", str(self.threads)]
        if setting.method:
            command += ["--spec-type", setting.method]
        if setting.length:
            command += ["--model-draft", str(self.draft), "--spec-draft-n-max", str(setting.length)]
            command += ["--spec-draft-p-min", str(setting.p_min)]
            if rates := arguments.simulated_rates(self.extra):
                command += [arguments.RATES, ",".join(rates[: setting.length])]
        return [*command, *arguments.without_drafting(self.extra)]


def known_flags(engine: Path) -> set[str]:
    usage = subprocess.run([server_path(engine), "--help"], capture_output=True, check=False).stdout
    return set(re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", usage.decode(errors="replace")))
