"""The pinned rivals and ready files, from a mock Hub, and how the store names what it keeps."""

import re
from pathlib import Path

import pytest
import tiny
import tiny_rivals
from harness import dspark, refusal
from mock_hub import relock

from dspark.convert.conversion import convert
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf

LFM, GRANITE, READY = "LiquidAI/LFM2.5-2.6B", "ibm-granite/granite-4.2-3b", "openbmb/MiniCPM5-2B-GGUF"
LIMIT = "USD 10 million"
CHAT = ("-p", "Hi", "--max-tokens", 40, "--seed", 3, "--temperature", 2, "--draft-length", 3, "--threads", 1)


@pytest.fixture
def mirror(hub, tmp_path):
    def publish(repos):
        hub.repos = repos
        relock(tmp_path / "models.lock", repos)
        return hub

    return publish


def test_every_name_has_its_draft():
    drafts = {name: find_model(name).draft.pinned.repo for name in load_lockfile().pairs if name != "demo"}
    assert drafts["qwen3-8b"] == "deepseek-ai/dspark_qwen3_8b_block7"
    assert drafts["minicpm5-2b-q4_k_m"] == "openbmb/MiniCPM5-2B-DSpark-GGUF"
    assert drafts["smollm2-1.7b-w4"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert find_model("minicpm5-1b").draft is find_model("granite-4.2-3b").draft is None
    assert len({find_model(f"minicpm5-2b-{kind}").source.key() for kind in ("q4_k_m", "q8_0", "f16")}) == 3


def test_lfm_from_its_licence_to_an_answer_and_then_offline(mirror, engine, tmp_path):
    model = tiny_rivals.write_target(tmp_path / "lfm", "lfm2")
    tiny_rivals.write_draft(tmp_path / "lfm-draft", "lfm2", model)
    (tmp_path / "lfm/README.md").write_text("Not needed.")
    served = mirror({LFM: tmp_path / "lfm", f"{LFM}-DSpark": tmp_path / "lfm-draft"})

    fetched = dspark("fetch", "lfm2.5-2.6b")
    assert fetched.stderr.count(LIMIT) == 1
    assert fetched.stderr.index(LIMIT) < fetched.stderr.index("Downloading")
    assert Path(fetched.stdout.splitlines()[0]).name == load_lockfile().checkpoints["lfm2.5-2.6b-bf16"].revision
    assert "README.md" not in dict(served.downloads)

    served.repos = {}
    drafted, plain = (dspark("chat", "lfm2.5-2.6b", *CHAT, *flags) for flags in ((), ("--no-draft",)))
    assert re.search(r"[1-9]\d* of \d+ draft tokens accepted", drafted.stderr)
    assert drafted.stdout == plain.stdout
    assert LIMIT not in plain.stderr


@pytest.mark.parametrize("model", [LFM, "lfm2.5-2.6b-dspark"])
def test_the_licence_limit_comes_before_the_hub_is_asked(mirror, model):
    mirror({})
    message = refusal("fetch", model)
    assert message.index(LIMIT) < message.index("The Hub refused")


def test_the_lock_s_hashes_hold_where_the_hub_lists_the_files(mirror, tmp_path):
    tiny.shard(tmp_path / "granite", tiny.write_target(tmp_path / "granite"), 2)
    folder = tmp_path / "granite"
    (folder / "model-00000-of-00002.safetensors").rename(folder / "model-00002-of-00002.safetensors")
    mirror({GRANITE: folder})
    (folder / "model-00002-of-00002.safetensors").write_bytes(b"Other weights, with a hash that the Hub vouches for.")
    assert f"model-00002-of-00002.safetensors of {GRANITE} arrived with another" in refusal("fetch", "granite-4.2-3b")


def test_a_listing_without_weights_is_refused(mirror, tmp_path):
    (tmp_path / "empty").mkdir()
    mirror({LFM: tmp_path / "empty"})
    assert "lists no config.json" in refusal("fetch", LFM)


def test_the_vendor_s_files_run_as_they_are(mirror, engine, small, tmp_path):
    for kind in ("Q8_0", "Q4_K_M", "F16"):
        convert(small.awq, tmp_path / f"ready/MiniCPM5-2B-{kind}.gguf", "portable" if kind == "Q4_K_M" else None)
    convert(small.dspark, tmp_path / "draft/MiniCPM5-2.6B-DSpark.gguf", "bf16", target=small.awq)
    served = mirror({READY: tmp_path / "ready", "openbmb/MiniCPM5-2B-DSpark-GGUF": tmp_path / "draft"})
    served.repos["openbmb/MiniCPM5-2B-DSpark"] = small.dspark
    relock(tmp_path / "models.lock", served.repos)

    name, files = "minicpm5-2b-q4_k_m", ["MiniCPM5-2B-Q4_K_M.gguf", "MiniCPM5-2.6B-DSpark.gguf"]
    assert "runs as it is" in refusal("convert", name)
    first = dspark("chat", name, *CHAT)
    assert re.search(r"[1-9]\d* of \d+ draft tokens accepted", first.stderr)
    assert "Converting" not in first.stderr
    assert [file for file, _ in served.downloads] == files
    assert dspark("chat", name, "--draft", "minicpm5-2b-dspark", *CHAT).stdout == first.stdout

    # A warm start hashes nothing, and a file that left the Hub cache comes back.
    assert dspark("serve", name, "--print-command").stderr == ""
    target, draft = map(Path, dspark("fetch", name).stdout.splitlines())
    assert [target.name, draft.name] == files
    target.unlink()
    assert "Downloading" in dspark("serve", name, "--print-command").stderr
    assert target.is_file()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("kind", "default"), [("awq", "w4"), ("draft", "w4"), ("plain", "q8_0")])
def test_naming_the_default_type_gives_the_same_file(small, tmp_path, home, kind, default, order):
    tiny.write_target(tmp_path / "plain")
    source = find_model(str({"awq": small.awq, "draft": small.dspark, "plain": tmp_path / "plain"}[kind])).source
    target = find_model(str(small.awq)).source if kind == "draft" else None

    (path,) = {stored_gguf(source, file_type, target=target) for file_type in (None, default)[::order]}
    assert list((home / "models").iterdir()) == [path]
    assert read_header(path).fields["dspark.type"] == default
    assert read_header(stored_gguf(source, "f16", target=target)).fields["dspark.type"] == "f16"


def test_a_stored_default_does_not_stand_in_for_w4(tmp_path):
    tiny.write_target(tmp_path / "plain")
    dspark("convert", tmp_path / "plain")
    assert "dspark quantize --type w4" in refusal("convert", tmp_path / "plain", "--type", "w4")
