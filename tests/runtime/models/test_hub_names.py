"""Hub addresses as model names."""

import shutil
from pathlib import Path

import pytest
import tiny
from harness import dspark, refusal

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.hub_names import HubName, choose_gguf, parse_hub_name
from dspark.runtime.models.resolve import find_model

FILES = [
    "m-Q4_K_M.gguf",
    "m-Q8_0.gguf",
    "m-BF16.gguf",
    "m-F16.gguf",
    "mmproj-F16.gguf",
    "F32/m-F32-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("argument", "revision", "gguf"),
    [
        ("own/m-1.5", "main", None),
        ("hf.co/own/m-1.5", "main", None),
        ("HF.co/own/m-1.5:latest", "main", None),
        ("hf.co/own/m-1.5:Q8_0", "main", "Q8_0"),
        ("own/m-1.5:m.gguf", "main", "m.gguf"),
        ("huggingface.co/own/m-1.5/", "main", None),
        ("https://huggingface.co/own/m-1.5.git", "main", None),
        ("https://huggingface.co/own/m-1.5?library=transformers#usage", "main", None),
        ("https://huggingface.co/own/m-1.5/tree/v2", "v2", None),
        ("https://huggingface.co/own/m-1.5/tree/refs%2Fpr%2F3", "refs/pr/3", None),
        ("https://huggingface.co/own/m-1.5/resolve/main/a/m.gguf?download=true", "main", "a/m.gguf"),
        ("http://127.0.0.1:9/own/m-1.5/blob/main/m.gguf", "main", "m.gguf"),
    ],
)
def test_the_forms_of_a_name(monkeypatch, argument, revision, gguf):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9/")
    name = parse_hub_name(argument)
    assert (name.repo, name.revision, name.gguf) == ("own/m-1.5", revision, gguf)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("https://example.com/own/m", "not the address of a model"),
        ("hf.co/own", "not the address of a model"),
        ("https://huggingface.co/datasets/own/m", "not the address of a model"),
        ("hf.co/own/m/blob/main/config.json", "Name the whole of it: hf.co/own/m"),
        ("models/absent.gguf", "no such file or folder"),
        ("~no-such-user/m", "no such file or folder"),
        ("x" * 5000, "no such file or folder"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_not_a_name(argument, message):
    with pytest.raises(DsparkError, match=message):
        find_model(argument)


def test_an_address_of_a_pinned_repository_means_its_pin():
    assert find_model("https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct") == find_model("smollm2-135m")
    assert find_model("hf.co/openbmb/MiniCPM5-2B-GGUF:q4_k_m").name == "minicpm5-2b-gguf-q4_k_m"


def test_choosing_a_gguf_file():
    def choose(wanted, files=FILES):
        return choose_gguf(HubName("own/m", gguf=wanted), files)

    assert [choose(wanted) for wanted in (None, "q8_0", "F16", "m-BF16.gguf")] == [FILES[i] for i in (0, 1, 3, 2)]
    assert choose(None, ["README.md", "only.gguf"]) == "only.gguf"
    for wanted, message in (("Q2_K", "It has: m-Q4_K_M.gguf, m-Q8_0.gguf"), ("F32", "split into several files")):
        with pytest.raises(DsparkError, match=message):
            choose(wanted)


def test_an_address_and_a_name_share_one_file_with_every_template(hub, tmp_path):
    tiny.write_target(folder := tmp_path / "tuned")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    hub.repos["someone/tuned"] = folder
    (path,) = {dspark("convert", name).stdout.strip() for name in ("hf.co/someone/tuned", "someone/tuned")}
    assert read_header(Path(path)).fields["tokenizer.chat_template.tool_use"] == "with tools"
    dspark("rm", "https://huggingface.co/someone/tuned")
    assert not list((tmp_path / "hf/hub").glob("models--*"))


def test_a_gguf_repository_from_its_address_to_its_removal(hub, engine, small, home, tmp_path):
    (folder := tmp_path / "ready").mkdir()
    for kind in ("Q4_K_M", "Q8_0"):
        shutil.copy(small.target, folder / f"m-{kind}.gguf")
    hub.repos["someone/m-GGUF"] = folder
    dspark("chat", "hf.co/someone/m-GGUF:Q8_0", "-p", "Hi", "--max-tokens", 2, "--threads", 1)
    assert hub.downloads == [("m-Q8_0.gguf", 0)]
    hub.repos = {}
    assert dspark("serve", "someone/m-GGUF:Q8_0", "--print-command").stderr == ""
    assert [row.split()[:2] for row in dspark("list").stdout.splitlines()[1:]] == [["someone/m-GGUF", "gguf"]]
    dspark("rm", "hf.co/someone/m-GGUF:Q8_0")
    assert not [*home.glob("models/*"), *home.glob("pins/*main*"), *(tmp_path / "hf/hub").glob("models--*")]


def test_a_repository_with_an_adapter_in_pytorch_s_format(hub, tmp_path):
    (folder := tmp_path / "lora").mkdir()
    for name in ("adapter_config.json", "adapter_model.bin"):
        (folder / name).touch()
    hub.repos["someone/lora"] = folder
    assert "holds a PEFT adapter" in refusal("convert", "someone/lora")
