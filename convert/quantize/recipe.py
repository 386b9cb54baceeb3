"""What `quantize` is asked for: a type, and where the importance of the weights comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import sha256_of, short_hash
from dspark.runtime.progress import Reporter
from dspark.runtime.text import read_text

METHOD_VERSION = 1
"""Raise this when the same request would give a better file, so that stored files are made again."""
THOROUGH_VERSION = 1
"""The same, for a change to the layer-by-layer method alone, or to the openings of its text."""
NEED_IMPORTANCE = ("iq3_xs", "iq3_xxs", "q2_k_s", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s")
TYPES = (
    *("w4", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k", *NEED_IMPORTANCE),
)
ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}

PassageWriter = Callable[[Path, int, str | None, Reporter], list[list[int]]]
"""Takes a model, a number of tokens and a text to draw them from, if any. Returns passages of that many tokens in all."""


def built_in_text() -> tuple[str, str]:
    """A model-written page of prose, code, arithmetic and Chinese, with its name."""
    return "dspark's built-in text", Path(__file__).with_name("calibration.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Recipe:
    file_type: str
    imatrix: Path | None = None
    text: tuple[str, str] | None = None
    """The name and the contents of a text to calibrate on."""
    is_thorough: bool = False
    """Whether `w4` is rounded layer by layer, where the model allows it."""

    @classmethod
    def read(
        cls, file_type: str, imatrix: Path | None = None, calibrate: Path | None = None, quick: bool = False
    ) -> "Recipe":
        """Checks the command's options, and makes a recipe of them."""
        name = ALIASES.get(file_type.lower(), file_type.lower())
        if name in ("bf16", "f16", "f32", "portable", "exact"):
            raise DsparkError(f"--type {name} is not a way to quantize.", f"Use: dspark convert MODEL --type {name}")
        if name not in TYPES:
            raise DsparkError(
                f"--type {file_type} is not a type that dspark writes.", f"Use one of: {', '.join(TYPES)}."
            )
        if imatrix and calibrate:
            raise DsparkError("--imatrix and --calibrate both give the importance matrix.", "Give one of them.")
        if imatrix and not imatrix.is_file():
            raise DsparkError(f"--imatrix {imatrix} is not a file.", "Pass a file that llama-imatrix wrote.")
        if quick and name != "w4":
            raise DsparkError(f"--quick is for --type w4, and {name} has only one method.", "Leave out --quick.")
        text = (calibrate.name, _read_text(calibrate)) if calibrate else None
        return cls(name, imatrix, text, is_thorough=name == "w4" and not (quick or imatrix))

    def key(self) -> str:
        """A hash that changes whenever the resulting file would."""
        importance = (self.imatrix.name, sha256_of(self.imatrix)) if self.imatrix else self.text or built_in_text()
        return short_hash(
            METHOD_VERSION, self.file_type, importance, *[f"thorough {THOROUGH_VERSION}"] * self.is_thorough
        )

    def check_for_draft(self) -> None:
        if self.text:
            raise DsparkError("A draft cannot read a text alone, so it cannot be calibrated.", "Leave out --calibrate.")
        if self.file_type in NEED_IMPORTANCE and not self.imatrix:
            raise DsparkError(
                f"--type {self.file_type} needs an importance matrix, and a draft cannot be calibrated.",
                "Use --type w4, or q4_0 for stock llama.cpp.",
            )


def _read_text(path: Path) -> str:
    if path.is_dir() or not path.exists():
        raise DsparkError(f"--calibrate {path} is not a file.", "Pass a text file.")
    text = read_text(path).strip()
    if not text:
        raise DsparkError(f"{path} is empty.", "Pass a few pages of what the model will read and write.")
    return text
