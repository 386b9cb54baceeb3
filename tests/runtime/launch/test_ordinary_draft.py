import re

"""An ordinary model as --draft."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from harness import dspark, refusal
from mock_hub import relock

from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.measure.baseline import Stock
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.server.memory import memory_needed
from dspark.runtime.settings.run import RunSettings


@pytest.fixture
def junior(tmp_path):
    tiny.write_target(tmp_path / "junior", num_hidden_layers=1)
    return tmp_path / "junior"


def flags_of(*arguments):
    words = shlex.split(dspark("serve", *arguments, "--print-command").stdout)
    return {flag: words[words.index(flag) + 1] for flag in ("--model", "--model-draft", "--spec-type")}


def test_each_kind_of_draft_runs_in_its_own_way(engine, small, junior):
    flags = flags_of(small.awq, "--draft", junior)
    assert flags["--spec-type"] == "draft-simple"
    assert Path(flags["--model-draft"]) == stored_gguf(find_model(str(junior)).source)
    assert flags_of(small.awq, "--draft", small.dspark)["--spec-type"] == "draft-dspark"


def test_stock_is_tried_with_the_same_kind_of_draft(small):
    for draft, method in ((small.target, "draft-simple"), (small.draft, "draft-dspark")):
        settings = Stock(Path("stock"), small.target, draft, False, 512, None).settings()
        assert {setting.method for setting in settings} == {None, method}


def test_the_reply_is_the_same_with_it(engine, small, junior):
    chat = ("chat", small.target, "-p", "Hi", "--max-tokens", 24, "--seed", 1, "--threads", 1)
    drafted = dspark(*chat, "--draft", junior, "--draft-length", 3)
    assert "without the draft" not in drafted.stderr
    assert drafted.stdout == dspark(*chat, "--no-draft").stdout


@pytest.mark.parametrize(("padding", "difference"), [(200, "tokens against"), (0, "token 10 is")])
def test_another_vocabulary_is_refused_with_both_names(small, tmp_path, padding, difference):
    tiny.write_target(other := tmp_path / "other", num_hidden_layers=1, vocab_size=tiny.VOCAB + padding)
    tokenizer = json.loads((other / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = list(vocabulary := tokenizer["model"]["vocab"])
    vocabulary[tokens[10]], vocabulary[tokens[11]] = 11, 10
    tiny.write_json(other / "tokenizer.json", tokenizer)

    message = refusal("chat", small.target, "--draft", other, "-p", "Hi")
    assert all(part in message for part in ("other", "cannot draft for target", difference))


def test_other_padding_is_no_other_vocabulary(engine, small, tmp_path):
    tiny.write_target(tmp_path / "padded", num_hidden_layers=1, vocab_size=tiny.VOCAB + 64)
    assert flags_of(small.target, "--draft", tmp_path / "padded")["--spec-type"] == "draft-simple"


def test_its_cache_counts_for_the_whole_context(engine, small, junior):
    launch = unplaced_launch(RunSettings(str(small.target), draft=str(junior)))
    costs = [
        memory_needed(replace(launch, context=context)) - memory_needed(replace(launch, context=context, draft=None))
        for context in (1000, 1001)
    ]
    assert costs[1] - costs[0] == 2 * 2 * tiny.SHAPE["num_key_value_heads"] * tiny.SHAPE["head_dim"]


def test_the_pinned_pair_is_quantized_on_first_use(hub, engine, junior, tmp_path):
    tiny.write_target(senior := tmp_path / "senior", num_hidden_layers=2)
    hub.repos = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": senior, "HuggingFaceTB/SmolLM2-135M-Instruct": junior}
    relock(tmp_path / "models.lock", hub.repos)

    flags = flags_of("smollm2-1.7b-w4")
    types = [read_header(Path(flags[flag])).fields["dspark.type"] for flag in ("--model", "--model-draft")]
    assert (types, flags["--spec-type"]) == (["w4", "q8_0"], "draft-simple")
    assert dspark("list").stdout.count("smollm2-1.7b-w4 ") >= 2


def test_the_pinned_pair_starts_quickly_and_names_the_way_to_a_better_file(hub, engine, junior, tmp_path):
    tiny.write_target(senior := tmp_path / "senior", num_hidden_layers=2)
    hub.repos = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": senior, "HuggingFaceTB/SmolLM2-135M-Instruct": junior}
    relock(tmp_path / "models.lock", hub.repos)

    log = dspark("convert", "smollm2-1.7b-w4").stderr
    assert "Writing text to calibrate on" not in log
    quick = flags_of("smollm2-1.7b-w4")["--model"]
    better = dspark(*re.search(r"run dspark (quantize .*)", log)[1].split()).stdout.strip()
    assert flags_of("smollm2-1.7b-w4")["--model"] == better != quick
