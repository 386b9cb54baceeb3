"""The statistics of a benchmark: speeds with their spread, ratios, and what they allow one to say."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from dspark.runtime.measure.timing import Reply

CONFIDENCE = 0.9
LEAST_DIFFERENCE = 1.03


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float
    """`low` and `high` are the quartiles."""
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
        return cls(median, low, high, len(values))


@dataclass(frozen=True)
class Ratio:
    """The median over pairs of turns. A slow moment slows both of a pair, and drops out of their ratio."""

    median: float
    low: float | None
    high: float | None
    """`low` and `high` bound a 90% interval of the median. Four pairs or fewer give none."""
    count: int
    finding: str
    """faster, slower, level, or unclear if there is no interval."""

    @classmethod
    def of(cls, speeds: Sequence[float], baseline: Sequence[float]) -> "Ratio":
        ratios = sorted(speed / base for speed, base in zip(speeds, baseline, strict=True))
        median, count = statistics.median(ratios), len(ratios)
        # The sign test's interval, which assumes nothing about the noise.
        tails = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
        cut = sum(2 * tail <= 1 - CONFIDENCE for tail in tails)
        if not cut:
            return cls(median, None, None, count, "unclear")
        low, high = ratios[cut - 1], ratios[-cut]
        if low > 1 and median >= LEAST_DIFFERENCE:
            return cls(median, low, high, count, "faster")
        return cls(median, low, high, count, "slower" if high < 1 and median <= 1 / LEAST_DIFFERENCE else "level")


def tokens_per_round(replies: Sequence[Reply]) -> float:
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.rounds for reply in replies)


def acceptance_by_position(replies: Sequence[Reply]) -> list[float]:
    """Of the rounds that had a draft, the share in which each position was accepted."""
    rounds = sum(reply.draft_rounds for reply in replies)
    columns = itertools.zip_longest(*(reply.accepted_by_position for reply in replies), fillvalue=0)
    return [sum(column) / rounds for column in columns] if rounds else []


def drafted_share(replies: Sequence[Reply]) -> float:
    """The share of all rounds that had a draft."""
    return min(1.0, sum(reply.draft_rounds for reply in replies) / sum(reply.rounds for reply in replies))


def bandwidth_share(replies: Sequence[Reply], bytes_per_step: int, bandwidth: float) -> float:
    """The share of the bandwidth that reading the target's weights takes, without the draft and the KV cache."""
    return statistics.median(reply.rounds / reply.seconds for reply in replies) * bytes_per_step / bandwidth
