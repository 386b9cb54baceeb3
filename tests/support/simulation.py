"""Simulated machines and drafts for the scheduler, which runs on a simulated clock in native/scheduler.cpp."""

import ctypes
import json
from dataclasses import dataclass, replace

import numpy as np
from harness import ROOT, compile_library
from numpy.lib.stride_tricks import sliding_window_view

LONGEST, LONGEST_COPY, AUTO = 7, 47, -1
NO_MODEL, WHOLE_DRAFT, ONE_TOKEN = range(3)
ROUND = np.dtype([(name, float) for name in ("start", "length", "passes", "free", "made", "seconds")])


def load_library(folder):
    common = ROOT / "patches/overlay/common"
    sources = ["joiner", "text/copying", "text/layout", "text/lookup", "text/memory", "text/spelling"]
    parts = [*sorted(common.glob("dspark/schedule/*.cpp")), *(common / f"dspark/draft/{name}.cpp" for name in sources)]
    includes = [f"-include{part}" for part in parts]  # one compiler run is much quicker than many
    main = ROOT / "tests/native/scheduler.cpp"
    library = ctypes.CDLL(compile_library(folder / "scheduler.so", [main], [f"-I{common}", "-O2", *includes]))
    library.create.restype = ctypes.c_void_p
    library.step_cost.restype = ctypes.c_double
    library.write_costs.restype = library.space_before.restype = ctypes.c_char_p
    return library


@dataclass(frozen=True)
class Machine:
    """Times are in plain steps. The first `free_tokens` of a step cost no more than one."""

    step_of_8: float
    draft_pass: float
    free_tokens: int = 1

    def seconds(self, requests=1):
        """The steps of 1 to 48 tokens a request, then a pass."""
        per_token = (self.step_of_8 - 1) / (8 - self.free_tokens)
        steps = 1 + per_token * np.maximum(0, requests * np.arange(1, LONGEST_COPY + 2) - self.free_tokens)
        return np.append(steps, self.draft_pass * steps[LONGEST] / self.step_of_8)


@dataclass(frozen=True)
class Text:
    """One request's tokens. The other arrays describe the draft that would start at each of them."""

    tokens: np.ndarray
    is_right: np.ndarray
    mistakes: np.ndarray  # the token that is drafted where it is not right
    confidences: np.ndarray
    margins: np.ndarray

    def then(self, other):
        return Text(*(np.concatenate(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))

    def after(self, start):
        return Text(*(values[start:] for values in vars(self).values()))

    def spelled(self, tokens):
        return replace(self, tokens=np.asarray(tokens))


def ahead(values):
    """For each token, the values of the next seven."""
    return sliding_window_view(np.resize(values, len(values) + LONGEST - 1), LONGEST)


def simulated_text(rng, rates, size, head="none", spread=0.0):
    """`rates` are as for --spec-synth-rates. A token that is hard for one draft is hard for all that reach it."""
    chances = (rates / np.concatenate([[1], rates[:-1]])).clip(1e-6, 1 - 1e-6)
    logits = np.log(chances / (1 - chances)) + ahead(rng.normal(0, spread, size))
    confidences = {
        "none": 0 * logits,
        "true": logits,
        "random": rng.normal(rng.uniform(-3, 3), 2, (size, 1)) + rng.normal(0, 1, logits.shape),
        "inverted": -logits,
    }[head]
    is_right = ahead(rng.logistic(size=size)) < logits
    return Text(np.arange(size), is_right, np.full(logits.shape, -1), confidences, rng.normal(0, 1, logits.shape))


def recorded_text(reply, with_prompt=False):
    """From a line that tools/bench/record_drafts.py wrote."""
    tokens, drafts = np.array(reply["tokens"]), np.array(reply["drafts"]).transpose(2, 0, 1)
    drafted, confidences, margins = (ahead(part[:, 0]) for part in drafts) if drafts.shape[2] == 1 else drafts
    text = Text(tokens, drafted == ahead(tokens), drafted, confidences, margins)
    if not with_prompt:
        return text
    return Text(np.array(reply["prompt"]), *np.zeros((4, len(reply["prompt"]), LONGEST))).then(text)


def recordings(pair):
    return [json.loads(line) for line in (ROOT / f"tests/recordings/{pair}.jsonl").read_text().splitlines()]


class Scenario(ctypes.Structure):
    _fields_ = (
        *((f"number{i}", ctypes.c_int) for i in range(8)),
        *((f"array{i}", ctypes.c_void_p) for i in range(6)),
        ("catch_up", ctypes.c_double),
    )


class Simulation:
    """A server that has just started, with no stored costs."""

    def __init__(self, library, draft=WHOLE_DRAFT, seed=0):
        self.library, self.draft, self.rng = library, draft, np.random.default_rng(seed)
        self.handle = ctypes.c_void_p(library.create(draft))

    def __del__(self):
        self.library.destroy(self.handle)

    def reply(self, seconds, *texts, length=AUTO, **options):
        """Returns the rounds."""
        return self.prepare(seconds, *texts, **options)(length)

    def prepare(self, seconds, *texts, prompt=None, memory=False, depth=0, noise=0.08, delays=(), catch_up=0.0):
        """Returns a function that runs the replies at a length. `seconds` is a machine's, or one row of them for each token.

        With `prompt`, that many tokens are given, and lookup is on. With `memory`, earlier such replies are a source. The clock's readings are off by `noise`, and in the
        first rounds by the factors in `delays`, but the rounds hold the true times.
        """
        size = len(texts[0].tokens)
        padded = size + LONGEST + LONGEST_COPY + 1
        tokens = np.array([np.resize(text.tokens, padded) for text in texts])

        def by_draft(name):
            return np.array([np.resize(getattr(text, name), (padded, LONGEST)) for text in texts])

        jitter = self.rng.lognormal(0, noise, (size, 2))
        jitter[: len(delays)] *= np.reshape(delays, (-1, 1))
        arrays = [
            np.ascontiguousarray(values, kind)
            for values, kind in (
                (tokens, np.int32),
                (np.where(by_draft("is_right"), [ahead(row) for row in tokens], by_draft("mistakes")), np.int32),
                (by_draft("confidences"), np.float32),
                (by_draft("margins"), np.float32),
                (np.broadcast_to(seconds, (size, LONGEST_COPY + 2)), float),
                (jitter, float),
            )
        ]

        def play(length):
            numbers = (len(texts), prompt or 0, size, padded, depth, bool(prompt), memory, length)
            scenario = Scenario(*numbers, *(array.ctypes.data for array in arrays), catch_up)
            rounds = np.zeros(size, ROUND)
            return rounds[: self.library.reply(self.handle, ctypes.byref(scenario), rounds.ctypes)]

        return play

    def step_cost(self, length, requests=1, depth=0):
        return self.library.step_cost(self.handle, requests, depth, length)


def speed(rounds):
    return rounds["made"].sum() / rounds["seconds"].sum()


def fixed_speeds(library, seconds, *texts, draft=WHOLE_DRAFT):
    """At each length from 0 to 7."""
    server = Simulation(library, draft)
    play = server.prepare(seconds, *texts)
    return [speed(play(length)) for length in range(LONGEST + 1)]


def against_best_fixed(library, seconds, texts, draft=WHOLE_DRAFT, **options):
    """For each text, a new server's speed over that of the fixed length, from 0 to 7, that is best on all of them."""
    fixed = np.array([fixed_speeds(library, seconds, text, draft=draft) for text in texts]).T
    auto = [speed(Simulation(library, draft, seed).reply(seconds, text, **options)) for seed, text in enumerate(texts)]
    return auto / fixed[fixed.mean(1).argmax()]


def worst_tenth(ratios):
    return np.sort(ratios)[: max(1, len(ratios) // 10)].mean()
