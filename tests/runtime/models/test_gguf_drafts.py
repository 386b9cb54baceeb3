"""A 16-bit DSpark draft in a GGUF file gets a 4-bit form for its target, once."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import tiny
from harness import dspark, refusal, request
from mock_hub import relock

from dspark import serve
from dspark.convert import sketch
from dspark.convert.conversion import convert
from dspark.convert.stored import StoredModel
from dspark.convert.writer import PlannedTensor, write_gguf
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import program_path
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.measure.baseline_files import stock_files
from dspark.runtime.modelfile.header import SKETCH_TENSORS, read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_draft
from dspark.runtime.progress import SILENT
from dspark.runtime.settings.run import RunSettings

MAKING = "Making the 4-bit form"
CHAT = ("-p", "Hi", "--max-tokens", 2, "--threads", 1)


def rewritten(source, output, keeps=lambda name: True, **fields):
    """As another converter would write it, with none of our keys."""
    model = StoredModel(source)
    kept = {key: value for key, value in model.fields(fields).items() if not key.startswith("dspark.")}
    tensors = [PlannedTensor(name, each, each.encoding) for name, each in model.weights.items() if keeps(name)]
    write_gguf(output, model.architecture, kept, tensors, "", SILENT)
    return output


def quantized(engine, source, output, file_type):
    command = [program_path(engine, "llama-quantize"), "--allow-requantize", source, output, file_type, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return rewritten(output, output.with_stem(f"{output.stem}-{file_type}"))


@pytest.fixture(scope="module")
def originals(engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf-pair")
    tiny.write_target(root / "target", vocab_size=sketch.FEWEST_TOKENS)
    tiny.write_draft(root / "draft", vocab_size=sketch.FEWEST_TOKENS)
    convert(root / "target", root / "target.gguf", "bf16")
    convert(root / "draft", root / "draft.gguf", "bf16", target=root / "target")
    quantized(engine, root / "target.gguf", root / "model.gguf", "q4_k_m")
    rewritten(root / "draft.gguf", root / "vendor.gguf")
    return root


@pytest.fixture
def pair(originals, tmp_path):
    target, draft = (shutil.copy(originals / name, tmp_path / name) for name in ("model-q4_k_m.gguf", "vendor.gguf"))
    return SimpleNamespace(target=target, draft=draft)


def fast_form(target, draft):
    return stored_draft(find_model(str(draft)).source, find_model(str(target)).source, reporter=REPORTER)


def tensors_of(path):
    """By name: the type's name, and the bytes."""
    return {
        name: (each.encoding.name, each.encode(slice(None), each.encoding).tobytes())
        for name, each in StoredModel(path).weights.items()
    }


def listed():
    return [(row["part"], row["type"]) for row in json.loads(dspark("list", "--json").stdout)]


@pytest.mark.parametrize("target", ["model-q4_k_m.gguf", "target.gguf"])
def test_it_has_the_tensors_that_converting_the_checkpoint_gives(originals, tmp_path, target):
    convert(originals / "draft", tmp_path / "expected.gguf", target=originals / target)
    expected, found = map(
        tensors_of, (tmp_path / "expected.gguf", fast_form(originals / target, originals / "vendor.gguf"))
    )
    assert found.keys() == expected.keys() >= {"output.weight", *SKETCH_TENSORS}
    assert found["output.weight"][0] == found["fc.weight"][0] == "w4"
    assert [name for name in found if found[name] != expected[name]] == []


def test_it_is_made_once_and_again_when_either_file_changes(pair, home):
    before = pair.draft.read_bytes()
    assert MAKING in dspark("chat", pair.target, "--draft", pair.draft, *CHAT).stderr
    assert MAKING not in dspark("chat", pair.target, "--draft", pair.draft, *CHAT).stderr
    made = {fast_form(pair.target, pair.draft)}
    for file in (pair.target, pair.draft):
        os.utime(file, (1, 1))
        made.add(latest := fast_form(pair.target, pair.draft))
        assert list(home.glob("models/*")) == [latest]
    assert len(made) == 3 and pair.draft.read_bytes() == before

    latest.write_bytes(latest.read_bytes()[:-5000])
    assert fast_form(pair.target, pair.draft) == latest and tensors_of(latest)


@pytest.mark.parametrize("named", ["target", "draft"])
def test_it_is_listed_and_freed_with_either_file(pair, originals, named):
    fast_form(pair.target, pair.draft), fast_form(originals / "target.gguf", pair.draft)
    assert listed() == [("vendor", "w4")] * 2
    dspark("rm", getattr(pair, named))
    assert len(listed()) == (named == "target") and pair.target.exists() and pair.draft.exists()


def test_the_pinned_pair_needs_no_flag(hub, pair, tmp_path):
    files = {"MiniCPM5-2B-GGUF": ("2B-Q4_K_M", "2B-Q8_0", "2B-F16"), "MiniCPM5-2B-DSpark-GGUF": ("2.6B-DSpark",)}
    for (repo, names), source in zip(files.items(), (pair.target, pair.draft), strict=True):
        (folder := tmp_path / repo).mkdir()
        hub.repos[f"openbmb/{repo}"] = folder
        for name in names:
            shutil.copy(source, folder / f"MiniCPM5-{name}.gguf")
    relock(tmp_path / "models.lock", hub.repos)

    for model in ("minicpm5-2b-q4_k_m", "minicpm5-2b-q8_0"):
        assert MAKING in dspark("chat", model, *CHAT).stderr
    assert "DSpark, w4" in dspark("show", "minicpm5-2b-q4_k_m").stdout
    assert listed().count(("minicpm5-2b-dspark-gguf", "w4")) == 2
    dspark("rm", "minicpm5-2b-q4_k_m")
    assert listed().count(("minicpm5-2b-dspark-gguf", "w4")) == 1
    assert MAKING not in dspark("chat", "minicpm5-2b-q8_0", *CHAT).stderr
    dspark("rm", "minicpm5-2b-q8_0")
    assert listed() == []


def test_a_quantized_draft_and_stocks_baseline_keep_the_given_file(engine, pair, small):
    assert fast_form(small.target, small.draft) == small.draft
    launch = unplaced_launch(RunSettings(str(pair.target), draft=str(pair.draft)))
    assert launch.draft != pair.draft and stock_files(engine, launch) == (pair.target, pair.draft)


def test_a_draft_for_another_target_is_refused_before_any_work(pair, small, home):
    assert "was not made for" in refusal("chat", small.target, "--draft", pair.draft, *CHAT)
    assert not list(home.glob("models/*"))


def test_without_room_it_runs_as_it_is(pair, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert fast_form(pair.target, pair.draft) == pair.draft
    assert "vendor runs as it is, which is slower" in capsys.readouterr().err


def test_the_head_of_a_split_target_is_found_in_its_later_part(pair, tmp_path):
    for number in (1, 2):
        model, part = StoredModel(pair.target), tmp_path / f"m-0000{number}-of-00002.gguf"
        names = [name for name in model.weights if (name == "output.weight") == (number == 2)]
        tensors = [PlannedTensor(name, model.weights[name], model.weights[name].encoding) for name in names]
        write_gguf(part, "llama", model.fields({"split.count": 2, "split.no": number - 1}), tensors, "", SILENT)
    targets = (pair.target, tmp_path / "m-00001-of-00002.gguf")
    whole, split = (tensors_of(fast_form(each, pair.draft)) for each in targets)
    assert [name for name in whole if whole[name] != split[name]] == []


def test_the_demos_draft_is_accepted_as_in_16_bits_and_changes_no_reply(engine, demo, smol, tmp_path):
    with find_model("demo").draft.opened() as folder:
        convert(folder, tmp_path / "bf16.gguf", "bf16", target=smol)
    draft = rewritten(tmp_path / "bf16.gguf", tmp_path / "vendor.gguf")

    def reply(*arguments, **options):
        question = {"role": "user", "content": "Write a Python function that tests whether a number is prime."}
        with serve(demo.target, engine_arguments=["--verbose", *arguments], threads=1, ctx=512, **options) as server:
            found = request(
                f"{server.url}/chat/completions", {"messages": [question], "max_tokens": 64, "temperature": 0}
            )
            has_sketch = any("the head's sketch" in line for line in server.log_lines())
        return found["choices"][0]["message"]["content"], found["timings"].get("draft_n_accepted"), has_sketch

    text, accepted, has_sketch = reply(draft=draft, draft_length=1)
    as_given = reply("--model-draft", draft, draft=draft, draft_length=1)
    assert has_sketch and not as_given[2] and accepted >= 0.9 * as_given[1] > 10
    assert text == reply(no_draft=True)[0]


def test_a_brief_header_steps_over_another_converters_vocabulary(pair):
    whole, brief = read_header(pair.target), read_header(pair.target, brief=True)
    skipped = [key for key in whole.fields if whole.fields[key] != brief.fields[key]]
    assert "tokenizer.ggml.tokens" in skipped and brief.tensors == whole.tensors
    assert all(len(brief.fields[key]) == len(whole.fields[key]) for key in skipped)
