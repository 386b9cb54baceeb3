"""Finds stock llama.cpp's best setting on this machine, by trying each for a moment."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.baseline import PLAIN, Stock, StockSetting
from dspark.runtime.measure.prompts import TEMPERATURES, Prompt, Question
from dspark.runtime.measure.timing import Reply, timed_reply
from dspark.runtime.progress import Reporter
from dspark.runtime.server import arguments
from dspark.runtime.server.client import Client, Disconnected
from dspark.runtime.server.process import run_server

WARM_UP = Question(Prompt("chat", [{"role": "user", "content": "Describe a walk along a river in autumn."}]), 0, 0)
ALWAYS_TRIED = 3
PLANNED_SETTINGS = 5
REPLIES = (2, 6)
TOKENS = (16, 96)
USUAL_TOKENS = 48


@dataclass(frozen=True)
class Trial:
    speeds: dict[StockSetting, float]
    """Tokens per second, as the geometric mean over the same requests."""
    failures: list[str]

    @property
    def best(self) -> StockSetting:
        return max(self.speeds, key=lambda setting: self.speeds[setting], default=PLAIN)


def clamp(value: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(limits[1], int(value)))


def choose_setting(stock: Stock, prompts: Sequence[Prompt], seconds: float, reporter: Reporter) -> Trial:
    """Stock cannot change its draft length per request, so each setting costs a start."""
    settings, trial, began = stock.settings(), Trial({}, []), time.monotonic()
    if len(settings) == 1:
        return trial
    asked: list[Question] = []
    with reporter.task("Finding stock's best setting", len(settings)) as update:
        for done, setting in enumerate(settings):
            if done >= ALWAYS_TRIED and (time.monotonic() - began) * (done + 1) / done > seconds:
                break
            try:
                with run_server(stock.command(setting), is_stock=True) as server:
                    warm = timed_reply(server.client, WARM_UP, TOKENS[0] // 2, ignore_eos=True)
                    if setting == PLAIN:
                        left = seconds / min(len(settings), PLANNED_SETTINGS) - (time.monotonic() - began)
                        asked, tokens = _plan(prompts, left * warm.speed if warm.is_timed else 0)
                    if replies := _replies(server.client, asked, tokens):
                        trial.speeds[setting] = trial_speed(replies, setting, arguments.simulated_rates(stock.extra))
            except DsparkError as error:
                if setting == PLAIN:
                    raise DsparkError(f"Stock llama.cpp failed. {error.cause}", error.remedy) from error
                trial.failures.append(f"Stock failed at {setting.name}: {' '.join(error.cause.split())}")
            update(done + 1)
    return trial


def trial_speed(replies: Sequence[Reply], setting: StockSetting, rates: Sequence[str]) -> float:
    """With simulated `rates`, a round's mean yield is known, so the luck of a few rounds need not decide."""
    if rates and setting.length:
        tokens_per_round = 1 + sum(map(float, rates[: setting.length]))
        return tokens_per_round * statistics.geometric_mean(reply.rounds / reply.seconds for reply in replies)
    return statistics.geometric_mean(reply.speed for reply in replies)


def _plan(prompts: Sequence[Prompt], tokens: float) -> tuple[list[Question], int]:
    count = clamp(tokens / USUAL_TOKENS, REPLIES)
    asked = [Question(prompts[i % len(prompts)], TEMPERATURES[i % len(TEMPERATURES)], 1 + i) for i in range(count)]
    return asked, clamp(tokens / count, TOKENS)


def _replies(client: Client, asked: Sequence[Question], tokens: int) -> list[Reply]:
    replies = []
    for question in asked:
        try:
            if (reply := timed_reply(client, question, tokens)).is_timed:
                replies.append(reply)
        except Disconnected:
            raise
        except DsparkError:
            continue  # a prompt that does not fit, which the benchmark itself reports
    return replies
