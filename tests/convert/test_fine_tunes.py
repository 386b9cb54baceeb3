"""Folders as transformers and peft save them. Whatever changes the model's behaviour is used, or is named."""

import json

import numpy as np
import peft
import pytest
import tiny
import tiny_rivals
import torch
from harness import read_tensors
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.progress import Reporter


class Notes(Reporter):
    text = ""

    def note(self, text):
        self.text += text + "\n"


class FineTune:
    def __init__(self, root):
        self.model = tiny_rivals.write_target(root / "base", "minicpm5-1b", num_hidden_layers=1)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(root / "base")
        self.folder, self.output = root / "tuned", root / "out.gguf"

    def save(self, model=None, **options):
        (model or self.model).save_pretrained(self.folder, **options)
        self.tokenizer.save_pretrained(self.folder)

    def with_lora(self, **options):
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        return peft.get_peft_model(self.model, settings, **options)

    def convert(self):
        """Returns the warnings."""
        convert(self.folder, self.output, "f32", reporter=(notes := Notes()))
        return notes.text

    @property
    def fields(self):
        return read_header(self.output).fields

    def holds(self, name, weights):
        return np.array_equal(read_tensors(self.output)[name][1], weights.detach())


@pytest.fixture
def tuned(tmp_path):
    return FineTune(tmp_path)


def test_a_merged_adapter_converts_without_a_word(tuned):
    before = tuned.model.model.layers[0].self_attn.v_proj.weight.clone()
    tuned.save(merged := tuned.with_lora().merge_and_unload())
    assert tuned.convert() == ""
    assert tuned.holds("blk.0.attn_v.weight", merged.model.layers[0].self_attn.v_proj.weight)
    assert not tuned.holds("blk.0.attn_v.weight", before)


@pytest.mark.parametrize("name", ["default", "in-a-subfolder"])
@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_is_not_taken_for_a_whole_model(tuned, name, has_config):
    tuned.save(tuned.with_lora(adapter_name=name))
    if has_config:
        tuned.model.config.save_pretrained(tuned.folder)
    with pytest.raises(DsparkError, match="holds a PEFT adapter.*\n.*pass that folder"):
        tuned.convert()


def test_an_adapter_beside_the_base_is_named(tuned):
    tuned.save()
    tuned.save(tuned.with_lora())
    assert f"the PEFT adapter in {tuned.folder} is NOT applied" in tuned.convert()


def test_a_model_saved_with_its_adapter_inside_is_refused(tuned):
    tuned.save(tuned.with_lora().get_base_model())
    with pytest.raises(DsparkError, match="adapter that is not merged"):
        tuned.convert()


def test_a_trainer_s_output_folder_points_to_its_checkpoints(tuned):
    tuned.model.save_pretrained(tuned.folder / "checkpoint-500")
    with pytest.raises(DsparkError, match="folders inside it: checkpoint-500"):
        tuned.convert()


def test_shards_from_an_earlier_save_do_not_hide_the_new_weights(tuned, tmp_path):
    tuned.save(max_shard_size="1MB")
    tuned.model.lm_head.weight.mul_(2)
    tuned.model.save_pretrained(tmp_path / "later")
    (tmp_path / "later/model.safetensors").rename(tuned.folder / "model.safetensors")
    assert "is left out. The weights come from model.safetensors" in tuned.convert()
    assert tuned.holds("output.weight", AutoModelForCausalLM.from_pretrained(tuned.folder).lm_head.weight)


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_that_the_config_calls_tied(tuned, differs):
    if not differs:
        tuned.model.lm_head.weight.copy_(tuned.model.model.embed_tokens.weight)
    tuned.save()
    tiny.edit_json(tuned.folder / "config.json", tie_word_embeddings=True)
    assert ("but they differ" in tuned.convert()) == differs == ("output.weight" in read_tensors(tuned.output))
    head = AutoModelForCausalLM.from_pretrained(tuned.folder).lm_head.weight
    assert tuned.holds("output.weight" if differs else "token_embd.weight", head)


def test_a_tied_model_that_the_config_calls_untied(tuned):
    tiny.write_target(tuned.folder, tie_word_embeddings=True)
    tiny.edit_json(tuned.folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(DsparkError, match="set tie_word_embeddings to true"):
        tuned.convert()


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates(tuned, in_files):
    tuned.tokenizer.chat_template = {"default": "plain", "tool_use": "with tools", "rag": "with documents"}
    tuned.tokenizer.save_pretrained(tuned.folder, save_jinja_files=in_files)
    tuned.model.save_pretrained(tuned.folder)
    assert "the chat templates rag of" in tuned.convert()
    stored = [tuned.fields[f"tokenizer.chat_template{suffix}"] for suffix in ("", ".tool_use", ".rag")]
    assert stored == ["plain", "with tools", "with documents"]


def test_added_tokens_are_kept(tuned):
    tuned.tokenizer.add_special_tokens({"eos_token": "<done>"})
    tuned.save()
    assert tuned.convert() == ""
    assert tuned.fields["tokenizer.ggml.tokens"][tuned.fields["tokenizer.ggml.eos_token_id"]] == "<done>"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"do_sample": True, "temperature": 0.25, "top_k": 12, "top_p": 0.5, "min_p": 0.125},
            {"temp": 0.25, "top_k": 12, "top_p": 0.5, "min_p": 0.125},
        ),
        ({"do_sample": False, "repetition_penalty": 1.5}, {"temp": 0, "penalty_repeat": 1.5}),
        ({"num_beams": 1, "use_cache": True}, {}),
    ],
)
def test_its_own_sampling_is_stored(tuned, settings, expected):
    tuned.model.generation_config = GenerationConfig(**settings)
    tuned.save()
    assert tuned.convert() == ""
    assert {key[17:]: value for key, value in tuned.fields.items() if key.startswith("general.sampling.")} == expected


def test_scaling_added_by_hand_wins_over_the_saved_default(tuned):
    tuned.save()
    tiny.edit_json(tuned.folder / "config.json", rope_scaling={"type": "linear", "factor": 2})
    tuned.convert()
    assert (tuned.fields["llama.rope.scaling.factor"], tuned.fields["llama.rope.freq_base"]) == (2, 5e6)


GREEDY_TOKEN = {"id": 310, "content": "<note>", "lstrip": True}


@pytest.mark.parametrize(
    ("file", "changes", "warning"),
    [
        ("config.json", {"rope_parameters": None}, "no RoPE base (rope_theta), so transformers' default of 10000"),
        ("config.json", {"rope_theta": 1234}, "both 1234 and 5000000"),
        ("config.json", {"attention_bias": True}, "attention_bias is on"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "code of its own"),
        ("generation_config.json", {"num_beams": 4, "suppress_tokens": [5]}, "num_beams, suppress_tokens of"),
        ("tokenizer_config.json", {"chat_template": "edited"}, "not the different chat template"),
        ("tokenizer_config.json", {"eos_token": "<absent>"}, "<absent>, is not in its vocabulary"),
        ("tokenizer.json", {"added_tokens": [GREEDY_TOKEN]}, "sets for <note>"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "NFC"),
    ],
)
def test_a_setting_that_is_missing_or_unused_is_named(tuned, file, changes, warning):
    tuned.save()
    tiny.edit_json(tuned.folder / file, **changes)
    assert warning in tuned.convert()


def test_a_tokenizer_that_appends_an_end_token_is_named(tuned):
    tuned.tokenizer.add_eos_token = True
    tuned.save()
    assert "adds an end token" in tuned.convert()


@pytest.mark.parametrize("settings", [{"temperature": "0.7"}, {"top_p": 95}, {"top_k": 0.5}, {"do_sample": "no"}])
def test_impossible_sampling_is_refused(tuned, settings):
    tuned.save()
    (tuned.folder / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(DsparkError, match=f"`{next(iter(settings))}` in .*generation_config.json"):
        tuned.convert()
