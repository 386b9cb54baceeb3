"""The scheduler on numbers alone: simulated devices and drafts, with a simulated clock."""

import ctypes
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from harness import ROOT, compile_library

COMMON = ROOT / "patches/overlay/common"
VENDOR = np.array([0.88, 0.78, 0.70, 0.63, 0.56, 0.51, 0.46])
PROSE = np.array([0.55, 0.29, 0.15, 0.08, 0.04, 0.02, 0.02])
WEAK = 0.4 ** np.arange(1, 8)
USELESS = np.full(7, 1e-9)


@dataclass
class Device:
    free_tokens: int
    per_token: float
    draft: float

    def step(self, length, requests=1):
        return 1 + self.per_token * max(0, requests * (length + 1) - self.free_tokens)

    def drafting(self, requests=1):
        return self.draft * self.step(6, requests) / self.step(6)

    def best_fixed_speed(self, rates, requests=1):
        """Per request, against plain decoding."""
        speeds = [(1 + rates[:n].sum()) / (self.step(n, requests) + self.drafting(requests)) for n in range(1, 8)]
        return max(1, max(speeds) * self.step(0, requests))


FLAT = Device(1, 0.02, 0.2)
KNEE = Device(3, 0.35, 0.35)
STEEP = Device(1, 1.0, 0.6)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    sources = [
        ROOT / "tests/native/scheduler.cpp",
        *(COMMON / f"dspark-{n}.cpp" for n in ("scheduler", "costs", "acceptance")),
    ]
    library = ctypes.CDLL(
        compile_library(tmp_path_factory.mktemp("native") / "scheduler.so", sources, [f"-I{COMMON}", "-O1"])
    )
    library.create.restype = ctypes.c_void_p
    library.step_cost.restype = ctypes.c_double
    library.write_costs.restype = ctypes.c_char_p
    return library


class Simulation:
    def __init__(self, library, seed=0):
        self.library, self.handle, self.rng = library, ctypes.c_void_p(library.create()), np.random.default_rng(seed)
        self.lengths = Counter()

    def run(self, device, rates, tokens, requests=1, depth=0, head="noise", spread=0, pace=lambda step: 1.0):
        """Returns the speed against plain decoding. `head` is "noise", "true", or "none"."""
        self.lengths.clear()
        conditional = (rates / np.concatenate([[1], rates[:-1]])).clip(1e-6, 1 - 1e-6)
        made = spent = 0
        while made < tokens:
            logits = np.log(conditional / (1 - conditional)) + self.rng.normal(0, spread, (requests, 7))
            said = {"true": logits, "noise": self.rng.normal(1, 1, logits.shape), "none": 0 * logits}[head]
            jitter = self.rng.lognormal(0, 0.08, 2) * pace(self.lengths.total())

            length, rows = 0, self.library.plan(self.handle, requests, depth)
            if rows:
                confidences = np.ascontiguousarray(said[:, :rows], np.float32)
                seconds = ctypes.c_double(device.drafting(requests) * jitter[0])
                length = self.library.choose(self.handle, confidences.ctypes, rows, seconds)
                spent += device.drafting(requests)
            hits = self.rng.random((requests, length)) < 1 / (1 + np.exp(-logits[:, :length]))
            accepted = hits.cumprod(1).sum(1).astype(np.int32)
            seconds = ctypes.c_double(device.step(length, requests) * jitter[1])
            self.library.finish(self.handle, length, accepted.ctypes, seconds)

            self.lengths[length] += 1
            made, spent = made + 1 + accepted.mean(), spent + device.step(length, requests)
        return made / spent * device.step(0, requests)


@pytest.mark.parametrize("head", ["noise", "none"])
@pytest.mark.parametrize("device", [FLAT, KNEE, STEEP])
@pytest.mark.parametrize("rates", [VENDOR, PROSE, WEAK, USELESS])
def test_auto_comes_close_to_the_best_fixed_length(library, device, rates, head):
    assert Simulation(library).run(device, rates, 12000, head=head) >= 0.95 * device.best_fixed_speed(rates)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("device", [FLAT, KNEE])
def test_a_useless_draft_costs_little_even_in_the_first_reply(library, device, seed):
    assert Simulation(library, seed).run(device, USELESS, 256) >= 0.95


def test_a_good_draft_pays_in_the_first_reply(library):
    speeds = [Simulation(library, seed).run(FLAT, VENDOR, 256) for seed in range(20)]
    assert np.mean(speeds) >= 0.9 * FLAT.best_fixed_speed(VENDOR)


def test_a_true_confidence_head_makes_lengths_vary_and_pays(library):
    informed, device = Simulation(library), Device(1, 0.25, 0.1)
    speed = informed.run(device, PROSE, 12000, head="true", spread=2.5)
    assert sum(count > 100 for count in informed.lengths.values()) >= 3
    assert speed > 1.05 * Simulation(library).run(device, PROSE, 12000, head="none", spread=2.5)


def test_drafting_resumes_when_the_text_gets_easier(library):
    simulation = Simulation(library)
    simulation.run(FLAT, USELESS, 3000)
    assert simulation.lengths[0] > 0.9 * simulation.lengths.total()
    simulation.run(FLAT, VENDOR, 300)
    assert simulation.run(FLAT, VENDOR, 3000) >= 0.9 * FLAT.best_fixed_speed(VENDOR)


@pytest.mark.parametrize("requests", [2, 8])
@pytest.mark.parametrize("rates", [VENDOR, WEAK])
def test_each_number_of_requests_has_its_own_costs(library, requests, rates):
    simulation = Simulation(library)
    simulation.run(KNEE, rates, 1000)
    assert simulation.run(KNEE, rates, 2000, requests) >= 0.95 * KNEE.best_fixed_speed(rates, requests)


def test_each_depth_has_its_own_costs(library):
    simulation = Simulation(library)
    simulation.run(FLAT, VENDOR, 2000, depth=100)
    assert simulation.run(STEEP, VENDOR, 2000, depth=5000) >= 0.95
    assert library.step_cost(simulation.handle, 1, 100, 7) == pytest.approx(FLAT.step(7), rel=0.15)


@pytest.mark.parametrize("slow_step", range(12))
def test_one_slow_step_does_not_rule_a_length_out(library, slow_step):
    speed = Simulation(library).run(FLAT, VENDOR, 4000, pace=lambda step: 8 if step == slow_step else 1)
    assert speed >= 0.92 * FLAT.best_fixed_speed(VENDOR)


def test_a_change_of_pace_is_not_taken_for_a_change_of_cost(library):
    speed = Simulation(library).run(KNEE, PROSE, 12000, pace=lambda step: 1 + step // 150 % 2)
    assert speed >= 0.93 * KNEE.best_fixed_speed(PROSE)


def test_costs_carry_over_to_the_next_run(library):
    first, second = Simulation(library), Simulation(library)
    first.run(KNEE, VENDOR, 3000)
    assert library.read_costs(second.handle, library.write_costs(first.handle))
    assert library.plan(second.handle, 1, 0) > 0  # a fresh one measures a plain step first
    for length in (2, 4):
        assert library.step_cost(second.handle, 1, 0, length) == pytest.approx(KNEE.step(length), rel=0.15)


def test_costs_of_version_1_are_read(library):
    simulation = Simulation(library)
    assert library.read_costs(simulation.handle, (ROOT / "tests/formats/costs-v1.txt").read_bytes())
    assert library.step_cost(simulation.handle, 1, 0, 7) == pytest.approx(3.0)


@pytest.mark.parametrize(
    "text", ["", "dspark-costs 2\n", "@1 0 0 5", "@1 0 99 5 1", "@1 0 0 5 -1", "@1 0 0 5 nan", "@x"]
)
def test_damaged_costs_are_refused(library, text):
    assert not library.read_costs(Simulation(library).handle, text.replace("@", "dspark-costs 1\n").encode())
