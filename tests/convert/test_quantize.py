import resource
import shutil
import signal
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest
import tiny
import tiny_rivals
from harness import DSPARK, ROOT, dspark, read_tensors, refusal, wait_for

from dspark.convert.conversion import convert
from dspark.convert.encodings import F32
from dspark.convert.quantize.balance import balance_layers
from dspark.convert.quantize.importance import Inputs, read_importance
from dspark.convert.quantize.pipeline import quantize
from dspark.convert.quantize.recipe import TYPES, Recipe
from dspark.convert.quantize.w4 import SearchedWeights
from dspark.convert.stored import StoredModel
from dspark.convert.writer import PlannedTensor, write_gguf
from dspark.runtime.engine.build import build, program_path
from dspark.runtime.engine.programs import quantized_size
from dspark.runtime.errors import DsparkError
from dspark.runtime.measure.divergence import Passage, measure_divergence, text_passages
from dspark.runtime.modelfile.header import FORMAT_VERSION, read_header, read_stored_fields
from dspark.runtime.progress import SILENT

EARLIER = b"GGUF, from an earlier run"
CLOSE = 0.2
"""In nats. Rounding moves these random models by 0.03 to 0.14."""
PASSAGES = [Passage(np.random.default_rng(0).integers(4, 300, 96).tolist(), 1)]


def squares(start, stop):
    return "\n".join(f"{n} times {n} is {n * n}, 对吗?" for n in range(start, stop))


TEXT = squares(0, 24)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, engine):
    """A tiny BF16 target, a text, and the importance matrix that llama-imatrix makes of them in each format."""
    root = tmp_path_factory.mktemp("plain")
    tensors = tiny.write_target(root / "tiny")
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("layernorm.weight")]:
        tensors[name] = tiny.bf16(rng.lognormal(-1, 1, tiny.WIDTH))  # as in a trained model, a few inputs dominate
    tiny.save(root / "tiny/model.safetensors", tensors)
    convert(root / "tiny", root / "bf16.gguf", "bf16")
    (root / "text.txt").write_text(TEXT, encoding="utf-8")
    for arguments in (
        "-m bf16.gguf -f text.txt -c 256 -b 256 -t 1 --process-output -o imatrix.gguf",
        "-m bf16.gguf --in-file imatrix.gguf --output-format dat -o imatrix.dat",
        "-m bf16.gguf --in-file imatrix.dat -o converted.gguf",
    ):
        command = [program_path(engine, "llama-imatrix"), *arguments.split()]
        subprocess.run(command, cwd=root, check=True, capture_output=True)
    names = {"folder": "tiny", "file": "bf16.gguf", "text": "text.txt", "imatrix": "imatrix.gguf"}
    names |= {"dat": "imatrix.dat", "converted": "converted.gguf"}
    return SimpleNamespace(**{key: root / name for key, name in names.items()})


@pytest.fixture
def output(tmp_path):
    """A failure must leave its folder as it was."""
    (tmp_path / "out").mkdir()
    (tmp_path / "out/model.gguf").write_bytes(EARLIER)
    yield tmp_path / "out/model.gguf"
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["model.gguf"]
    assert (tmp_path / "out/model.gguf").read_bytes() == EARLIER


def made(model, path, file_type="w4", target=None, **options):
    """For w4, by the quick method. test_thorough.py has the other."""
    recipe = Recipe.read(file_type, quick=file_type == "w4", **options)
    quantize(model, path, recipe, lambda program: build(tools=[program]), target)
    return path


def types(path):
    return {name: kind for name, (kind, _) in read_tensors(path).items()}


def divergence(model, reference, passages=PASSAGES):
    return measure_divergence(model, reference, passages, threads=1).mean_kl


def write_foreign(path, architecture, tensors, **fields):
    """A file as another converter would write it."""
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_custom_alignment(64)
        writer.add_block_count(1)
        writer.add_token_list([b"\xff\xfe", b"a"])
        writer.add_key_value("small.numbers", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8)
        writer.add_int64("large.number", -(2**40))
        for key, value in fields.items():
            writer.add_uint16(key, value)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def write_imatrix(path, mean_squares):
    """One without the inputs' means, as earlier versions of llama-imatrix wrote it."""
    tensors = {f"{name}.in_sum2": np.float32(values) for name, values in mean_squares.items()}
    write_foreign(path, "imatrix", tensors | {f"{name}.counts": np.ones(1, np.float32) for name in mean_squares})
    return path


def test_w4_is_stored_once_and_runs(plain, home, tmp_path):
    first = dspark("quantize", plain.folder, "--type", "W4", "--quick")
    path = Path(first.stdout.strip())
    assert list((home / "models").iterdir()) == [path]
    assert path.name.startswith("tiny-w4-")
    assert "Calibrating on dspark's built-in text" in first.stderr
    assert "Warning" not in first.stderr

    fields, kinds = read_header(path, brief=True).fields, types(path)
    assert (fields["dspark.type"], fields["dspark.source"], fields["general.file_type"]) == ("w4", "tiny", 88)
    assert fields["dspark.format_version"] == FORMAT_VERSION
    assert (kinds["token_embd.weight"], kinds["output.weight"], kinds["blk.0.attn_v.weight"]) == ("q8_0", "w6", "w6")
    assert Counter(kinds.values())["w4"] == 6 * tiny.LAYERS
    assert divergence(path, plain.file) < CLOSE

    again = dspark("quantize", plain.folder, "--type", "w4", "--quick")
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert dspark("quantize", plain.folder, "--type", "w4", "--imatrix", plain.imatrix).stdout != first.stdout
    assert made(plain.file, tmp_path / "new folder/模型.gguf").read_bytes() == path.read_bytes()


def test_importance_brings_w4_closer_on_unseen_text(plain, tmp_path):
    unseen = text_passages(plain.file, squares(24, 44), 500)
    flat = write_imatrix(tmp_path / "flat.gguf", {"output.weight": np.ones(tiny.WIDTH)})
    without, with_sizes, with_means, with_text = (
        divergence(made(plain.file, tmp_path / "out.gguf", **given), plain.file, unseen)
        for given in (
            {"imatrix": flat},
            {"imatrix": plain.converted},
            {"imatrix": plain.imatrix},
            {"calibrate": plain.text},
        )
    )
    assert max(with_means, with_text) < with_sizes < without


def test_a_dat_file_is_refused_with_the_command_that_converts_it(plain):
    with pytest.raises(DsparkError, match="llama-imatrix -m MODEL.gguf --in-file OLD.dat -o NEW.gguf"):
        read_importance(plain.dat)
    new, old = read_importance(plain.imatrix), read_importance(plain.converted)
    assert len(new) == len(old) == 7 * tiny.LAYERS + 1
    for name, inputs in new.items():
        assert inputs.mean.any() and not old[name].mean.any()
        np.testing.assert_allclose(inputs.variance + inputs.mean**2, old[name].variance, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("minicpm5-1b", {"hidden_size": 256, "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {}),
        ("granite", {}),
        ("lfm2", {}),
    ],
)
def test_balancing_keeps_the_logits(engine, tmp_path, kind, changes):
    tiny_rivals.write_target(tmp_path / "model", kind, **changes)
    convert(tmp_path / "model", tmp_path / "f32.gguf", "f32")
    model, rng = StoredModel(tmp_path / "f32.gguf"), np.random.default_rng(0)
    sizes = {name: rng.lognormal(0, 3, each.shape[-1]).astype(np.float32) for name, each in model.weights.items()}
    balance = balance_layers(model, {name: Inputs.measured(size, 0 * size) for name, size in sizes.items()}, SILENT)
    assert {name.split(".")[2] for name in balance.rows} == {"attn_v", "ffn_up"}
    assert min(factors.max() / factors.min() for factors in balance.columns.values()) > 4

    tensors = [
        PlannedTensor(name, SearchedWeights(each, name, {}, balance), F32) for name, each in model.weights.items()
    ]
    write_gguf(tmp_path / "balanced.gguf", model.architecture, model.fields({}), tensors, "", SILENT)
    assert divergence(tmp_path / "balanced.gguf", model.path) < 1e-4
    assert divergence(made(model.path, tmp_path / "w4.gguf"), model.path) < CLOSE


def test_a_tied_model_keeps_one_table_and_odd_widths_fall_back(engine, tmp_path):
    tiny.write_target(tmp_path / "tied", tie_word_embeddings=True, intermediate_size=96)
    convert(tmp_path / "tied", tmp_path / "bf16.gguf", "bf16")
    result = dspark("quantize", tmp_path / "tied", "--type", "w4", "-o", tmp_path / "w4.gguf")
    assert result.stdout == f"{tmp_path / 'w4.gguf'}\n"
    assert f"{tiny.LAYERS} tensors take a larger type" in result.stderr
    assert "gets the quick method, because its widths" in result.stderr
    kinds = types(tmp_path / "w4.gguf")
    assert "output.weight" not in kinds
    assert (kinds["token_embd.weight"], kinds["blk.0.ffn_down.weight"]) == ("w6", "q5_0")
    assert divergence(tmp_path / "w4.gguf", tmp_path / "bf16.gguf") < CLOSE


def test_an_unknown_architecture_keeps_its_metadata_and_small_tensors(tmp_path):
    rng = np.random.default_rng(0)
    expected = {
        "token_embd.weight": ((2, 256), "w6"),
        "blk.0.attn_norm.weight": ((256,), "f16"),
        "blk.0.attn_qkv.weight": ((700, 256), "w4"),
        "blk.0.attn_output.weight": ((256, 40), "f16"),
        "blk.0.ffn_gate_inp.weight": ((4, 256), "f16"),
        "blk.0.ffn_up_exps.weight": ((4, 8, 256), "q5_0"),
    }
    tensors = {name: rng.normal(size=shape).astype(np.float16) for name, (shape, _) in expected.items()}
    source = write_foreign(tmp_path / "other.gguf", "other", tensors)
    imatrix = write_imatrix(
        tmp_path / "m.gguf", {"blk.0.attn_qkv.weight": np.ones(256), "blk.0.ffn_up_exps.weight": np.ones(1024)}
    )
    result = made(source, tmp_path / "w4.gguf", imatrix=imatrix)

    for name, (kind, values) in read_tensors(result).items():
        assert kind == expected.pop(name)[1]
        assert np.std(values - tensors[name]) <= (0 if kind == "f16" else 0.11)
    assert not expected
    before, after = read_stored_fields(source), read_stored_fields(result)
    assert {key for key in before if before[key] != after.get(key)} == {"general.alignment"}
    assert "dspark.vocabulary_sha256" not in after
    assert read_header(result).fields["dspark.source"] == "other"


def test_a_stock_type_has_the_tensors_of_llama_quantize(plain, engine, tmp_path):
    command = [program_path(engine, "llama-quantize"), "--imatrix", plain.imatrix, plain.file, tmp_path / "theirs.gguf"]
    subprocess.run([*command, "Q4_K_M"], check=True, capture_output=True)
    dspark("quantize", plain.folder, "--type", "Q4_K", "--imatrix", plain.imatrix, "-o", tmp_path / "ours.gguf")
    ours, theirs = (gguf.GGUFReader(tmp_path / name).tensors for name in ("ours.gguf", "theirs.gguf"))
    assert [(t.name, t.tensor_type, t.data.tobytes()) for t in ours] == [
        (t.name, t.tensor_type, t.data.tobytes()) for t in theirs
    ]
    fields = read_header(tmp_path / "ours.gguf", brief=True).fields
    assert (fields["dspark.type"], fields["dspark.source"]) == ("q4_k_m", "tiny")
    assert fields["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert divergence(tmp_path / "ours.gguf", plain.file) < CLOSE


def test_a_text_changes_a_stock_type_however_it_was_saved(plain, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    files = [
        made(plain.file, tmp_path / f"{index}.gguf", "q4_0", calibrate=text)
        for index, text in enumerate((plain.text, tmp_path / "text.txt", None))
    ]
    assert files[0].read_bytes() == files[1].read_bytes()
    with_text, without = (read_tensors(file)["blk.1.attn_q.weight"][1] for file in files[1:])
    assert not np.array_equal(with_text, without)


def test_the_engine_knows_every_type_and_gets_a_matrix_where_it_needs_one(plain, engine, tmp_path):
    assert all(quantized_size(engine, plain.file, name, []) for name in TYPES if name != "w4")
    assert "q2_k" in types(made(plain.file, tmp_path / "out.gguf", "q2_k_s")).values()


def test_a_draft(small, serve, tmp_path):
    convert(small.dspark, tmp_path / "bf16.gguf", "bf16", target=small.awq)
    ours = made(small.dspark, tmp_path / "w4.gguf", target=small.awq)
    assert types(ours) == types(small.draft)
    assert made(tmp_path / "bf16.gguf", tmp_path / "again.gguf", target=small.awq).read_bytes() == ours.read_bytes()

    alone = dspark("quantize", tmp_path / "bf16.gguf", "--type", "w4", "-o", tmp_path / "alone.gguf")
    assert "With --target" in alone.stderr
    stock = made(tmp_path / "bf16.gguf", tmp_path / "q4_0.gguf", "q4_0")
    assert (types(stock)["fc.weight"], types(stock)["markov_w2.weight"]) == ("q4_0", "q8_0")
    for draft in (ours, tmp_path / "alone.gguf", stock):
        with serve(small.target, draft, draft_length="2", threads=1) as server:
            assert server.complete("abc", 60, temperature=2, ignore_eos=True)["timings"]["draft_n_accepted"] > 0


def test_quantizing_twice_is_warned_of(small, engine, tmp_path):
    for model, file_type, cause in (
        (small.awq, "q8_0", "already holds 4-bit AWQ weights"),
        (small.target, "q4_0", "already quantized, to w4"),
        (tmp_path / "q8_0.gguf", "w4", "already quantized, to q8_0"),
    ):
        log = dspark("quantize", model, "--type", file_type, "-o", tmp_path / f"{file_type}.gguf").stderr
        assert log.startswith("Warning:") and cause in log
        assert divergence(tmp_path / f"{file_type}.gguf", small.target) < CLOSE


def test_wrong_arguments(plain, small, output):
    for arguments, message in [
        ([plain.file, "--type", "q9"], "Use one of: w4, q8_0"),
        ([plain.file, "--type", "bf16"], "dspark convert"),
        ([plain.file, "--type", "q4_0", "--quick"], "Leave out --quick"),
        ([plain.file, "--type", "w4", "--imatrix", plain.imatrix, "--calibrate", plain.text], "Give one of them"),
        ([plain.file, "--type", "w4", "--target", small.awq], "is for drafts"),
        ([small.dspark, "--type", "w4"], "--target TARGET"),
    ]:
        assert message in refusal("quantize", *arguments, "-o", output)


def test_an_input_is_never_replaced(plain, tmp_path):
    model, imatrix, text = (shutil.copy(file, tmp_path) for file in (plain.file, plain.imatrix, plain.text))
    for path, message in ((model, "is the model"), (imatrix, "is the importance matrix"), (text, "not a GGUF")):
        with pytest.raises(DsparkError, match=message):
            made(Path(model), Path(path), imatrix=Path(imatrix))


def test_a_faulty_matrix_or_text(plain, small, tmp_path, output):
    def file(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    q_proj = "blk.0.attn_q.weight"
    for option, path, message in [
        ("imatrix", tmp_path / "absent", "is not a file"),
        ("imatrix", file("empty.dat", b""), "not an importance matrix"),
        ("imatrix", plain.text, "not an importance matrix"),
        ("imatrix", plain.file, "not an importance matrix"),
        ("imatrix", file("short.gguf", plain.imatrix.read_bytes()[:-3000]), "cut short"),
        ("imatrix", write_imatrix(tmp_path / "nan.gguf", {q_proj: [np.nan] * 256}), f"impossible values for {q_proj}"),
        ("imatrix", write_imatrix(tmp_path / "wide.gguf", {q_proj: [1] * 512}), f"512 inputs for {q_proj}, not 256"),
        ("imatrix", write_imatrix(tmp_path / "deep.gguf", {"blk.9.attn_q.weight": [1] * 256}), "which the model lacks"),
        ("calibrate", tmp_path, "is not a file"),
        ("calibrate", file("blank.txt", b" \n"), "is empty"),
        ("calibrate", plain.imatrix, "is not text"),
        ("calibrate", file("short.txt", b"Hello"), r"short.txt has \d tokens, and calibrating needs at least 512"),
    ]:
        for file_type in ("w4", "q4_0"):
            with pytest.raises(DsparkError, match=message):
                made(plain.file, output, file_type, **{option: path})


def test_what_a_draft_cannot_take(plain, small, tmp_path, output):
    tiny.write_target(tmp_path / "other", num_hidden_layers=4)
    for options, message in [
        ({"calibrate": plain.text}, "Leave out --calibrate"),
        ({"file_type": "iq2_xs"}, "needs an importance matrix"),
        ({"imatrix": plain.imatrix}, "was not made for"),
        ({"target": tmp_path / "other"}, "layer count 3, not 4"),
    ]:
        with pytest.raises(DsparkError, match=message):
            made(small.draft, output, **options)


@pytest.mark.parametrize("file_type", ["w4", "q4_0"])
def test_a_faulty_model(plain, tmp_path, output, file_type):
    data, at = plain.file.read_bytes(), read_header(plain.file).tensors["blk.2.ffn_up.weight"].offset
    part = write_foreign(tmp_path / "part.gguf", "llama", {"a": np.ones(4, np.float32)}, **{"split.count": 2})
    for contents, message in [
        (data[:-1000], "cut short"),
        (data[:1000], "cut short"),
        (b"version https://git-lfs", "not a GGUF file"),
        (plain.imatrix.read_bytes(), "holds no language model"),
        (part.read_bytes(), "part of a split model"),
        (data[:at] + b"\xc0\x7f" + data[at + 2 :], r"blk\.2\.ffn_up\.weight.* (NaN|invalid)"),
        (data[:at] + b"\x00\x7f" + data[at + 2 :], "too large|validation failed"),
    ]:
        (tmp_path / "model.gguf").write_bytes(contents)
        with pytest.raises(DsparkError, match=message):
            made(tmp_path / "model.gguf", output, file_type, imatrix=plain.imatrix)


@pytest.mark.parametrize("file_type", ["w4", "q4_0"])
def test_too_little_space(plain, output, monkeypatch, file_type):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    arguments = ["quantize", plain.file, "--type", file_type, "--imatrix", plain.imatrix, "-o", output]
    assert "Free some space" in refusal(*arguments, preexec_fn=limit)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(DsparkError, match=rf"needs \d\.\d MB, but {output.parent} has 50.0 kB free"):
        made(plain.file, output, file_type)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_stops_the_engine_too(plain, tmp_path, output, stop):
    (tmp_path / "long.txt").write_text(TEXT * 1000, encoding="utf-8")
    command = [*DSPARK, "quantize", plain.folder, "--type", "w4", "--calibrate", tmp_path / "long.txt", "-o", output]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        children = psutil.Process(process.pid).children
        (child,) = wait_for(lambda: [child for child in children() if child.name() == "llama-imatrix"])
        process.send_signal(stop)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + stop
    assert not child.is_running()


def test_what_a_killed_run_left_is_removed(plain, tmp_path):
    (tmp_path / ".out.gguf.0.partial").mkdir()
    (tmp_path / ".out.gguf.0.partial/bf16.gguf").touch()
    made(plain.file, tmp_path / "out.gguf", "q8_0")
    assert [file.name for file in tmp_path.iterdir()] == ["out.gguf"]


def test_a_released_file_still_runs(engine):
    formats = ROOT / "tests/formats"
    assert read_header(formats / "quantized-v1.gguf").fields["quantize.imatrix.dataset"] == "dspark's built-in text"
    assert divergence(formats / "quantized-v1.gguf", formats / "target-v1.gguf") < CLOSE
