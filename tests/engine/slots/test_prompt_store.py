"""Prompt state on disk, and requests that share one context."""

import os
import shutil
import stat
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from harness import wait_for

from dspark.convert.conversion import convert


def prompt(seed, length=600):
    return np.random.default_rng(seed).integers(4, 300, length).tolist()


def answer(server, tokens, **fields):
    """What the reply was, and how many of the prompt's tokens were reused."""
    reply = server.complete(tokens, 24, ignore_eos=True, **fields)
    return reply["tokens"], reply["timings"]["cache_n"]


@pytest.fixture
def prompts(home):
    return home / "prompts"


def test_a_prompt_survives_a_restart_privately_and_drafts_as_well(serve, demo, prompts):
    story = " ".join(f"On day {day} the keeper climbed the tower and lit the lamp." for day in range(20))
    replies = []
    for _ in range(2):
        with serve(demo.target, demo.draft, draft_length="3", prompt_cache=prompts) as server:
            replies.append(server.chat(f"{story} What did the keeper do? Explain.", 40))
    fresh, restored = (reply["timings"] for reply in replies)
    assert (fresh["cache_n"], restored["prompt_n"]) == (0, 1)
    assert replies[0]["choices"] == replies[1]["choices"]
    assert restored["draft_n_accepted"] == fresh["draft_n_accepted"] > 0
    assert [stat.S_IMODE(path.stat().st_mode) for path in (prompts, *prompts.iterdir())] == [0o700, 0o600]


def test_a_sleeping_server_unloads_and_wakes_with_its_prompt(serve, small, prompts):
    with serve(small.target, small.draft, draft_length="2", idle_seconds=1, prompt_cache=prompts) as server:
        expected, _ = answer(server, prompt(0))
        process = psutil.Process(server.engine.process.pid)
        wait_for(lambda: ".gguf" not in str(process.memory_maps()))
        assert server.call("/props")["is_sleeping"]
        assert answer(server, prompt(0)) == (expected, 599)
        assert server.complete(prompt(0), 8, ignore_eos=True)["timings"]["draft_n"] > 0


def test_prompts_that_take_turns_are_reused_up_to_where_they_differ(serve, small, prompts):
    edited = prompt(0)[:400] + prompt(2, 50)
    with serve(small.target, small.draft, prompt_cache=prompts) as server:
        expected = [answer(server, tokens, cache_prompt=False)[0] for tokens in (prompt(0), prompt(1), edited)]
        assert not list(prompts.glob("*"))
        answer(server, prompt(0))
        assert answer(server, prompt(1)) == (expected[1], 0)
        assert answer(server, edited) == (expected[2], 400)
        assert answer(server, prompt(1)) == (expected[1], 599)


def test_state_is_not_reused_by_another_model(serve, small, prompts, tmp_path):
    model, slot = shutil.copy(small.target, tmp_path / "model.gguf"), {"filename": "slot"}
    flags = ("--slot-save-path", tmp_path)
    with serve(model, None, *flags, prompt_cache=prompts) as server:
        answer(server, prompt(0))
        server.call("/slots/0?action=save", slot)
        assert server.call("/slots/0?action=restore", slot)["n_restored"] > 600
    convert(small.awq, model, "portable")
    with serve(model, None, *flags, prompt_cache=prompts) as server:
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.call("/slots/0?action=restore", slot)
        assert answer(server, prompt(0))[1] == 0


def overwritten(data, at):
    return data[:at] + b"\xff" * 8 + data[at + 8 :]


def as_version_1(data):
    """The checksum goes, which precedes the last 48 bytes."""
    return data[:-56] + data[-48:].replace(b"dspark-prompt 2 ", b"dspark-prompt 1 ")


DAMAGES = {
    "end cut": lambda data: data[:-1000],
    "middle cut": lambda data: data[:5000] + data[-1000:],
    "header": lambda data: overwritten(data, 8),
    "target's state": lambda data: overwritten(data, 20480),
    "draft's state": lambda data: overwritten(data, len(data) - 5000),
    "last token": lambda data: overwritten(data, len(data) - 64),
    "sizes": lambda data: overwritten(data, len(data) - 40),
    "version 1": as_version_1,
}


def test_a_damaged_file_is_passed_over_and_made_again(serve, small, prompts):
    with serve(small.target, small.draft, prompt_cache=prompts, threads=1) as server:
        expected, _ = answer(server, prompt(0))
        for name, damage in DAMAGES.items():
            answer(server, prompt(1, 10))  # which sends the long one to disk
            (file,) = prompts.iterdir()
            file.write_bytes(damage(file.read_bytes()))
            assert answer(server, prompt(0)) == (expected, 0), name
            file.unlink(missing_ok=True)
        answer(server, prompt(1, 10))
        assert answer(server, prompt(0)) == (expected, 599)
        assert "deleted the damaged prompt file" in server.log


def test_a_saved_slot_is_refused_if_damaged_and_opens_in_version_1(serve, small, tmp_path):
    file, restore = tmp_path / "slot", ("/slots/0?action=restore", {"filename": "slot"})
    with serve(small.target, None, "--slot-save-path", tmp_path, threads=1) as server:
        expected, _ = answer(server, prompt(0))
        server.call("/slots/0?action=save", restore[1])
        data = file.read_bytes()
        file.write_bytes(overwritten(data, 20480))
        with pytest.raises(urllib.error.HTTPError, match="400") as refused:
            server.call(*restore)
        assert b"damaged" in refused.value.read()
        file.write_bytes(as_version_1(data))
        server.call(*restore)
        assert answer(server, prompt(0)) == (expected, 599)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: os.truncate(file, file.stat().st_size - 4096),
        lambda file: file.write_bytes(overwritten(file.read_bytes(), 0)),
    ],
    ids=["deleted", "cut", "header"],
)
def test_a_model_file_lost_during_sleep_is_named_and_the_server_lives(serve, small, tmp_path, damage):
    model = Path(shutil.copy(small.target, tmp_path))
    with serve(model, idle_seconds=1, threads=1) as server:
        wait_for(lambda: server.call("/props")["is_sleeping"])
        damage(model)
        with pytest.raises(urllib.error.HTTPError, match="500") as refused:
            answer(server, prompt(0, 10))
        assert model.name in refused.value.read().decode()
        shutil.copy(small.target, model)
        assert len(answer(server, prompt(0, 10))[0]) == 24


def test_the_least_recently_used_go_at_the_size_limit(serve, small, prompts):
    prompts.mkdir()
    (prompts / "notes.txt").write_text("not ours")
    with serve(small.target, None, "--prompt-dir-size", 6, prompt_cache=prompts) as server:
        for seed in (0, 1, 2, 0, 3, 4):  # each takes 1.8 MiB
            answer(server, prompt(seed))
            assert sum(map(os.path.getsize, prompts.iterdir())) <= 6 << 20
        assert [answer(server, prompt(seed))[1] for seed in (0, 1)] == [599, 0]
    assert (prompts / "notes.txt").exists()


def test_a_folder_that_cannot_be_written_only_costs_time(serve, small, prompts):
    prompts.write_text("a file")
    with serve(small.target, prompt_cache=prompts) as server:
        first = answer(server, prompt(0))
        answer(server, prompt(1))
        assert answer(server, prompt(0)) == first
        assert "could not keep a prompt" in server.log


@pytest.mark.parametrize(("length", "tokens", "is_parked"), [(700, 100, False), (100, 800, True)])
def test_requests_that_outgrow_the_context_together_all_finish(serve, small, length, tokens, is_parked):
    with serve(small.target, small.draft, draft_length="2", threads=1, context=1024, parallel=2) as server:

        def complete(seed):
            endless_letters = "root ::= [a-z] root"  # half a character would get no probabilities
            return server.complete(prompt(seed, length), tokens, temperature=1, n_probs=20, grammar=endless_letters)

        with ThreadPoolExecutor(3) as pool:
            replies = list(pool.map(complete, range(3)))
        assert ("waiting for room" in server.log) == is_parked

        assert [len(reply["tokens"]) for reply in replies] == [tokens] * 3
        for seed, reply in enumerate(replies):
            assert reply["completion_probabilities"] == complete(seed)["completion_probabilities"]
