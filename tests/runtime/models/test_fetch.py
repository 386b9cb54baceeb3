"""Downloads, against a mock Hub that holds small checkpoints under the vendor's names."""

import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from harness import DSPARK, dspark, read_tensors, refusal, wait_for
from mock_hub import BF16, DRAFT, REVISION, W4, relock

from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.download import fetch


@pytest.fixture
def large_draft(hub, tmp_path):
    """Weights of several download chunks."""
    tensors = tiny.write_draft(tmp_path / "large")
    tiny.save(tmp_path / "large/model.safetensors", tensors | {"lm_head.weight": np.arange(8e6, dtype=np.float32)})
    hub.repos[DRAFT] = tmp_path / "large"
    relock(tmp_path / "models.lock", hub.repos)
    return (tmp_path / "large/model.safetensors").read_bytes()


def fetched_weights(model):
    return (Path(dspark("fetch", model).stdout.strip()) / "model.safetensors").read_bytes()


def test_the_lock_pins_every_file_of_all_but_three_checkpoints():
    lock = load_lockfile()
    assert lock.incomplete == {"granite-4.2-3b", "lfm2.5-2.6b-bf16", "lfm2.5-2.6b-dspark"}
    drafts = {pair.draft for pair in lock.pairs.values() if not pair.ordinary_draft}
    for name, entry in lock.checkpoints.items():
        assert re.fullmatch("[0-9a-f]{40}", entry.revision) and entry.licence, name
        assert all(pin.size and re.fullmatch("[0-9a-f]{64}", pin.sha256) for pin in entry.files.values()), name
        if name not in lock.incomplete and [Path(file).suffix for file in entry.files] != [".gguf"]:
            needed = {"config.json"} if name in drafts else {"config.json", "tokenizer.json", "tokenizer_config.json"}
            if "modules.json" in entry.files or entry.repo.startswith("cross-encoder/"):
                needed.remove("tokenizer_config.json")  # an encoder has no chat template
            assert needed <= entry.files.keys(), name
            shards = [re.fullmatch(r"model(?:-\d+-of-(\d+))?\.safetensors", file) for file in entry.files]
            assert {int(shard[1] or 1) for shard in shards if shard} == {len(list(filter(None, shards)))}, name


def test_the_default_model_from_download_to_answer_and_then_offline(hub, engine):
    chat = ("chat", "-p", "Hi", "--max-tokens", "40", "--seed", "3", "--draft-length", "3")
    first = dspark(*chat)
    assert re.search(r"[1-9]\d* of \d+ draft tokens accepted", first.stderr)
    assert "Apache-2.0" in first.stderr

    hub.repos = {}
    assert dspark(*chat).stdout == first.stdout
    target, draft = map(Path, dspark("convert").stdout.splitlines())
    assert read_tensors(target)["blk.0.attn_q.weight"][0] == read_tensors(draft)["blk.0.attn_q.weight"][0] == "w4"
    assert (
        read_header(target).fields["dspark.source"] == f"{W4}@{load_lockfile().checkpoints['minicpm5-2b-w4'].revision}"
    )


def test_after_a_fetch_conversion_works_offline(hub):
    assert len(dspark("fetch").stdout.splitlines()) == 2
    dspark("fetch", "minicpm5-2b-bf16")
    hub.repos = {}
    target, _ = map(Path, dspark("convert", "--type", "bf16").stdout.splitlines())
    assert read_header(target).fields["dspark.source"].startswith(f"{BF16}@")


def test_any_repository_is_pinned_on_first_use(hub, small):
    hub.repos["someone/small"] = small.awq
    folder = dspark("fetch", "someone/small").stdout
    assert folder.strip().endswith(REVISION)
    hub.repos = {}
    assert read_header(Path(dspark("convert", "someone/small").stdout.strip())).fields["general.name"] == "small"


def test_a_refusal_names_the_ways_on(hub, home):
    hub.repos = {}
    message = refusal("chat", "-p", "Hi")
    assert f"The Hub refused {W4} (HTTP 403)" in message
    assert "checkpoint folder" in message
    assert "dspark chat demo" in message
    assert not list(home.glob("models/*"))


def test_offline_with_nothing_fetched(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "Cannot reach the Hub" in refusal("fetch")
    assert hub.downloads == []


@pytest.mark.parametrize(("model", "file"), [("minicpm5-2b", "model.safetensors"), (BF16, "chat_template.jinja")])
def test_a_corrupt_file_never_gets_its_name(hub, tmp_path, model, file):
    hub.corrupt = {file}
    message = refusal("fetch", model)
    assert f"{file} of openbmb/" in message
    assert all(words in message for words in ("the pin may be wrong", "hf download openbmb/", "DSPARK_LOCK"))
    assert not list((tmp_path / "hf").rglob(f"*{file}*"))


def test_a_damaged_cache_is_mended(hub, small):
    folder = Path(dspark("fetch", DRAFT).stdout.strip())
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(b"\xff")
    assert fetched_weights(DRAFT) == (small.dspark / "model.safetensors").read_bytes()


def test_a_mirror_that_answers_a_resume_with_the_whole_file(hub, large_draft):
    hub.faults = ["cut", "whole"]
    assert fetched_weights(DRAFT) == large_draft
    assert hub.downloads[-1][1] > 0


def test_a_killed_download_resumes(hub, large_draft, tmp_path):
    hub.faults = ["stall"]
    with subprocess.Popen([*DSPARK, "fetch", DRAFT], stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(file.stat().st_size > 1e6 for file in (tmp_path / "hf").rglob("*safetensors.incomplete")))
        process.kill()
    assert not list((tmp_path / "hf").rglob("model.safetensors"))
    assert fetched_weights(DRAFT) == large_draft
    assert hub.downloads[-1][1] > 1e6


def test_space_is_checked_before_any_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("dspark.runtime.models.download.transfer", lambda *a, **k: pytest.fail("downloaded"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(DsparkError, match=rf"needs [\d.]+ MB, but {tmp_path / 'cache'} has 50.0 kB free"):
        fetch(load_lockfile().checkpoints["minicpm5-2b-w4"])
