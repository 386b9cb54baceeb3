"""Adapters as peft saves them, merged by us and compared with what peft itself answers."""

import json

import numpy as np
import peft
import pytest
import tiny
import tiny_rivals
import torch
from harness import read_tensors
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from dspark.convert.adapters import Adapted
from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.progress import Reporter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = [0, 17, 301, 44, 5, 250, 9]
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"q_proj": 2, r"layers\.1\..*v_proj": 6}, "alpha_pattern": {"layers.0.self_attn.q_proj": 3}}
EITHER_HEAD = {
    "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "head": {"target_modules": ["lm_head"]},
    "both tables": {"target_modules": TABLES},
    "saved tables": {"modules_to_save": [*TABLES, "norm", "mlp"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "token rows": {"trainable_token_indices": [301, 5]},
    "added tokens": {"vocabulary": 330},
    "added and saved": {"vocabulary": 330, "modules_to_save": ["embed_tokens"]},
    "added with LoRA": {"vocabulary": 330, "target_modules": [*TABLES, "q_proj"]},
    "added rows": {"vocabulary": 330, "trainable_token_indices": {"embed_tokens": [329, 5]}},
}
CASES = {
    "all linear": {"target_modules": "all-linear"},
    "rsLoRA and patterns": {"use_rslora": True, **PATTERNS},
    "DoRA": {"use_dora": True, "target_modules": ["q_proj", "down_proj"]},
    "biases": {"bias": "all", "base": {"attention_bias": True}},
    "fewer tokens": {"vocabulary": 304, "modules_to_save": TABLES},
    "kept tied, LoRA": {"tied": True, "target_modules": TABLES, "ensure_weight_tying": True},
    "kept tied, saved": {"tied": True, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied, saved head": {"tied": True, "modules_to_save": ["lm_head"]},
    "tied, rows of the head": {"tied": True, "trainable_token_indices": {"lm_head": [5, 6]}},
    "tied, rows of both": {"tied": True, "trainable_token_indices": {"embed_tokens": [5], "lm_head": [6]}},
    "tied, added, one table": {"tied": True, "vocabulary": 330, "target_modules": ["embed_tokens"]},
    "qwen3": {"kind": "qwen3", "target_modules": "all-linear"},
    "lfm2": {"kind": "lfm2", "target_modules": "all-linear"},
    **EITHER_HEAD,
    **{f"tied, {name}": options | {"tied": True} for name, options in EITHER_HEAD.items()},
}


def train(root, kind=None, tied=False, vocabulary=None, base=(), **options):
    """Saves a base and an adapter whose trainable weights are all changed. Returns them, and peft's model."""
    if kind:
        tiny_rivals.write_target(root / "base", kind)
    else:
        tiny.write_target(root / "base", tie_word_embeddings=tied, num_hidden_layers=2, **dict(base))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(root / "base", dtype=torch.float32)
    if base:  # transformers has made the tensors that these settings add
        model.save_pretrained(root / "base")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for weights in model.parameters():
            if weights.requires_grad:
                weights.add_(torch.randn_like(weights) * 0.05)
    model.save_pretrained(root / "lora")
    return Adapted(root / "lora", root / "base"), model


@pytest.mark.parametrize("case", CASES)
def test_logits_match_peft(serve, tmp_path, case):
    adapted, model = train(tmp_path, **CASES[case])
    prompt = [*PROMPT, model.config.vocab_size - 1]
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
        with model.disable_adapter():
            untuned = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    convert(adapted, tmp_path / "out.gguf", "f32")
    with serve(tmp_path / "out.gguf") as server:
        actual = server.log_probabilities(prompt, len(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)
    assert (untuned - expected).abs().max() > 0.05


@pytest.fixture
def adapted(tmp_path):
    return train(tmp_path)[0]


def test_a_head_that_stays_tied_is_stored_once(tmp_path):
    convert(train(tmp_path, tied=True, vocabulary=330)[0], tmp_path / "out.gguf")
    assert "output.weight" not in read_header(tmp_path / "out.gguf").tensors


def test_added_tokens_whose_head_was_not_saved_are_refused(tmp_path):
    adapted, _ = train(tmp_path, vocabulary=330, target_modules=["embed_tokens"])
    with pytest.raises(DsparkError, match="330 tokens and lm_head.weight has 320"):
        convert(adapted, tmp_path / "out.gguf")


def test_the_adapter_s_tokenizer_wins_and_the_base_gives_what_it_lacks(tmp_path):
    adapted, _ = train(tmp_path, vocabulary=330)
    tiny.edit_json(adapted.base / "generation_config.json", temperature=0.25)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(adapted.base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.chat_template = None
    tokenizer.save_pretrained(adapted.folder)

    convert(adapted, output := tmp_path / "out.gguf")
    fields = read_header(output).fields
    assert fields["tokenizer.ggml.tokens"][fields["tokenizer.ggml.eos_token_id"]] == "<|done|>"
    assert (fields["tokenizer.chat_template"], fields["general.sampling.temp"]) == (tiny.TEMPLATE, 0.25)

    tiny.edit_json(adapted.folder / "tokenizer_config.json", chat_template="its own")
    convert(adapted, output)
    assert read_header(output).fields["tokenizer.chat_template"] == "its own"


def test_an_awq_base_is_unpacked_and_named(adapted, tmp_path):
    class Notes(list, Reporter):
        note = list.append

    _, plain = tiny.write_awq(tmp_path / "awq", num_hidden_layers=2)
    convert(Adapted(adapted.folder, tmp_path / "awq"), tmp_path / "out.gguf", "f32", reporter=(notes := Notes()))
    lora, module = load_file(adapted.folder / "adapter_model.safetensors"), "model.layers.1.self_attn.v_proj"
    down, up = (lora[f"base_model.model.{module}.lora_{half}.weight"] for half in "AB")
    merged = read_tensors(tmp_path / "out.gguf")["blk.1.attn_v.weight"][1]
    np.testing.assert_allclose(merged, plain[f"{module}.weight"] + 1.5 * up @ down, atol=1e-6)
    assert "holds AWQ weights" in notes[0]


@pytest.mark.parametrize("vocabulary", [None, 304, 330])
def test_the_base_s_draft_gives_the_same_answer(serve, tmp_path, vocabulary):
    adapted, _ = train(tmp_path, vocabulary=vocabulary)
    tiny.write_draft(tmp_path / "dspark", num_target_layers=2, target_layer_ids=[0, 1])
    convert(adapted, target := tmp_path / "target.gguf")
    convert(tmp_path / "dspark", draft := tmp_path / "draft.gguf", target=adapted)
    with serve(target) as alone, serve(target, draft, draft_length="3") as drafted:
        expected, actual = (server.complete(PROMPT, 12, ignore_eos=True) for server in (alone, drafted))
    assert actual["tokens"] == expected["tokens"]
    assert actual["timings"]["draft_n"] > 0


@pytest.mark.parametrize(
    "key, value",
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("lora_bias", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [5]),
        ("target_parameters", ["mlp.up_proj.weight"]),
        ("from_a_later_peft", 3),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 2}),
    ],
)
def test_a_setting_that_is_not_merged_is_refused_by_name(adapted, tmp_path, key, value):
    tiny.edit_json(adapted.folder / "adapter_config.json", **{key: value})
    with pytest.raises(DsparkError, match=key) as refusal:
        convert(adapted, tmp_path / "out.gguf")
    assert json.dumps(value) in refusal.value.cause
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    "name, shape",
    [
        ("model.layers.0.self_attn.q_proj.lora_E", (4, 1)),
        ("model.layers.0.self_attn.q_proj.lora_B.bias", (512,)),
        ("model.layers.0.self_attn.q_proj.lora_magnitude_vector", (512,)),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", (8, 256)),
        ("model.layers.0.self_attn.k_proj.lora_A.weight", (4, 256)),
        ("model.layers.7.self_attn.q_proj.lora_A.weight", (4, 256)),
        ("model.embed_tokens.weight", (320, 128)),
        ("score.weight", (2, 256)),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(adapted, tmp_path, name, shape):
    file = adapted.folder / "adapter_model.safetensors"
    tensors = {key: values.copy() for key, values in load_file(file).items()}
    tiny.save(file, tensors | {f"base_model.model.{name}": np.ones(shape, np.float32)})
    with pytest.raises(DsparkError, match=name):
        convert(adapted, tmp_path / "out.gguf")
