"""What conversion writes."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tiny
from harness import dspark, read_tensors

from dspark.convert import writer
from dspark.convert.conversion import convert
from dspark.runtime.modelfile.header import read_header

NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
NAMES |= {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}


def converted(folder, *arguments, **options):
    convert(folder, folder.parent / "out.gguf", *arguments, **options)
    return folder.parent / "out.gguf"


def projections(plain):
    """By GGUF name, with the query and key rows in GGUF's order."""
    for name, weights in plain.items():
        if name.endswith("_proj.weight"):
            _, _, layer, _, part, _ = name.split(".")
            if part in ("q_proj", "k_proj"):
                order = [head + i + half for head in range(0, len(weights), 128) for i in range(64) for half in (0, 64)]
                weights = weights[order]
            yield f"blk.{layer}.{NAMES[part]}.weight", weights


@pytest.mark.parametrize(
    ("file_type", "group", "stored_as"),
    [("w4", 128, "w4"), ("w4", 256, "w4"), ("w4", 64, "q5_0"), ("exact", 128, "q5_0"), ("portable", 64, "q5_0")],
)
def test_awq_weights_are_held_exactly(tmp_path, monkeypatch, file_type, group, stored_as):
    monkeypatch.setattr(writer, "CHUNK_VALUES", 1)  # several chunks per tensor, as at full size
    _, plain = tiny.write_awq(tmp_path / "awq", group)
    tensors = read_tensors(converted(tmp_path / "awq", file_type))
    expected = dict(projections(plain))
    assert len(expected) == 7 * tiny.LAYERS
    for name, weights in expected.items():
        assert tensors[name][0] == stored_as
        assert np.array_equal(tensors[name][1], weights), name


def test_only_the_tensors_that_do_not_fit_fall_back(tmp_path):
    tiny.write_awq(tmp_path / "awq", intermediate_size=384)
    result = dspark("convert", tmp_path / "awq", "-o", tmp_path / "out.gguf")
    types = {name: kind for name, (kind, _) in read_tensors(tmp_path / "out.gguf").items()}
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"]) == ("q5_0", "w4")
    assert "3 tensors are stored as Q5_0" in result.stderr
    assert result.stdout == f"{tmp_path / 'out.gguf'}\n"


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gemm", "meta": {"quantizer": ["gptqmodel"]}},
        {"quant_method": "AWQ", "bits": 4, "format": "GEMM", "group_size": 128},
        None,
    ],
)
def test_awq_is_recognised_whatever_its_label(tmp_path, declared):
    tiny.write_awq(tmp_path / "awq")
    expected = converted(tmp_path / "awq").read_bytes()
    tiny.edit_json(tmp_path / "awq/config.json", quantization_config=declared)
    assert converted(tmp_path / "awq").read_bytes() == expected


@pytest.mark.parametrize(("file_type", "tolerance"), [("bf16", 0), ("f32", 0), ("f16", 1e-7), ("q8_0", 2e-3)])
def test_plain_types(tmp_path, file_type, tolerance):
    plain = tiny.write_target(tmp_path / "target")
    tensors = read_tensors(converted(tmp_path / "target", file_type))
    for name, weights in [*projections(plain), ("output.weight", plain["lm_head.weight"])]:
        assert tensors[name][0] == file_type
        np.testing.assert_allclose(tensors[name][1], weights, rtol=0, atol=tolerance)
    assert tensors["output_norm.weight"][0] == "f32"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("head", "embedding_type", "head_type"), [(None, "q8_0", "w6"), ("bf16", "bf16", "bf16")])
def test_head_types(tmp_path, tied, head, embedding_type, head_type):
    _, plain = tiny.write_awq(tmp_path / "awq", tie_word_embeddings=tied)
    tensors = read_tensors(converted(tmp_path / "awq", head=head))
    kind, values = tensors.get("output.weight", tensors["token_embd.weight"])
    assert (tensors["token_embd.weight"][0], kind) == (embedding_type, head_type)
    source = plain["model.embed_tokens.weight" if tied else "lm_head.weight"]
    np.testing.assert_allclose(values, source, rtol=0, atol=0 if head else 0.006)


@pytest.mark.parametrize(("count", "has_index"), [(1, True), (3, True), (3, False)])
def test_shards_give_the_same_bytes(tmp_path, count, has_index):
    tensors = tiny.write_target(tmp_path / "target")
    expected = converted(tmp_path / "target").read_bytes()
    tiny.shard(tmp_path / "target", tensors, count)
    if not has_index:
        (tmp_path / "target/model.safetensors.index.json").unlink()
    assert converted(tmp_path / "target").read_bytes() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_bytes(tmp_path, encoding):
    tiny.write_target(tmp_path / "target")
    expected = converted(tmp_path / "target").read_bytes()
    for file in [*(tmp_path / "target").glob("*.json"), tmp_path / "target/chat_template.jinja"]:
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert converted(tmp_path / "target").read_bytes() == expected


def test_metadata(small):
    fields = read_header(small.target).fields
    assert (fields["dspark.format_version"], fields["dspark.source"], fields["dspark.type"]) == (1, "awq", "w4")
    assert fields["llama.rope.freq_base"] == 5e6
    assert fields["tokenizer.ggml.pre"] == "minicpm5"
    assert fields["tokenizer.chat_template"] == tiny.TEMPLATE
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (1, tiny.IM_END)
    types = [gguf.TokenType(kind).name for kind in fields["tokenizer.ggml.token_type"]]
    assert [types[i] for i in (0, 2, 50, tiny.IM_END, -1)] == ["CONTROL", "USER_DEFINED", "NORMAL", "CONTROL", "UNUSED"]


def test_draft_metadata(small):
    fields = read_header(small.draft).fields
    assert fields["dflash.target_layers"] == [tap + 1 for tap in tiny.TAPS]
    assert fields["dflash.rope.freq_base"] == 5e6
    assert fields["tokenizer.ggml.mask_token_id"] == tiny.MASK
    assert fields["tokenizer.ggml.token_type"][tiny.MASK] == gguf.TokenType.NORMAL


def test_a_draft_converts_against_a_gguf_target(small, tmp_path):
    dspark("convert", small.dspark, "--target", small.target, "-o", tmp_path / "draft.gguf")
    assert read_header(tmp_path / "draft.gguf").fields == read_header(small.draft).fields
    kind, head = read_tensors(tmp_path / "draft.gguf")["output.weight"]
    assert kind == "w4"
    assert np.corrcoef(head.ravel(), small.weights["lm_head.weight"].ravel())[0, 1] > 0.99


def test_a_missing_template_is_named(tmp_path):
    tiny.write_target(tmp_path / "target")
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / "target" / name).unlink()
    warnings = dspark("convert", tmp_path / "target").stderr
    assert "has no tokenizer_config.json" in warnings
    assert "has no chat template" in warnings


def test_the_store_follows_changes_to_a_folder(tmp_path):
    tiny.write_target(tmp_path / "target")
    first, again = dspark("convert", tmp_path / "target"), dspark("convert", tmp_path / "target")
    assert (again.stdout, again.stderr) == (first.stdout, "")
    tiny.edit_json(tmp_path / "target/config.json", rope_theta=1234)
    assert dspark("convert", tmp_path / "target").stdout != first.stdout


def test_conversion_needs_no_pytorch(small, tmp_path):
    script = "import sys, json, pathlib; from dspark.convert.conversion import convert; "
    script += "convert(*map(pathlib.Path, sys.argv[1:])); print(json.dumps(list(sys.modules)))"
    modules = subprocess.check_output([sys.executable, "-P", "-c", script, small.awq, tmp_path / "out.gguf"])
    assert not {"torch", "transformers"} & set(json.loads(modules))
