"""The layer-by-layer method of making `w4` files."""

import signal
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import tiny_rivals
from harness import DSPARK, dspark, read_tensors, wait_for

from dspark.convert.conversion import convert
from dspark.convert.quantize import thorough
from dspark.convert.quantize.feedback import Covariance, token_factors
from dspark.convert.quantize.importance import Inputs
from dspark.convert.quantize.layer import Design, Layer, obstacle
from dspark.convert.quantize.pipeline import quantize
from dspark.convert.quantize.recipe import Recipe
from dspark.convert.quantize.search import search
from dspark.convert.stored import StoredModel
from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.calibration import PASSAGE_TOKENS, write_passages
from dspark.runtime.measure.divergence import Passage, compare_logits, logits_of, measure_divergence, text_passages
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server.bindings import open_llama

UNSEEN = "\n".join(f"{n} times {n} is {n * n}, 对吗?" for n in range(40))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


class Log(Reporter):
    """Keeps the notes, and is interrupted once `stop_at` layers are done."""

    def __init__(self, stop_at=None):
        self.text, self.layers, self.stop_at = "", [], stop_at

    def note(self, text):
        self.text += text

    @contextmanager
    def task(self, title, total):
        def update(done):
            if title.startswith("Quantizing"):
                self.layers.append(done)
                if done == self.stop_at:
                    raise KeyboardInterrupt

        yield update


def made(model, path, log=SILENT, writer=write_passages, **options):
    recipe = Recipe.read("w4", **options)
    quantize(model, path, recipe, lambda program: build(tools=[program]), reporter=log, write_passages=writer)
    return path


def text_of(model, passages):
    with closing(open_llama(model, vocab_only=True, n_ctx=512, n_batch=1)) as llama:
        return [llama.detokenize(tokens, special=True).decode(errors="replace") for tokens in passages]


@pytest.fixture(scope="module")
def model(tmp_path_factory, engine):
    root = tmp_path_factory.mktemp("thorough")
    tiny.write_target(root / "tiny")
    convert(root / "tiny", root / "bf16.gguf", "bf16")
    result = dspark("quantize", root / "bf16.gguf", "--type", "w4", "-o", root / "w4.gguf")
    return SimpleNamespace(file=root / "bf16.gguf", w4=root / "w4.gguf", log=result.stderr)


def correlated_inputs(rng, n_tokens, width=256):
    mixing = np.random.default_rng(1).normal(size=(width, width)) * np.geomspace(1, 0.01, width)[:, None]
    return (rng.normal(size=(n_tokens, width)) @ mixing).astype(np.float32)


@pytest.mark.parametrize("bits", [4, 6])
def test_carrying_errors_beats_the_search_alone_on_unseen_inputs(bits):
    rng = np.random.default_rng(0)
    seen, unseen = correlated_inputs(rng, 2048, 512), correlated_inputs(rng, 512, 512)
    weights = rng.normal(size=(64, 512)).astype(np.float32)
    carried, alone = (
        np.square(unseen @ (found.values() - weights).T).mean()
        for found in (
            Covariance(seen).round(weights, bits),
            search(weights, Inputs.measured(np.square(seen).mean(0), seen.mean(0)), bits),
        )
    )
    assert carried < 0.5 * alone


def test_a_fit_undoes_part_of_an_earlier_error_and_changes_nothing_without_one():
    rng = np.random.default_rng(0)
    seen, unseen = correlated_inputs(rng, 2048, 512), correlated_inputs(rng, 512, 512)
    weights = rng.normal(size=(64, 512)).astype(np.float32)
    np.testing.assert_allclose(Covariance(seen).fit(weights, seen.T @ seen @ weights.T), weights, atol=1e-3)

    earlier = (np.eye(512) + 0.01 * rng.normal(size=(512, 512))).astype(np.float32)
    fitted = Covariance(seen @ earlier).fit(weights, (seen @ earlier).T @ seen @ weights.T)
    after, before = (np.square(unseen @ earlier @ each.T - unseen @ weights.T).mean() for each in (fitted, weights))
    assert after < 0.6 * before


@pytest.mark.parametrize("odd", ["all zero", "one dead input", "twins", "constant", "one huge token"])
def test_degenerate_inputs_still_give_close_weights(odd):
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(size=(300, 256)).astype(np.float32), rng.normal(size=(8, 256)).astype(np.float32)
    place, value = {
        "all zero": (np.s_[:], 0),
        "one dead input": (np.s_[:, 3], 0),
        "twins": (np.s_[:, :128], inputs[:, 128:]),
        "constant": (np.s_[:], 5),
        "one huge token": (np.s_[0, :4], 1e5),
    }[odd]
    inputs[place] = value
    assert np.std(Covariance(inputs * token_factors(inputs)).round(weights, 4).values() - weights) < 0.2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("minicpm5-1b", {"attention_bias": True, "mlp_bias": True}),
        ("minicpm5-1b", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("qwen3", {}),
        ("granite", {}),
    ],
)
def test_the_layers_compute_what_the_engine_does(engine, tmp_path, kind, changes):
    tiny_rivals.write_target(tmp_path / "model", kind, **changes)
    convert(tmp_path / "model", tmp_path / "f32.gguf", "f32")
    stored, tokens = StoredModel(tmp_path / "f32.gguf"), np.random.default_rng(0).integers(4, 300, 60).tolist()
    assert obstacle(stored) is None
    values = {name: each.values(slice(None)).reshape(each.shape) for name, each in stored.weights.items()}
    design = Design.of(stored)

    states = values["token_embd.weight"][tokens[:-1]] * design.embedding_scale
    for index in range(stored.header.model_field("block_count")):
        layer = Layer(design, {name.removeprefix(f"blk.{index}."): each for name, each in values.items()})
        states += design.residual_scale * layer.product("attn_output", layer.attended(states))
        states += design.residual_scale * layer.product("ffn_down", layer.gated(states))
    logits = layer.product("output", layer.normed("output_norm", states))
    logits /= stored.header.model_field("logit_scale") or 1

    (expected,) = logits_of(stored.path, [Passage(tokens, 1)], SILENT, n_threads=1)
    assert max(compare_logits(logits, expected)[0]) < 1e-3


def test_it_is_the_default_and_beats_the_quick_method_on_unseen_text(model, tmp_path):
    assert "Writing text to calibrate on" in model.log
    kinds = Counter(kind for name, (kind, _) in read_tensors(model.w4).items() if name.startswith("blk."))
    assert (kinds["w4"], kinds["w6"]) == (3 * tiny.LAYERS, 4 * tiny.LAYERS)
    assert sorted(file.name for file in model.w4.parent.iterdir()) == ["bf16.gguf", "tiny", "w4.gguf"]

    unseen, quick = text_passages(model.file, UNSEEN, 500), made(model.file, tmp_path / "quick.gguf", quick=True)
    ours, theirs = (measure_divergence(path, model.file, unseen, threads=1).mean_kl for path in (model.w4, quick))
    assert ours < 0.7 * theirs


def test_an_interrupted_run_goes_on_and_gives_the_same_bytes(model, tmp_path):
    output = tmp_path / "w4.gguf"
    with pytest.raises(KeyboardInterrupt):
        made(model.file, output, Log(stop_at=2))
    assert not output.exists()

    made(model.file, output, log := Log(), writer=lambda *_: pytest.fail("the text was written again"))
    assert f"finished 2 of {tiny.LAYERS} layers" in log.text and log.layers[0] == 2
    assert output.read_bytes() == model.w4.read_bytes()
    assert list(tmp_path.iterdir()) == [output]


def test_a_killed_run_goes_on(model, tmp_path):
    arguments = ["quantize", model.file, "--type", "w4", "-o", tmp_path / "w4.gguf"]
    with subprocess.Popen([*DSPARK, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: list(tmp_path.glob(".*/*/passages.json")) or process.poll() is not None)
        process.send_signal(signal.SIGKILL)
    assert "Writing text" not in dspark(*arguments).stderr
    assert (tmp_path / "w4.gguf").read_bytes() == model.w4.read_bytes()


def test_another_model_or_text_does_not_go_on_from_it(model, tmp_path):
    tiny.write_target(tmp_path / "other", rms_norm_eps=1e-2)
    (tmp_path / "text.txt").write_text(UNSEEN, encoding="utf-8")
    for source, options in (
        (model.file, {}),
        (model.file, {"calibrate": tmp_path / "text.txt"}),
        (tmp_path / "other", {}),
    ):
        with pytest.raises(KeyboardInterrupt):
            made(source, tmp_path / "w4.gguf", log := Log(stop_at=1), lambda *_: [[4, 5, 6, 7]], **options)
        assert log.layers == [0, 1]
        assert len(list(tmp_path.glob(".*/kept-*"))) == 1


def test_the_text_has_chats_tools_and_chinese(model):
    passages = write_passages(model.w4, 64 * PASSAGE_TOKENS, None, SILENT)
    assert abs(sum(map(len, passages)) / (64 * PASSAGE_TOKENS) - 1) < 0.5
    texts = text_of(model.file, passages)
    assert 0.3 < sum("<|im_start|>user" in text for text in texts) / len(texts) < 0.9
    assert any('"parameters"' in text for text in texts) and any("的" in text for text in texts)


def test_a_long_text_of_the_user_is_sampled_from_end_to_end(model):
    lines = "".join(f"<{number}>\n" for number in range(40_000))
    texts = text_of(model.file, write_passages(model.w4, 4 * PASSAGE_TOKENS, lines, SILENT))
    starts = [int(text.split(">\n<")[2]) for text in texts]
    assert len(starts) == 4 and starts[0] < 100 and starts[-1] > 25_000 and min(np.diff(starts)) > 5_000


def test_a_template_that_refuses_a_turn_does_not_stop_it(engine, tmp_path):
    tiny.write_target(tmp_path / "model")
    refusing = "{% if 'tool' in messages[0].content %}{{ raise_exception('No tools') }}{% endif %}" + tiny.TEMPLATE
    (tmp_path / "model/chat_template.jinja").write_text(refusing, encoding="utf-8")
    convert(tmp_path / "model", tmp_path / "bf16.gguf", "bf16")
    texts = text_of(tmp_path / "bf16.gguf", write_passages(tmp_path / "bf16.gguf", 16 * PASSAGE_TOKENS, None, SILENT))
    assert not any('"parameters"' in text for text in texts) and any("<|im_start|>user" in text for text in texts)


def test_other_models_get_the_quick_method_and_are_told_why(engine, tmp_path):
    tiny_rivals.write_target(tmp_path / "lfm2", "lfm2")
    tiny.write_target(tmp_path / "short", max_position_embeddings=512)
    for name, reason in (("lfm2", "its architecture is lfm2"), ("short", "its context is shorter")):
        made(tmp_path / name, tmp_path / "w4.gguf", log := Log(), writer=None)
        assert f"{name} gets the quick method, because {reason}" in log.text


def test_a_failure_names_the_quick_method_and_leaves_nothing(model, tmp_path, monkeypatch):
    def failing(*_):
        raise DsparkError("The engine broke off its reply.", "Run the command again.")

    with pytest.raises(DsparkError, match=r"(?s)could not write text.*broke off.*--quick"):
        made(model.file, tmp_path / "w4.gguf", writer=failing)
    monkeypatch.setattr(thorough, "obtainable_memory", lambda: 1_000_000)
    with pytest.raises(DsparkError, match=r"(?s)of memory, but 1.0 MB is free.*--quick"):
        made(model.file, tmp_path / "w4.gguf")
    assert not list(tmp_path.iterdir())
