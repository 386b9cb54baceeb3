"""Conversion refuses with the cause, and leaves the output folder as it was."""

import json
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from harness import DSPARK, refusal, wait_for

from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError

EARLIER = b"GGUF, from an earlier run"
Q_PROJ = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def output(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.gguf").write_bytes(EARLIER)
    yield tmp_path / "out/model.gguf"
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == {"model.gguf": EARLIER}


def config(**changes):
    return lambda folder, tensors: tiny.edit_json(folder / "config.json", **changes)


def tokenizer(**changes):
    return lambda folder, tensors: tiny.edit_json(folder / "tokenizer.json", **changes)


def content(name, data):
    return lambda folder, tensors: (folder / name).write_bytes(data)


def without(name):
    return lambda folder, tensors: (folder / name).unlink()


def with_tensors(changes):
    return lambda folder, tensors: tiny.save(folder / "model.safetensors", tensors | changes)


def truncate(folder, tensors):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1000])


def lose_shard(folder, tensors):
    tiny.shard(folder, tensors, 2)
    (folder / "model-00001-of-00002.safetensors").unlink()


def lose_shard_and_index(folder, tensors):
    lose_shard(folder, tensors)
    (folder / "model.safetensors.index.json").unlink()


def one_nan(shape):
    values = np.ones(shape, np.float32)
    values.flat[-1] = np.nan
    return values


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
GPTQ = {f"{Q_PROJ}.qweight": np.zeros((32, 512), np.uint32)}
FAULTS = {
    "lfs pointer": (content("model.safetensors", LFS), "model.safetensors is a Git LFS pointer"),
    "lfs tokenizer": (content("tokenizer.json", LFS), "git lfs pull"),
    "truncated": (truncate, "model.safetensors is truncated"),
    "empty weights": (content("model.safetensors", b""), "model.safetensors is truncated"),
    "no weights": (without("model.safetensors"), "no .safetensors file"),
    "no config": (without("config.json"), "has no config.json"),
    "no tokenizer": (without("tokenizer.json"), "has no tokenizer.json"),
    "broken config": (content("config.json", b'{"a": 1,}'), "config.json is not valid JSON"),
    "lost shard": (lose_shard, "lacks model-00001-of-00002.safetensors"),
    "lost shard and index": (lose_shard_and_index, "lacks the tensors model.layers.1."),
    "3 bits": (config(quantization_config={"quant_method": "awq", "bits": 3}), "declares 3-bit"),
    "gemv": (config(quantization_config={"version": "GEMV"}), "packed as gemv"),
    "wrong group": (config(quantization_config={"group_size": 64}), "declares groups of 64"),
    "true gptq": (with_tensors(GPTQ), "packed as GPTQ"),
    "nan head": (with_tensors({"lm_head.weight": tiny.bf16(one_nan((320, 256)))}), "lm_head.weight .* holds NaN"),
    "nan scale": (with_tensors({f"{Q_PROJ}.scales": one_nan((2, 512)).astype(np.float16)}), "scales .* holds NaN"),
    "inexact scale": (with_tensors({f"{Q_PROJ}.scales": np.full((2, 512), 0.1, np.float32)}), "do not fit F16"),
    "huge head": (with_tensors({"lm_head.weight": tiny.bf16(np.full((320, 256), 1e9))}), "too large for w6"),
    "8-bit head": (with_tensors({"lm_head.weight": np.zeros((320, 256), np.int8)}), "stored as I8"),
    "extra tensor": (with_tensors({"model.layers.0.self_attn.q_norm.weight": np.ones(8, np.float32)}), "q_norm"),
    "too few layers": (config(num_hidden_layers=2), "no place for: model.layers.2"),
    "wrong width": (config(hidden_size=512), r"has the shape \[320, 256\]"),
    "text for a number": (config(hidden_size="256"), "`hidden_size` .* must be a whole number"),
    "no heads": (config(num_attention_heads=0), "`num_attention_heads`"),
    "other architecture": (config(architectures=["MambaForCausalLM"]), "holds a MambaForCausalLM"),
    "other rope": (config(rope_scaling={"rope_type": "longrope"}), "longrope"),
    "end token out of range": (config(eos_token_id=[1, 999]), "`eos_token_id`"),
    "unknown pre-tokenizer": (
        tokenizer(pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True}),
        "unknown pre-tokenizer",
    ),
    "sentencepiece": (tokenizer(pre_tokenizer={"type": "Metaspace"}), "unknown pre-tokenizer"),
    "malformed tokenizer": (tokenizer(model=[]), "malformed"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint(tmp_path, output, fault):
    damage, message = FAULTS[fault]
    damage(tmp_path / "awq", tiny.write_awq(tmp_path / "awq")[0])
    with pytest.raises(DsparkError, match=message) as caught:
        convert(tmp_path / "awq", output)
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"hidden_size": 512}, "hidden size 512, not 256"),
        ({"vocab_size": 352}, "vocabulary size 352, not 320"),
        ({"num_target_layers": 42}, "layer count 42, not 3"),
        ({"num_target_layers": None, "target_layer_ids": [1, 3]}, "a layer 3"),
    ],
)
def test_a_draft_for_another_target(small, tmp_path, output, changes, difference):
    tiny.write_draft(tmp_path / "other", **changes)
    message = refusal("convert", tmp_path / "other", "--target", small.awq, "-o", output)
    assert f"{tmp_path / 'other'} was not made for {small.awq}" in message
    assert difference in message


def test_wrong_arguments(small, tmp_path, output):
    tiny.write_target(tmp_path / "plain")
    for arguments, message in [
        ([small.dspark], "--target"),
        ([small.awq, "--target", small.awq], "is for drafts"),
        ([tmp_path / "plain", "--type", "w4"], "is not one"),
        ([small.awq, "--type", "q9"], "Use one of: w4, portable"),
        ([small.awq, "--type", "portable", "--head", "w6"], "stock llama.cpp"),
        ([small.target], "takes a checkpoint folder"),
        ([tmp_path / "absent"], "no such file or folder"),
        (["minicpm5"], "Did you mean minicpm5-2b?"),
    ]:
        assert message in refusal("convert", *arguments, "-o", output)


def test_only_a_gguf_file_is_replaced(tmp_path):
    tiny.write_target(tmp_path / "target")
    before = (tmp_path / "target/config.json").read_bytes()
    assert "is not a GGUF file" in refusal("convert", tmp_path / "target", "-o", tmp_path / "target/config.json")
    assert "is a folder" in refusal("convert", tmp_path / "target", "-o", tmp_path)
    assert json.loads((tmp_path / "target/config.json").read_bytes()) == json.loads(before)


def test_too_little_space(small, output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(DsparkError, match=rf"needs 1\.\d MB, but {output.parent} has 50.0 kB free"):
        convert(small.awq, output)


def test_the_disk_fills_while_writing(small, output):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    message = refusal("convert", small.awq, "-o", output, preexec_fn=limit)
    assert f"Cannot write {output}" in message
    assert "Free some space" in message


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption(smol, output, stop):
    with subprocess.Popen([*DSPARK, "convert", smol, "-o", output], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(list(output.parent.iterdir())) > 1)
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + stop
