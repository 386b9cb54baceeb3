"""Stored files outlast releases: they are found again, replaced when the converter improves, and mended."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from harness import ROOT, dspark, refusal
from mock_hub import W4

from dspark.convert import versions
from dspark.convert.conversion import convert
from dspark.convert.quantize.recipe import Recipe
from dspark.runtime import paths
from dspark.runtime.modelfile.header import read_header
from dspark.runtime.models import checksums
from dspark.runtime.models.resolve import HubSource, find_model
from dspark.runtime.models.store import portable_gguf, stored_draft, stored_gguf, stored_quantized
from dspark.runtime.progress import Reporter

FORMATS = ROOT / "tests/formats"
CHAT = ("-p", "Hi", "--max-tokens", 4, "--seed", 1, "--threads", 1)


class Notes(Reporter):
    text = ""

    def note(self, text):
        self.text += text + "\n"


def version_of(path):
    return read_header(path, brief=True).fields.get(versions.VERSION_KEY, 1)


def store_released(name, sample="target"):
    """As the first release left it: with no converter version, and no checksum."""
    return Path(shutil.copy(FORMATS / f"{sample}-v1.gguf", paths.stored("models") / f"{name}.gguf"))


def first_release_key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def test_the_first_release_s_pinned_files_are_found_without_their_sources(monkeypatch):
    monkeypatch.setattr(HubSource, "is_at_hand", lambda source: False)
    monkeypatch.setattr(HubSource, "opened", lambda *_: pytest.fail("would download"))
    for model, file_type, target, draft in (
        ("minicpm5-2b", None, "minicpm5-2b-w4-1bb476938db3", "minicpm5-2b-dspark-2007333f7a8e"),
        ("minicpm5-2b", "bf16", "minicpm5-2b-bf16-bf16-cbecfc88c154", "minicpm5-2b-dspark-bf16-cd6955ba2f10"),
        ("minicpm5-2b-q4_k_m", None, "minicpm5-2b-gguf-q4_k_m-04933f15abb8", "minicpm5-2b-dspark-gguf-f846452c06b5"),
        ("demo", None, "smollm2-135m-336dc827bdd0", "demo-dspark-75e013dd69d4"),
    ):
        found, notes = find_model(model, unquantized=bool(file_type)), Notes()
        expected = store_released(target), store_released(draft, "draft")
        assert stored_gguf(found.source, file_type, reporter=notes) == expected[0]
        assert stored_draft(found.draft, found.source, file_type) == expected[1]
        assert (f"run dspark fetch {found.source.name}" in notes.text) != found.source.is_gguf

    quantized = store_released("smollm2-1.7b-w4-8e45f8cbc691", "quantized")
    assert stored_quantized(find_model("smollm2-1.7b").source, Recipe("w4")) == quantized
    assert stored_gguf(find_model("smollm2-1.7b-w4").source) == quantized


def test_the_first_release_s_file_of_a_folder_is_found_and_converted_again(small):
    stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(small.awq.iterdir())]
    key = first_release_key(first_release_key(str(small.awq.resolve()), stats), None, None, None, 1)
    released, notes = store_released(f"awq-{key}"), Notes()
    portable = portable_gguf(released)

    assert stored_gguf(find_model(str(small.awq)).source, reporter=notes) == released
    assert "Converting it again" in notes.text
    assert released.read_bytes() == small.target.read_bytes()
    assert not portable.exists()


@pytest.mark.parametrize("raised", ["TARGET_VERSION", "DRAFT_VERSION"])
def test_targets_and_drafts_are_converted_again_apart(small, monkeypatch, raised):
    target, draft = (find_model(str(folder)).source for folder in (small.awq, small.dspark))
    files = stored_gguf(target), stored_draft(draft, target)
    monkeypatch.setattr(versions, raised, 99)
    for n_conversions in (1, 0):
        notes = Notes()
        assert (stored_gguf(target, reporter=notes), stored_draft(draft, target, reporter=notes)) == files
        assert notes.text.count("Converting it again") == n_conversions
    assert list(map(version_of, files)) == [versions.TARGET_VERSION, versions.DRAFT_VERSION]


def test_an_old_file_runs_until_its_source_is_fetched(hub):
    released = store_released("minicpm5-2b-w4-1bb476938db3")
    assert "runs as it is" in dspark("convert", "minicpm5-2b-w4").stderr
    assert (hub.requests, version_of(released)) == ([], 1)
    dspark("fetch", "minicpm5-2b-w4")
    assert dspark("convert", "minicpm5-2b-w4").stdout == f"{released}\n"
    assert version_of(released) == versions.TARGET_VERSION


def test_an_old_file_runs_if_converting_again_fails(small, monkeypatch):
    source, notes = find_model(str(small.awq)).source, Notes()
    before = stored_gguf(source).read_bytes()
    monkeypatch.setattr(versions, "TARGET_VERSION", 99)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 0))
    assert stored_gguf(source, reporter=notes).read_bytes() == before
    assert "runs as it is, because converting it again failed: Writing" in notes.text


def damage(path, kind):
    data, status = bytearray(path.read_bytes()), path.stat()
    data[0 if kind == "header" else -1000] ^= 1
    path.write_bytes({"empty": b"", "cut": data[:-1000]}.get(kind, data))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if kind == "unseen" else 10**9)))


@pytest.mark.parametrize(
    ("kind", "has_checksum"), [("cut", True), ("cut", False), ("empty", False), ("header", False), ("weights", True)]
)
def test_a_damaged_file_is_made_again(small, kind, has_checksum):
    source, notes = find_model(str(small.awq)).source, Notes()
    for stored in (lambda: stored_gguf(source, reporter=notes), lambda: portable_gguf(small.target, notes)):
        sound = (path := stored()).read_bytes()
        damage(path, kind)
        if not has_checksum:
            checksums.checksum_path(path).unlink()
        assert stored().read_bytes() == sound
        assert f"{path} is damaged. Making it again" in notes.text


def test_convert_finds_damage_that_no_write_shows(small):
    damage(path := stored_gguf(find_model(str(small.awq)).source), "unseen")
    dspark("convert", small.awq)
    assert path.read_bytes() == small.target.read_bytes()


def test_a_copied_store_is_read_once_and_not_converted(small, monkeypatch):
    source, notes = find_model(str(small.awq)).source, Notes()
    os.utime(stored_gguf(source), (0, 0))
    stored_gguf(source, reporter=notes)
    monkeypatch.setattr(checksums.zlib, "crc32", lambda *_: pytest.fail("read again"))
    assert (stored_gguf(source).stat().st_mtime, notes.text) == (0, "")


def test_a_damaged_file_is_listed_as_such_and_refused_by_its_path(small):
    damage(path := stored_gguf(find_model(str(small.awq)).source), "cut")
    assert dspark("list").stdout.splitlines()[1].split()[:2] == ["awq", "unreadable"]
    assert f"{path} is damaged" in refusal("serve", path, "--print-command")


def test_without_the_network_only_a_damaged_target_stops_a_chat(hub, engine, tmp_path):
    target, draft = map(Path, dspark("convert").stdout.splitlines())
    shutil.rmtree(tmp_path / "hf")
    hub.repos = {}
    damage(draft, "cut")
    assert "Continuing without the draft" in dspark("chat", *CHAT).stderr
    damage(target, "cut")
    assert f"{target} is damaged, and cannot be made again. The Hub refused {W4}" in refusal("chat", *CHAT)


def test_a_damaged_download_behind_a_link_is_fetched_again(hub, engine, small, tmp_path):
    convert(small.awq, ready := tmp_path / "ready/m.gguf")
    hub.repos["someone/ready"] = ready.parent
    dspark("serve", "someone/ready", "--print-command")
    (link,) = paths.stored("models").iterdir()
    damage(link, "cut")
    dspark("serve", "someone/ready", "--print-command")
    assert link.read_bytes() == ready.read_bytes()


def test_a_checksum_of_version_1_is_read():
    path = store_released("sample-0123456789ab")
    shutil.copy(FORMATS / "checksum-v1.json", paths.stored("checksums") / f"{path.stem}.json")
    damage(path, "weights")
    assert not checksums.is_intact(path)
    assert checksums.is_intact(store_released(path.stem))
