"""The rivals' architectures, tokenizers and drafts, against transformers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import draft_reference
import numpy as np
import pytest
import tiny
import tiny_rivals
import torch
from draft_log import drafted_rounds
from harness import read_tensors
from tiny_rivals import CL100K, LFM_WORDS, TAPS, TEXTS
from tokenizers import Tokenizer

from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.draft_match import check_files_match
from dspark.runtime.modelfile.header import read_header

PROMPT = [0, *range(40, 240, 3)]
SAMPLED = {"temperature": 2, "ignore_eos": True, "n_probs": 1}
"""Hot enough that the shared noise gets a random draft's tokens accepted about half the time."""


def log_probabilities(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize("kind", tiny_rivals.CONFIGS)
def test_logits_match_transformers(serve, tmp_path, kind):
    expected = log_probabilities(tiny_rivals.write_target(tmp_path / "target", kind), PROMPT)[-1]
    assert expected.std() > 0.4
    for file_type, tolerance in (("f32", 0.01), (None, 0.3)):
        convert(tmp_path / "target", tmp_path / "out.gguf", file_type)
        with serve(tmp_path / "out.gguf", threads=1) as server:
            np.testing.assert_allclose(server.log_probabilities(PROMPT, tiny.VOCAB), expected, rtol=0, atol=tolerance)
    assert read_tensors(tmp_path / "out.gguf")["blk.0.ffn_up.weight"][0] == "q8_0"


@pytest.mark.parametrize(
    ("name", "splitting"),
    [
        ("qwen2", (tiny.WORDS.replace(r"\p{N}+", r"\p{N}"),)),
        ("dbrx", (CL100K, "Removed")),
        ("llama-bpe", (CL100K, "Removed", True)),
        ("gpt-2", (None,)),
        ("lfm2", (LFM_WORDS, "Isolated", True)),
        ("dbrx", (LFM_WORDS,)),
    ],
)
def test_text_is_split_as_by_tokenizers(serve, tmp_path, name, splitting):
    tiny.write_target(tmp_path / "target", num_hidden_layers=1)
    tiny_rivals.split_with(tmp_path / "target", *splitting)
    # Without its merge, " the" is one token only to a tokenizer that takes whole words.
    path = tmp_path / "target/tokenizer.json"
    model = json.loads(path.read_bytes())["model"]
    tiny.edit_json(path, model=model | {"merges": [merge for merge in model["merges"] if merge != ["Ġt", "he"]]})

    convert(tmp_path / "target", tmp_path / "out.gguf")
    assert read_header(tmp_path / "out.gguf").fields["tokenizer.ggml.pre"] == name
    with serve(tmp_path / "out.gguf", threads=1) as server:
        for text in [*TEXTS, "I'LL see the  \r\n\n  end's 1234 \n \n"]:
            expected = Tokenizer.from_file(str(path)).encode(text).ids
            assert server.call("/tokenize", {"content": text})["tokens"] == expected


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen3", {"use_sliding_window": True}, "`use_sliding_window`"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "scales positions with yarn"),
        ("qwen3", {"architectures": ["LlamaForCausalLM"]}, "no place for: .*q_norm"),
        ("granite", {"logits_scaling": 0}, "`logits_scaling` .* a positive number"),
        ("lfm2", {"layer_types": ["conv"] * 4}, "`layer_types` .* each of the 5 layers"),
        ("lfm2", {"layer_types": ["conv"] * 4 + ["sliding_attention"]}, "`layer_types`"),
        ("lfm2", {"layer_types": ["conv"] * 5}, "lacks the tensors model.layers.2.conv"),
        ("lfm2", {"conv_L_cache": 4}, r"conv.conv.weight .* implies \[256, 1, 4\]"),
        ("lfm2", {"block_auto_adjust_ff_dim": "no"}, "true or false"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, kind, changes, message):
    tiny_rivals.write_target(tmp_path / "target", kind)
    tiny.edit_json(tmp_path / "target/config.json", **changes)
    with pytest.raises(DsparkError, match=message):
        convert(tmp_path / "target", tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {"attention_bias": True}), ("lfm2", {"conv_bias": True})])
def test_biases_that_the_engine_would_not_load_are_refused(tmp_path, kind, changes):
    tiny_rivals.write_target(tmp_path / "target", kind, **changes)
    with pytest.raises(DsparkError, match=r"no place for: .*\.bias"):
        convert(tmp_path / "target", tmp_path / "out.gguf")


@pytest.fixture(scope="module", params=["qwen3", "lfm2"])
def pair(request, tmp_path_factory):
    """A target and its draft: `usual` in the default types, `exact` in F32."""
    kind, root = request.param, tmp_path_factory.mktemp(request.param)
    model = tiny_rivals.write_target(root / "target", kind)
    weights = tiny_rivals.write_draft(root / "draft", kind, model)
    files = {}
    for label, file_type in (("usual", None), ("exact", "f32")):
        target, draft = files[label] = root / f"{label}.gguf", root / f"{label}-draft.gguf"
        convert(root / "target", target, file_type)
        convert(root / "draft", draft, file_type, target=root / "target")
    return SimpleNamespace(kind=kind, root=root, model=model, draft_weights=weights, **files)


def test_the_draft_fits_its_target_alone(pair, small, tmp_path):
    target, draft = pair.usual
    header = read_header(draft)
    check_files_match(draft, header, target, read_header(target))
    assert header.fields["dflash.block_size"] == {"qwen3": 7, "lfm2": 9}[pair.kind]
    assert "token_embd.weight" not in header.tensors
    with pytest.raises(DsparkError, match="layer count 5, not 3"):
        check_files_match(draft, header, small.target, read_header(small.target))

    convert(pair.root / "draft", tmp_path / "draft.gguf", target=target)
    assert read_header(tmp_path / "draft.gguf").fields == header.fields


def test_a_draft_that_would_abort_the_engine_is_refused(pair, tmp_path):
    tiny.write_draft(tmp_path / "draft", num_target_layers=5, target_layer_ids=[1, 4])
    for target in (pair.root / "target", pair.usual[0]):
        with pytest.raises(DsparkError, match=f"the last layer's output, .* for {pair.kind}"):
            convert(tmp_path / "draft", tmp_path / "draft.gguf", target=target)


def rotate_neighbours(x, positions):
    angles = positions[:, None, None] * 1e7 ** -(np.arange(32) / 32)
    return ((x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)).view(np.float64)


def test_drafts_match_an_independent_forward_pass(serve, pair, monkeypatch):
    def features(_, tokens):
        states = pair.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return np.concatenate([states[tap + 1][0] for tap in TAPS], axis=1)

    monkeypatch.setattr(draft_reference, "target_features", features)
    if pair.kind == "lfm2":
        monkeypatch.setattr(draft_reference, "HEAD", 64)
        monkeypatch.setattr(draft_reference, "BLOCK", 9)
        monkeypatch.setattr(draft_reference, "rotate", rotate_neighbours)

    with serve(*pair.exact, "--verbose", draft_length="7", threads=1) as server:
        reply = server.complete(PROMPT, 16, grammar="root ::= [ -~]{200}")  # --verbose fails on broken UTF-8
        rounds = drafted_rounds(server, reply)
    tokenizer = Tokenizer.from_file(str(pair.root / "target/tokenizer.json"))
    texts = [tokenizer.decode([token], skip_special_tokens=False) for token in range(tiny.VOCAB)]
    banned = [token for token, text in enumerate(texts) if not re.fullmatch("[ -~]+", text)]
    banned += [token for token, text in enumerate(texts) if text in ("</s>", "<|im_end|>")]  # they end a reply
    assert len(rounds) >= 5
    tokens, weights = PROMPT + reply["tokens"], {name: w.numpy() for name, w in pair.model.state_dict().items()}
    for position, drafted in rounds.items():
        expected = draft_reference.propose(weights, pair.draft_weights, tokens[:position], banned=banned)
        np.testing.assert_allclose(drafted, expected[:7], atol=0.02)


def answer(reply):
    return [(token["id"], token["logprob"]) for token in reply["completion_probabilities"]]


def is_partly_accepted(reply):
    return 0 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]


def test_the_answer_is_the_same_with_the_draft(serve, pair):
    def replies(server):
        # The second goes on from the first, in a slot whose last round may have been cut short.
        first = server.complete(PROMPT, 60, **SAMPLED)
        return first, server.complete([*PROMPT, *first["tokens"], 7], 40, **SAMPLED), server.complete(PROMPT, 30)

    with serve(pair.usual[0], threads=1) as server:
        plain = replies(server)
    for length, flags in (("2", ()), ("7", ()), ("auto", ("--spec-draft-n-max", 9))):
        with serve(*pair.usual, *flags, draft_length=length, threads=1) as server:
            drafted = replies(server)
        assert [reply["tokens"] for reply in drafted] == [reply["tokens"] for reply in plain]
        assert list(map(answer, drafted[:2])) == list(map(answer, plain[:2]))
        assert is_partly_accepted(drafted[0]) or (length == "auto" and drafted[0]["timings"]["draft_n"] > 0)


def test_rejected_tokens_leave_no_trace(serve, pair):
    """transformers sees only the kept tokens. In LFM2, a rejected one would linger in the convolutions' state."""
    prompts = [PROMPT, PROMPT[:9], PROMPT[::2]]
    with serve(*pair.exact, draft_length="7", parallel=3, threads=1) as server, ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt: server.complete(prompt, 80, **SAMPLED), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert is_partly_accepted(reply)
        rows = log_probabilities(pair.model, prompt + reply["tokens"][:-1])[len(prompt) - 1 :]
        expected = ((token, row[token]) for token, row in zip(reply["tokens"], rows, strict=True))
        # The server lists no token that ends inside a character, so its list is a part of ours, in order.
        assert len(answer(reply)) > 30
        for token, value in answer(reply):
            assert (token, pytest.approx(value, abs=0.02)) in expected
