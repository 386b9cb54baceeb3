"""dspark eval."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from harness import ROOT, dspark, key_paths, refusal

from dspark import load_llama
from dspark.convert.conversion import convert
from dspark.runtime.measure.divergence import Passage, compare_logits, measure_divergence, text_passages
from dspark.runtime.measure.evaluate import Answer, Score, answer_task, identical_answers
from dspark.runtime.measure.tasks import load_tasks

FORMATS = ROOT / "tests/formats"
QUICK = ("--threads", 1, "--ctx", 512)
TEXT = "The 12 herons stood in the shallows. 十二只苍鹭站在浅滩上。\n" * 12


def write_tasks(folder, *tasks):
    (folder / "tasks.jsonl").write_text("\r\n".join(map(json.dumps, tasks)), encoding="utf-16")
    return folder / "tasks.jsonl"


@pytest.fixture(scope="module")
def rough(small, tmp_path_factory):
    """The small target with a 4-bit head."""
    convert(small.awq, path := tmp_path_factory.mktemp("rough") / "rough.gguf", head="w4")
    return path


def test_score_and_identical_answers():
    def answer(outcome, seconds, text="a"):
        return Answer("kind", outcome, text, [], 10, seconds)

    answers = [
        answer("correct", 1),
        answer("correct", 3),
        answer("runaway", 20),
        answer("wrong", 2),
        answer("refused", 0),
    ]
    assert Score.of(answers) == Score(5, 2, 1, 1, 50, 2, 13)
    assert Score.of(answers[2:]).seconds_per_correct_answer is None
    assert identical_answers(answers, [answer("wrong", 9, "b"), *answers[1:]]) == 3


@pytest.mark.parametrize(
    ("arguments", "ending", "outcome"),
    [
        ('{"city": "Oslo"}', {}, "correct"),
        ('{"city": "Os', {}, "wrong"),
        ('{"city": "Oslo"}', {"stopped": "repetition"}, "runaway"),
    ],
)
def test_a_tool_call_in_the_servers_form(arguments, ending, outcome):
    """No model that the tests can download has tools in its template."""
    task = load_tasks(FORMATS / "tasks-v1.jsonl")[-1]
    message = {"content": None, "tool_calls": [{"id": "1", "function": {"name": "get_time", "arguments": arguments}}]}
    reply = {"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": {"completion_tokens": 1}}
    reply |= ending | {"__verbose": {"prompt": "", "tokens": [5]}}
    client = SimpleNamespace(call=lambda route, body: reply if body.get("tools") == task.tools else {"tokens": [0]})
    assert answer_task(client, task, {}).outcome == outcome


def test_kl_runs_from_the_reference():
    model, reference = np.log([[0.4, 0.6], [0.3, 0.7]]) + 5, np.log([[0.9, 0.1], [0.3, 0.7]])
    divergences, agreements = compare_logits(model, reference)
    assert divergences == pytest.approx([0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6), 0])
    assert agreements == [False, True]


def test_divergence_equals_that_of_whole_logits(engine, small, rough):
    tokens = np.random.default_rng(0).integers(4, 300, 150).tolist()
    passages = [Passage(tokens, 70), Passage(tokens[100:], 1)]

    def log_probabilities(path):
        llama, rows = load_llama(path, logits_all=True, n_ctx=256, n_threads=1), []
        for passage in passages:
            llama.reset()
            llama.eval(passage.tokens)
            rows.append(llama.scores[passage.given - 1 : len(passage.tokens) - 1].astype(np.float64))
        return np.concatenate(rows) - np.log(np.exp(np.concatenate(rows)).sum(-1, keepdims=True))

    ours, theirs = log_probabilities(rough), log_probabilities(small.target)
    found = measure_divergence(rough, small.target, passages, threads=1)
    assert found.positions == len(ours) == 129
    assert found.mean_kl == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=0.01)
    assert found.top1_agreement == (ours.argmax(-1) == theirs.argmax(-1)).mean() < 1

    same = measure_divergence(rough, rough, passages, threads=1)
    assert (same.mean_kl, same.top1_agreement) == (0, 1)


def test_each_window_of_a_text_begins_with_bos_and_control_tokens_stay_text(engine, small):
    passages = text_passages(small.target, "<|im_end|>" + TEXT, 600)
    assert [(len(passage.tokens), passage.tokens[0]) for passage in passages] == [(512, 0), (90, 0)]
    assert tiny.IM_END not in passages[0].tokens


def test_text_alone(engine, small, rough, tmp_path, home):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    command = ("eval", rough, "--against", small.target, "--text", tmp_path / "text.txt", "--kl-tokens", 100, *QUICK)
    found = json.loads(dspark(*command, "--json").stdout)["comparison"]["divergence"]
    expected = measure_divergence(rough, small.target, text_passages(small.target, TEXT, 100), threads=1)
    assert (found["positions"], found["mean_kl"]) == (100, pytest.approx(expected.mean_kl))
    assert f"{expected.mean_kl:.4f} nats" in dspark(*command).stdout
    assert not list((home / "models").iterdir())


def test_real_answers_are_scored(engine, demo, tmp_path):
    capital = "Name the capital of France."
    tasks = write_tasks(
        tmp_path,
        {"prompt": capital, "answer": "Paris"},
        {"prompt": capital, "answer": "Rome"},
        {"prompt": "Write a long story about a fox.", "pattern": "(?s).*"},
        {"prompt": "word " * 600, "answer": 1},
    )
    command = ("eval", demo.target, "--against", demo.target, "--tasks", tasks, "--max-tokens", 16, *QUICK)
    report = json.loads(dspark(*command, "--draft", demo.draft, "--json").stdout)
    for model in report["models"]:
        assert [answer["outcome"] for answer in model["answers"]] == ["correct", "wrong", "runaway", "refused"]
        assert model["score"]["seconds_to_correct_answer"] == model["answers"][0]["seconds"]
    assert report["comparison"]["identical_answers"] == 3
    assert report["comparison"]["divergence"]["positions"] == report["models"][1]["score"]["tokens"]
    assert report["comparison"]["divergence"]["mean_kl"] == 0

    earlier = json.loads((FORMATS / "eval-v1.json").read_text(encoding="utf-8"))
    assert report["version"] == earlier["version"] and key_paths(earlier) <= key_paths(report)


def test_shipped_tasks_on_models_with_different_vocabularies(engine, small, tmp_path):
    tiny.write_target(tmp_path / "other", vocab_size=352)
    table = dspark("eval", small.target, "--against", tmp_path / "other", "--max-tokens", 2, *QUICK).stdout
    assert "model-written tasks" in table and "tool call" in table and "vocabularies differ" in table
    assert "replies that failed, add --json" in table

    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    message = refusal("eval", small.target, "--against", tmp_path / "other", "--text", tmp_path / "text.txt")
    assert "different vocabularies" in message


def test_bad_input_is_refused_before_any_model_is_fetched(hub, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    for arguments, message in (
        (("--text", empty), "--against"),
        (("--text", empty, "--against", "demo"), "too little text"),
        (("--tasks", write_tasks(tmp_path, {"prompt": "?"})), "line 1: this task has nothing to check"),
        (("--tasks", tmp_path / "absent"), "absent"),
        (("--against", "demoo"), "Did you mean demo"),
    ):
        assert message in refusal("eval", "minicpm5-2b", *arguments)
    assert not hub.downloads
