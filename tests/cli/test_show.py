"""show, list --available, and the JSON of show and ps."""

import json
import os
import re
import shutil

import pytest
import tiny
from harness import dspark, refusal, served, wait_for

from dspark.convert.conversion import convert
from dspark.runtime.files import human_size
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.footprint import embedding_bytes
from dspark.runtime.server.memory import WORKING_BYTES


def shown(*arguments, **variables):
    lines = dspark("show", *arguments, env=os.environ | variables).stdout.splitlines()
    return dict(re.split("  +", line, maxsplit=1) for line in lines)


def offered():
    rows = [re.split("  +", line) for line in dspark("list", "--available").stdout.splitlines()[1:]]
    return {name: rest for name, *rest in rows}


def test_every_pinned_model_is_offered_with_its_size_and_licence():
    models = offered()
    assert models.keys() >= {*load_lockfile().pairs, "minicpm5-1b", "smollm2-1.7b"}
    assert not models.keys() & {"minicpm5-2b-dspark", "minicpm5-2b-w4"}
    assert models["minicpm5-2b"] == ["2.8 GB", "yes", "-", "Apache-2.0"]
    assert models["qwen3-8b"][-1] == "Apache-2.0; the draft: no licence stated"
    assert all(re.fullmatch(r"[\d.]+ [MG]B", size) for size, *_ in models.values())


def test_a_pinned_model_is_described_without_being_downloaded(hub):
    before = shown("minicpm5-2b")
    assert (before["Draft"], before["Licence"]) == ("minicpm5-2b-dspark", "Apache-2.0")
    assert "Context" not in before and not hub.downloads

    dspark("convert")
    hub.repos = {}
    after = shown("minicpm5-2b")
    assert after["Draft"].startswith("minicpm5-2b-dspark: DSpark, w4") and after["Context"].startswith("8192")
    assert offered()["minicpm5-2b"][2] == "yes"
    assert {line.split()[0] for line in dspark("list").stdout.splitlines()[1:]} == {"minicpm5-2b"}


def test_a_file_with_its_context_and_memory(small):
    rows = shown(small.target, "--ctx", 4096, "--kv-type", "f16", DSPARK_MEMORY="1GB")
    assert rows["Type"].startswith(f"w4, {human_size(small.target.stat().st_size)}")
    assert rows["Context"] == "4096 tokens, of at most 8192"
    assert "n-gram lookup" in rows["Draft"]
    empty, full = map(float, re.findall(r"([\d.]+) MB", rows["Memory"]))
    cache_bytes = 4096 * tiny.LAYERS * tiny.SHAPE["num_key_value_heads"] * tiny.SHAPE["head_dim"] * 2 * 2
    assert full - empty == pytest.approx(cache_bytes / 1e6, abs=0.11)
    weights = small.target.stat().st_size - embedding_bytes(small.target)
    assert empty == pytest.approx((WORKING_BYTES + weights) / 1e6, abs=0.051)

    assert "No context would fit" in shown(small.target, DSPARK_MEMORY="1MB")["Memory"]
    assert shown(small.draft)["Architecture"].startswith("DSpark draft")
    assert "is not a GGUF file" in refusal("show", __file__)


def test_show_and_the_pinned_models_as_json(small):
    found = json.loads(dspark("show", small.target, "--draft", small.draft, "--ctx", 4096, "--json").stdout)
    assert (found["kind"], found["context"], found["context_limit"]) == ("chat", 4096, 8192)
    assert (found["weights"]["file"], found["weights"]["bytes"]) == (str(small.target), small.target.stat().st_size)
    assert found["draft"]["weights"]["type"] == "w4"
    assert found["template_features"] == {"tools": False, "thinking": False}
    assert found["memory"]["start_bytes"] < found["memory"]["full_bytes"] and found["memory"]["problem"] is None

    first, *_ = json.loads(dspark("list", "--available", "--json").stdout)
    assert first.keys() == {"name", "has_draft", "download_bytes", "licence", "is_stored"}


def test_a_model_that_is_not_here_has_null_for_what_is_unknown(hub):
    found = json.loads(dspark("show", "--json").stdout)
    assert (found["weights"], found["memory"], found["licence"]) == (None, None, "Apache-2.0")
    assert found["download_bytes"] > 0


def test_ps_as_json_keeps_the_key_to_itself(engine, small, monkeypatch):
    assert json.loads(dspark("ps", "--json").stdout) == []
    monkeypatch.setenv("DSPARK_API_KEY", "secret")
    with served(small.target, "--ctx", 512) as (_, url):
        (found,) = wait_for(lambda: json.loads(dspark("ps", "--json").stdout))
    assert (found["model"], found["context"], found["log"]) == ("target", 512, None)
    assert found["url"].startswith(url) and "secret" not in str(found)


@pytest.mark.parametrize(
    ("template", "features"), [(None, "no tools, no thinking"), ("openbmb-MiniCPM5-1B", "tools, thinking")]
)
def test_the_templates_features_are_those_that_the_engine_finds(template, features, small, upstream, serve, tmp_path):
    folder = shutil.copytree(small.awq, tmp_path / "awq")
    if template:
        shutil.copy(upstream / f"models/templates/{template}.jinja", folder / "chat_template.jinja")
    convert(folder, file := tmp_path / "model.gguf")
    assert shown(file)["Template"] == features
    with serve(file) as server:
        found = server.call("/api/show", {"model": "test"})["capabilities"]
    assert ", ".join(name if name in found else f"no {name}" for name in ("tools", "thinking")) == features
