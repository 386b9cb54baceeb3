"""A LoRA adapter as the MODEL of a command. tests/convert/test_lora.py checks the merged weights against peft."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from harness import dspark, read_tensors, refusal
from mock_engine import MockEngine
from mock_hub import BF16

from dspark.runtime.errors import DsparkError
from dspark.runtime.models.resolve import find_model
from dspark.runtime.settings.run import run_settings, with_base_for_adapters

MODULE = "model.layers.0.self_attn.v_proj"


def write_adapter(folder, base, **settings):
    """Returns what it adds to the weights of MODULE."""
    folder.mkdir(parents=True)
    halves = tiny.random_tensors({"A": (4, tiny.WIDTH), "B": (256, 4)}, seed=5)
    tensors = {f"base_model.model.{MODULE}.lora_{name}.weight": half for name, half in halves.items()}
    tiny.save(folder / "adapter_model.safetensors", tensors)
    settings |= {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": base}
    tiny.write_json(folder / "adapter_config.json", settings)
    return 2 * np.asarray(halves["B"] @ halves["A"])


def assert_merged(file, base, added, tolerance=0.01):
    merged = read_tensors(Path(file.strip()))["blk.0.attn_v.weight"][1]
    np.testing.assert_allclose(merged, base[f"{MODULE}.weight"] + added, atol=tolerance)


@pytest.fixture
def base(tmp_path):
    return tiny.write_target(tmp_path / "base")


def test_a_base_is_found_from_where_the_training_ran_and_either_s_change_converts_again(base, tmp_path):
    added = write_adapter(folder := tmp_path / "runs/tuned", "./base")
    assert_merged(dspark("convert", folder).stdout, base, added)
    keys = {find_model(str(folder)).source.key()}
    for file in (folder / "adapter_config.json", tmp_path / "base/config.json"):
        file.write_text(file.read_text() + "\n")
        keys.add(find_model(str(folder)).source.key())
    assert len(keys) == 3


def test_a_lost_base_is_named_with_the_flag_or_in_the_settings(engine, base, tmp_path, config):
    added = write_adapter(folder := tmp_path / "tuned", "/content/drive/model")
    message = refusal("convert", folder)
    assert "/content/drive/model, was not found" in message and "--base" in message
    assert_merged(dspark("quantize", folder, "--base", tmp_path / "base", "--type", "q8_0").stdout, base, added)
    config.write_text('[models.tuned]\nbase = "./base"')
    assert_merged(dspark("convert", folder).stdout, base, added)


def test_a_resumed_chat_keeps_its_base(base, tmp_path, monkeypatch):
    engine = MockEngine(tmp_path / "engine", monkeypatch)
    added = write_adapter(tmp_path / "tuned", None)
    dspark("chat", "tuned", "--base", "base", "-p", "Hi", "--save", "mine", cwd=tmp_path)
    dspark("chat", "--load", "mine", "-p", "Again")
    arguments = engine.requests[-1]["arguments"]
    assert_merged(arguments[arguments.index("--model") + 1], base, added)


def test_a_repository_is_merged_runs_with_its_base_s_draft_and_then_needs_no_download(hub, tmp_path, monkeypatch):
    MockEngine(tmp_path / "engine", monkeypatch)
    added = write_adapter(tmp_path / "tuned", BF16)
    hub.repos["someone/tuned"] = tmp_path / "tuned"
    target, draft = dspark("convert", "someone/tuned").stdout.splitlines()
    assert_merged(target, tiny.write_target(tmp_path / "same"), added)

    hub.repos = {}
    shutil.rmtree(tmp_path / "hf")
    command = dspark("serve", "someone/tuned", "--print-command").stdout
    assert target in command and draft in command
    assert ["someone/tuned"] in [row["models"] for row in json.loads(dspark("list", "--json").stdout)]
    dspark("rm", "someone/tuned")
    assert not Path(target).exists()


def test_what_cannot_be_merged_is_refused_before_the_base_is_downloaded(hub, tmp_path):
    write_adapter(tmp_path / "tuned", BF16, lora_bias=True)
    assert "lora_bias" in refusal("convert", tmp_path / "tuned")
    assert hub.downloads == []


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_the_4_bit_base_of_qlora_leads_to_the_flag(hub, base, tmp_path, is_on_hub):
    tiny.save(tmp_path / "base/model.safetensors", base | {f"{MODULE}.weight": np.zeros((9, 1), np.int8)})
    tiny.edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "bitsandbytes"})
    hub.repos["someone/m-bnb-4bit"] = tmp_path / "base"
    write_adapter(tmp_path / "tuned", "someone/m-bnb-4bit" if is_on_hub else "base")
    message = refusal("convert", tmp_path / "tuned")
    assert "quantized with bitsandbytes" in message and "--base names another" in message


@pytest.mark.parametrize(
    "named, given",
    [(BF16, None), ("/root/hub/models--openbmb--MiniCPM5-2B/snapshots/{revision}", None), ("gone", "minicpm5-2b")],
)
def test_a_pinned_base_means_its_16_bit_weights_and_its_draft(tmp_path, named, given):
    write_adapter(tmp_path / "tuned", named.format(revision=find_model(BF16).source.pinned.revision))
    model = find_model(str(tmp_path / "tuned"), base=given)
    assert (model.source.base.name, model.draft.name) == ("minicpm5-2b-bf16", "minicpm5-2b-dspark")


def test_an_adapter_beside_whole_weights_is_applied_only_when_asked(base, tmp_path):
    write_adapter(tmp_path / "tuned", None)
    both = str(shutil.copytree(tmp_path / "tuned", tmp_path / "base", dirs_exist_ok=True))
    assert find_model(both).source.base is None
    assert find_model(both, base=both).source.base.place == tmp_path / "base"


def test_the_base_must_be_a_checkpoint_and_the_model_an_adapter(small, tmp_path):
    write_adapter(tuned := tmp_path / "tuned", None)
    for wrong, message in ((small.target, "a GGUF file"), (tuned, "an adapter too")):
        with pytest.raises(DsparkError, match=message):
            find_model(str(tuned), base=str(wrong)).source.key()
    with pytest.raises(DsparkError, match="--base is for a PEFT adapter"):
        find_model("demo", base="demo")
    runs = with_base_for_adapters([run_settings(model, base="demo") for model in (str(tuned), "demo")])
    assert [run.base for run in runs] == ["demo", None]
