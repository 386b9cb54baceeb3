"""Our files and engine against transformers, llama.cpp's converter and stock llama.cpp."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from harness import read_tensors
from tiny_rivals import TEXTS
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from dspark.convert.conversion import convert
from dspark.runtime import paths
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.demo import unpack_draft

PROMPT = [0, *range(40, 240, 3)]


def test_token_ids_match_transformers(serve, smol, demo):
    # AutoTokenizer swaps the file's pre-tokenizer for GPT-2's, which splits spaces before digits otherwise.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(smol)
    with serve(demo.target) as server:
        for text in TEXTS:
            assert (
                server.call("/tokenize", {"content": text, "add_special": True})["tokens"] == tokenizer(text).input_ids
            )


def test_minicpm5_splitting_matches_tokenizers(serve, small):
    tokenizer = Tokenizer.from_file(str(small.awq / "tokenizer.json"))
    with serve(small.target) as server:
        for text in TEXTS:
            assert server.call("/tokenize", {"content": text})["tokens"] == tokenizer.encode(text).ids


def test_a_chat_has_one_bos_and_both_end_tokens_stop_it(serve, small):
    with serve(small.target) as server:
        rendered = "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        expected = Tokenizer.from_file(str(small.awq / "tokenizer.json")).encode(rendered).ids
        for end in (1, tiny.IM_END):
            reply = server.chat("Hi", 8, logit_bias={end: 100})
            assert reply["choices"][0]["finish_reason"] == "stop"
            assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(expected), 1)


def test_the_greedy_reply_in_bf16_matches_transformers(serve, smol, tmp_path):
    question = "What is the capital of France? Say a little about it."
    tokenizer, model = (
        AutoTokenizer.from_pretrained(smol),
        AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32),
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs.input_ids.shape[1] :]

    convert(smol, tmp_path / "bf16.gguf", "bf16")
    with serve(tmp_path / "bf16.gguf") as server:
        reply = server.chat(question, 40)["choices"][0]["message"]["content"]
    assert reply == tokenizer.decode(expected, skip_special_tokens=True)
    assert "Paris" in reply


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("file_type", "head", "changes", "tolerance"),
    [
        ("w4", None, {}, 0.12),
        ("w4", "w6", {"tie_word_embeddings": True}, 0.25),
        ("exact", None, {}, 0.08),
        ("portable", None, {}, 0.15),
        ("f32", None, {"attention_bias": True}, 0.01),
        ("f32", None, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, 0.01),
        ("f32", None, {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}, 0.01),
    ],
)
def test_logits_match_transformers(serve, tmp_path, file_type, head, changes, tolerance):
    stored, plain = tiny.write_awq(tmp_path / "awq", **changes)
    if changes.get("attention_bias"):
        biases = tiny.random_tensors({n[:-6] + "bias": w.shape[:1] for n, w in plain.items() if "self_attn" in n}, 3)
        tiny.save(tmp_path / "awq/model.safetensors", stored | biases)
        plain |= biases
    convert(tmp_path / "awq", tmp_path / "out.gguf", file_type, head)

    tiny.write_target(tmp_path / "plain", **changes)
    tiny.save(tmp_path / "plain/model.safetensors", plain)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float32)(
            torch.tensor([PROMPT])
        ).logits
    with serve(tmp_path / "out.gguf", threads=2) as server:
        actual = server.log_probabilities(PROMPT, tiny.VOCAB)
    np.testing.assert_allclose(actual, logits[0, -1].log_softmax(-1), rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", ["target", "draft"])
def test_bf16_files_equal_those_of_the_stock_converter(upstream, smol, tmp_path, kind):
    folder, target = (smol, None) if kind == "target" else (tmp_path, smol)
    if target:
        unpack_draft(paths.DEMO_DRAFT, tmp_path)
    command = [sys.executable, upstream / "convert_hf_to_gguf.py", folder, "--outtype", "bf16"]
    command += ["--outfile", tmp_path / "stock.gguf", *(["--target-model-dir", target] if target else [])]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    convert(folder, tmp_path / "ours.gguf", "bf16", target=target)

    ours, stock = read_tensors(tmp_path / "ours.gguf"), read_tensors(tmp_path / "stock.gguf")
    assert ours.keys() == stock.keys()
    for name, (stock_type, values) in stock.items():
        assert ours[name][0] == stock_type, name
        assert np.array_equal(ours[name][1], values), name

    ours, stock = read_header(tmp_path / "ours.gguf").fields, read_header(tmp_path / "stock.gguf").fields
    differing = {key for key in stock if not key.startswith("general.") and ours.get(key) != stock[key]}
    assert differing <= {"tokenizer.ggml.add_space_prefix"}  # unused with BPE


def run_stock(program, model):
    return subprocess.run(
        [program, "-m", model, "-n", "4", "the"], capture_output=True, text=True, errors="replace", check=False
    )


@pytest.mark.parametrize("file_type", ["bf16", "f16", "q8_0", "portable", "exact"])
def test_stock_runs_our_stock_types(stock_simple, small, tmp_path, file_type):
    convert(small.awq, tmp_path / "out.gguf", file_type)
    result = run_stock(stock_simple, tmp_path / "out.gguf")
    assert result.returncode == 0, result.stderr[-2000:]
    assert "decoded 4 tokens" in result.stderr


def test_stock_refuses_w4_cleanly(stock_simple, small):
    result = run_stock(stock_simple, small.target)
    assert result.returncode == 1
    assert "invalid ggml type 88" in result.stderr
