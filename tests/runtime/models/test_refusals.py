"""What cannot run is refused for its real cause, and a model on the Hub before its weights are downloaded."""

import re
import shutil

import gguf
import numpy as np
import pytest
import tiny
from harness import refusal

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.draft_match import require_target
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.modelfile.kinds import ARCHITECTURES
from dspark.runtime.models.resolve import find_model


def write_gguf(path, architecture, kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    writer.add_tensor("weight", np.zeros(4096, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def unknown_architecture(folder):
    tiny.write_target(folder, architectures=["UnheardOfForCausalLM"])


def unknown_scaling(folder):
    tiny.write_target(folder, rope_scaling={"rope_type": "longrope"})


def no_tokenizer(folder):
    tiny.write_target(folder)
    (folder / "tokenizer.json").unlink()


def three_bits(folder):
    tiny.write_awq(folder)
    tiny.edit_json(folder / "config.json", quantization_config={"bits": 3})


def experts(folder):
    tensors = tiny.write_target(folder)
    tiny.shard(folder, tensors | {"model.layers.0.mlp.experts.weight": tensors["model.norm.weight"]}, 2)


def pointer(folder):
    tiny.write_target(folder)
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")


def image_model(folder):
    folder.mkdir()
    write_gguf(folder / "m.gguf", "flux")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (unknown_architecture, "someone/m holds a UnheardOfForCausalLM"),
        (unknown_scaling, "longrope"),
        (no_tokenizer, "no tokenizer.json"),
        (three_bits, "3-bit"),
        (experts, "mlp.experts.weight"),
        (pointer, "not a safetensors file"),
        (image_model, "architecture flux"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_move(hub, tmp_path, write, cause):
    write(folder := tmp_path / "m")
    hub.repos["someone/m"] = folder
    assert cause in refusal("fetch", "someone/m")
    assert not [name for name, _ in hub.downloads if name.endswith((".safetensors", ".gguf"))]


def test_the_architectures_are_those_of_the_pinned_source(upstream):
    table = re.search(r"LLM_ARCH_NAMES = \{(.*?)\n\};", (upstream / "src/llama-arch.cpp").read_text(), re.DOTALL)[1]
    assert set(ARCHITECTURES.read_text().split()) == set(re.findall(r'"(.+?)"', table)) - {"clip", "(unknown)"}


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("clip", "model", "a projector"), ("llama", "adapter", "a LoRA adapter"), ("flux", "model", "does not know")],
)
def test_a_gguf_file_that_is_no_language_model(tmp_path, architecture, kind, cause):
    file = write_gguf(tmp_path / "m.gguf", architecture, kind)
    with pytest.raises(DsparkError, match=cause):
        require_target(file, read_header(file))


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"tjgg\3\0\0\0", "old GGML format"),
        (b"PK\3\4", "an archive"),
    ],
)
def test_a_file_in_place_of_a_gguf_file(tmp_path, start, cause):
    (file := tmp_path / "m.gguf").write_bytes(start)
    with pytest.raises(DsparkError, match=cause):
        read_header(file)


@pytest.mark.parametrize("question", ["What is 2+2?", "Explain TCP/IP", "why?", "你好吗？"])
def test_a_question_where_the_model_goes(question):
    with pytest.raises(DsparkError, match="put -p before it"):
        find_model(question)


def test_chat_explains_a_question_where_the_model_goes():
    assert "put -p before it" in refusal("chat", "What is 2+2?")


def test_a_path_that_leads_nowhere(tmp_path):
    with pytest.raises(DsparkError, match="no such file or folder"):
        find_model(str(tmp_path / "my model"))
    (link := tmp_path / "link.gguf").symlink_to(tmp_path / "disk/m.gguf")
    for argument in (link, tmp_path):
        with pytest.raises(DsparkError, match="is a link to .*m.gguf, which does not exist"):
            find_model(str(argument))


def test_a_folder_stands_for_its_one_gguf_file(small, tmp_path):
    for name in ("mine.gguf", "mmproj-mine.gguf", "._mine.gguf", "config.json"):
        (tmp_path / name).touch()
    model = find_model(str(tmp_path))
    assert (model.name, model.source.path) == ("mine", tmp_path / "mine.gguf")

    (tmp_path / "other.gguf").touch()
    with pytest.raises(DsparkError, match="Name one of them: mine.gguf, other.gguf"):
        find_model(str(tmp_path))
    shutil.copy(small.awq / "model.safetensors", tmp_path)
    assert find_model(str(tmp_path)).source.path == tmp_path


@pytest.mark.parametrize(("inner", "named"), [("snapshots/abc/config.json", "snapshots.abc"), ("Q8/m.gguf", "m.gguf")])
def test_a_folder_above_the_model_names_it(tmp_path, inner, named):
    (tmp_path / inner).parent.mkdir(parents=True)
    (tmp_path / inner).touch()
    with pytest.raises(DsparkError, match=f"Pass .*{named}$"):
        find_model(str(tmp_path))
