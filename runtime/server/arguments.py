"""The llama-server arguments that a user gives after --."""

import re
from collections.abc import Callable, Collection, Sequence

RATES = "--spec-synth-rates"
SYNTHETIC_LENGTH = "--spec-synth-len"
_FLAG = re.compile(r"--?[A-Za-z]")


def grouped(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag with its values. llama.cpp reads an underscore in a long flag as a hyphen."""
    groups: list[list[str]] = []
    for argument in arguments:
        if _FLAG.match(argument) or not groups:
            groups.append([argument.replace("_", "-") if argument.startswith("--") else argument])
        else:
            groups[-1].append(argument)
    return groups


def flags(arguments: Sequence[str]) -> list[str]:
    return [group[0] for group in grouped(arguments)]


def value(arguments: Sequence[str], names: Collection[str]) -> str | None:
    """The value of the last flag that has one of these names."""
    return next((group[1] for group in reversed(grouped(arguments)) if group[0] in names and len(group) > 1), None)


def keeping(arguments: Sequence[str], is_kept: Callable[[str], bool]) -> list[str]:
    return [argument for group in grouped(arguments) if is_kept(group[0]) for argument in group]


def without_drafting(arguments: Sequence[str]) -> list[str]:
    return keeping(arguments, lambda flag: not flag.startswith(("--spec-", "--draft")))


def simulated_rates(arguments: Sequence[str]) -> list[str]:
    """The last value of --spec-synth-rates, by position."""
    return given.split(",") if (given := value(arguments, [RATES])) else []


def is_simulated(arguments: Sequence[str]) -> bool:
    return bool({RATES, SYNTHETIC_LENGTH} & set(flags(arguments)))
