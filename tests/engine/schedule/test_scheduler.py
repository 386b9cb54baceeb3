"""The scheduler on numbers alone: simulated machines and drafts, recorded drafts, and a simulated clock."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from harness import ROOT
from simulation import (
    NO_MODEL,
    ONE_TOKEN,
    WHOLE_DRAFT,
    Machine,
    Simulation,
    Text,
    against_best_fixed,
    fixed_speeds,
    load_library,
    recorded_text,
    recordings,
    simulated_text,
    speed,
    worst_tenth,
)

RATES = {
    "greedy": np.array([0.88, 0.78, 0.70, 0.63, 0.56, 0.51, 0.46]),
    "sampled": np.array([0.78, 0.60, 0.47, 0.38, 0.32, 0.27, 0.23]),
    "prose": np.array([0.55, 0.29, 0.15, 0.08, 0.04, 0.02, 0.02]),
    "weak": 0.3 ** np.arange(1, 8),
    "useless": np.full(7, 1e-9),
}
FLAT, MIDDLING, STEEP = (Machine(step_of_8, 0.1 * step_of_8) for step_of_8 in (1.1, 2, 3.5))
KNEE = Machine(2.75, 0.3, free_tokens=3)
SEEDS = range(30)

on_each_machine = pytest.mark.parametrize("machine", [FLAT, MIDDLING, STEEP], ids=["1.1", "2", "3.5"])
for_each_draft = pytest.mark.parametrize("draft", [WHOLE_DRAFT, ONE_TOKEN], ids=["dspark", "small model"])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return load_library(tmp_path_factory.mktemp("native"))


def text(rates, size, seed=0, **options):
    return simulated_text(np.random.default_rng([seed, size]), RATES[rates], size, **options)


def texts(rates, size, **options):
    return [text(rates, size, seed, **options) for seed in SEEDS]


def seconds_of(machine, draft):
    """A small model's pass is bound by reading its weights, as a plain step is."""
    return (replace(machine, draft_pass=0.12) if draft == ONE_TOKEN else machine).seconds()


def best_fixed_speed(library, seconds, *requests, draft=WHOLE_DRAFT):
    return max(fixed_speeds(library, seconds, *requests, draft=draft))


@for_each_draft
@on_each_machine
@pytest.mark.parametrize("rates", RATES)
def test_the_worst_tenth_of_first_replies_is_close_to_the_best_fixed_length(library, machine, rates, draft):
    ratios = against_best_fixed(library, seconds_of(machine, draft), texts(rates, 512), draft)
    assert worst_tenth(ratios) >= 0.9
    assert ratios.mean() >= 0.95


@on_each_machine
@pytest.mark.parametrize("rates", ["greedy", "sampled", "prose"])
@pytest.mark.parametrize(("head", "spread"), [("random", 0), ("inverted", 1.5)])
def test_a_misleading_confidence_head_is_overruled(library, machine, rates, head, spread):
    assert (
        worst_tenth(against_best_fixed(library, machine.seconds(), texts(rates, 512, head=head, spread=spread))) >= 0.9
    )


@for_each_draft
def test_a_true_confidence_beats_every_fixed_length(library, draft):
    informed = texts("sampled", 512, head="true", spread=2.5)
    assert against_best_fixed(library, seconds_of(MIDDLING, draft), informed, draft).mean() >= 1.05


@for_each_draft
@on_each_machine
def test_a_useless_draft_costs_under_two_percent(library, machine, draft):
    server = Simulation(library, draft)
    speeds = [speed(server.reply(seconds_of(machine, draft), text("useless", 128, seed))) for seed in range(9)]
    assert np.median(speeds) >= 0.98
    assert speeds[0] >= 0.92


@on_each_machine
def test_a_draft_as_large_as_its_target_is_seldom_caught_up(library, machine):
    server, seconds = Simulation(library, ONE_TOKEN), replace(machine, draft_pass=1).seconds()
    replies = [server.reply(seconds, text("greedy", 256, seed), catch_up=0.15) for seed in SEEDS]
    assert speed(np.concatenate(replies)) >= 0.975


@on_each_machine
def test_an_unlucky_start_does_not_lose_a_good_draft(library, machine):
    unlucky = [text("useless", 10, seed).then(text("greedy", 502, seed)) for seed in SEEDS]
    assert worst_tenth(against_best_fixed(library, machine.seconds(), unlucky)) >= 0.85


@for_each_draft
@on_each_machine
@pytest.mark.parametrize(("before", "patience"), [("prose", 48), ("weak", 48), ("useless", 160)])
def test_drafting_is_soon_back_when_prose_turns_to_code(library, machine, before, patience, draft):
    seconds, delays, ratios = seconds_of(machine, draft), [], []
    for seed in SEEDS:
        turn, code = 400 + seed, text("greedy", patience + 192, seed)
        rounds = Simulation(library, draft, seed).reply(seconds, text(before, turn, seed).then(code))
        delays.append(rounds["start"][(rounds["start"] >= turn) & (rounds["made"] >= 3)][0] - turn)
        after = rounds[rounds["start"] >= turn + patience]
        rest = code.after(int(after["start"][0]) - turn)
        ratios.append(speed(after) / best_fixed_speed(library, seconds, rest, draft=draft))
    assert np.quantile(delays, 0.9) <= patience
    assert np.mean(ratios) >= 0.93


@on_each_machine
@pytest.mark.parametrize("rates", ["sampled", "weak"])
@pytest.mark.parametrize("delays", [(3, 1.45, 1.45, 1.2), (1, 8), (1, 1, 8), (1, 1, 1, 1, 8)], ids=str)
def test_cold_and_disturbed_steps_are_not_trusted(library, machine, rates, delays):
    assert worst_tenth(against_best_fixed(library, machine.seconds(), texts(rates, 512), delays=delays)) >= 0.9


def test_a_stored_cold_cost_of_the_plain_step_is_corrected(library):
    """At 210 ms for 145, drafting seems to pay where it loses."""
    server = Simulation(library)
    stored = b"dspark-costs 1\n1 0 0 2 0.210\n1 0 1 90 0.197\n1 0 2 90 0.249\n1 0 -1 8 0.05\n"
    assert library.read_costs(server.handle, stored)
    assert speed(server.reply(0.145 * STEEP.seconds(), text("weak", 512))) * 0.145 >= 0.95
    assert server.step_cost(1) == pytest.approx(STEEP.seconds()[1], rel=0.12)


@on_each_machine
@pytest.mark.parametrize("rates", ["sampled", "prose"])
def test_a_change_of_pace_is_not_taken_for_a_change_of_cost(library, machine, rates):
    pace = 1 + np.arange(1024)[:, None] // 150 % 2
    assert worst_tenth(against_best_fixed(library, pace * machine.seconds(), texts(rates, 1024))) >= 0.9


@pytest.mark.parametrize(("before", "after"), [(FLAT, STEEP), (STEEP, FLAT)], ids=["throttled", "cooled"])
@pytest.mark.parametrize("rates", ["sampled", "prose"])
def test_a_machine_whose_long_steps_change_is_followed(library, before, after, rates):
    ratios = []
    for seed in SEEDS:
        server, later = Simulation(library, seed=seed), text(rates, 512, seed)
        server.reply(before.seconds(), text(rates, 600, seed))
        ratios.append(speed(server.reply(after.seconds(), later)) / best_fixed_speed(library, after.seconds(), later))
    assert worst_tenth(ratios) >= 0.85
    assert np.mean(ratios) >= 0.92


@on_each_machine
def test_a_noisy_clock(library, machine):
    assert against_best_fixed(library, machine.seconds(), texts("sampled", 512), noise=0.3).mean() >= 0.93


@pytest.mark.parametrize("requests", [2, 8])
@pytest.mark.parametrize("rates", ["greedy", "weak"])
def test_each_number_of_requests_has_its_own_costs(library, requests, rates):
    server, together = Simulation(library), texts(rates, 1000)[:requests]
    server.reply(KNEE.seconds(), text(rates, 500))
    seconds = KNEE.seconds(requests)
    assert speed(server.reply(seconds, *together)) >= 0.95 * best_fixed_speed(library, seconds, *together)


def test_each_depth_has_its_own_costs(library):
    server, steepest = Simulation(library), Machine(8, 0.6)
    server.reply(FLAT.seconds(), text("greedy", 2000), depth=100)
    assert speed(server.reply(steepest.seconds(), text("greedy", 2000), depth=5000)) >= 0.95
    assert server.step_cost(7, depth=100) < 1.6
    assert server.step_cost(7, depth=5000) > 4


@on_each_machine
@pytest.mark.parametrize(("pair", "draft"), [("smollm2-1.7b-w4", ONE_TOKEN), ("demo", WHOLE_DRAFT)])
def test_real_acceptance(library, machine, pair, draft):
    """Each run is five replies, in an order of its own."""
    replies = [recorded_text(reply) for reply in recordings(pair)]
    orders = (np.random.default_rng(seed).permutation(len(replies))[:5] for seed in SEEDS)
    runs = [reduce(Text.then, (replies[index] for index in order)) for order in orders]
    ratios = against_best_fixed(library, seconds_of(machine, draft), runs, draft)
    assert worst_tenth(ratios) >= 0.9
    assert ratios.mean() >= 0.95


@pytest.mark.parametrize(
    ("pair", "draft", "least"), [("smollm2-1.7b-w4", ONE_TOKEN, 0.98), ("demo", WHOLE_DRAFT, 1.05)]
)
def test_lookup_beside_a_real_draft_speeds_up_edits_and_costs_the_rest_little(library, pair, draft, least):
    seconds, edits, others = seconds_of(MIDDLING, draft), [], []
    for seed in range(10):
        alone, beside = Simulation(library, draft, seed), Simulation(library, draft, seed)
        for reply in np.random.default_rng(seed).permutation(recordings(pair)):
            both = beside.reply(seconds, recorded_text(reply, with_prompt=True), prompt=len(reply["prompt"]))
            gain = speed(both) / speed(alone.reply(seconds, recorded_text(reply)))
            (edits if reply["kind"] == "edit" else others).append(gain)
    assert np.mean(edits) >= 1.2
    assert np.mean(others) >= least


def edited(rng, size, words=2000):
    """A file, and then a copy in which one token in 25 is replaced by up to three others. Words follow Zipf's law."""
    file = rng.zipf(1.3, size) % words
    copy = [
        new for old in file for new in ([old] if rng.random() > 0.04 else rng.integers(words, size=rng.integers(4)))
    ]
    return np.concatenate([file, copy])


@pytest.mark.parametrize("draft", [NO_MODEL, WHOLE_DRAFT, ONE_TOKEN])
def test_lookup_takes_over_an_edit_and_spares_the_model(library, draft):
    tokens = edited(np.random.default_rng(0), 600)
    rounds = Simulation(library, draft).reply(
        seconds_of(MIDDLING, draft), text("prose", len(tokens)).spelled(tokens), prompt=600
    )
    assert speed(rounds) >= 2.6
    long_matches = rounds[(rounds["made"] >= 8)]
    assert long_matches["free"].sum() > 0.8 * long_matches["made"].sum()
    assert (long_matches["passes"] == 0).mean() > 0.8


@pytest.mark.parametrize("rates", ["greedy", "prose", "useless"])
@on_each_machine
def test_lookup_costs_nothing_where_matches_are_chance(library, machine, rates):
    def mean_speed(prompt):
        spelled = (t.spelled(np.random.default_rng(i).zipf(1.2, 612) % 5000) for i, t in enumerate(texts(rates, 612)))
        replies = (Simulation(library).reply(machine.seconds(), t, prompt=prompt) for t in spelled)
        return np.mean([speed(rounds) for rounds in replies])

    assert mean_speed(prompt=1) >= 0.98 * mean_speed(prompt=None)


def test_a_long_copy_gets_long_steps_where_they_are_cheap(library):
    file = np.random.default_rng(0).zipf(1.3, 600) % 2000
    copy = text("prose", 1200).spelled(np.tile(file, 2))
    rounds = Simulation(library).reply(MIDDLING.seconds(), copy, prompt=600)
    assert rounds["length"].max() >= 32
    assert speed(rounds) >= 1.3 * 8 / MIDDLING.step_of_8


@for_each_draft
def test_the_memory_doubles_a_reply_seen_before_and_costs_others_nothing(library, draft):
    """Words follow Zipf's law, so the replies have many short phrases in common."""
    seconds = seconds_of(MIDDLING, draft)
    spelled = [t.spelled(np.random.default_rng(i).zipf(1.2, 300) % 5000) for i, t in enumerate(texts("sampled", 300))]

    def speeds(server, memory):
        return np.mean([speed(server.reply(seconds, reply, prompt=40, memory=memory)) for reply in spelled])

    server = Simulation(library, draft)
    first = speeds(server, memory=True)
    assert first >= 0.99 * speeds(Simulation(library, draft), memory=False)
    assert speeds(server, memory=True) >= 2 * first


def test_the_memory_forgets_its_oldest_replies(library):
    server, rng = Simulation(library, NO_MODEL), np.random.default_rng(0)
    replies = [text("useless", 4000).spelled(rng.integers(100_000, size=4000)) for _ in range(34)]

    def remembered(reply):
        return server.reply(MIDDLING.seconds(), reply, memory=True)["free"].sum() > 3000

    assert not any(map(remembered, replies))
    assert [remembered(replies[index]) for index in (-1, 20, 0)] == [True, True, False]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 1], [1] * 7),
        ([1, 2, 3, 1], [2, 3, 1, 2, 3, 1, 2]),
        ([5, 6, *range(10, 17), 6, *range(20, 27), 5, 6], list(range(10, 17))),  # the longest match
        ([6, *range(10, 17), 6, *range(20, 27), 6], list(range(20, 27))),  # of equals, the latest
        ([*range(100, 140), *[7, 139] * 16000, *range(100, 120)], list(range(120, 127))),  # 32,000 tokens back
    ],
    ids=lambda value: str(len(value)),
)
def test_what_lookup_proposes(library, tokens, expected):
    given, found = np.array(tokens, np.int32), np.zeros(7, np.int32)
    count = library.look_up(given.ctypes, len(given), found.ctypes)
    assert found[:count].tolist() == expected


def test_costs_carry_over_to_the_next_run(library):
    first, second = Simulation(library), Simulation(library)
    first.reply(STEEP.seconds(), text("sampled", 3000))
    assert library.read_costs(second.handle, library.write_costs(first.handle))
    for length in (2, 4):
        assert second.step_cost(length) == pytest.approx(STEEP.seconds()[length], rel=0.15)


def test_the_stored_seconds_are_those_of_a_fixed_length(library):
    """tools/bench/steps.py reads them."""
    server = Simulation(library)
    server.reply(0.1 * MIDDLING.seconds(), text("greedy", 200), length=7, noise=0.02, delays=[3])
    rows = np.loadtxt(library.write_costs(server.handle).decode().splitlines()[1:])
    assert rows[:, :3].tolist() == [[1, 0, 7], [1, 0, -1]]
    assert rows[:, 4] == pytest.approx([0.2, 0.02], rel=0.06)


def test_costs_of_version_1_are_read(library):
    server = Simulation(library)
    assert library.read_costs(server.handle, (ROOT / "tests/formats/costs-v1.txt").read_bytes())
    assert server.step_cost(7) == pytest.approx(3.0, rel=0.01)


@pytest.mark.parametrize(
    "stored", ["", "dspark-costs 2\n", "@1 0 0 5", "@1 0 99 5 1", "@1 0 0 5 -1", "@1 0 0 5 nan", "@-6 0 0 5 1", "@x"]
)
def test_damaged_costs_are_refused(library, stored):
    server = Simulation(library)
    assert not library.read_costs(server.handle, stored.replace("@", "dspark-costs 1\n").encode())
