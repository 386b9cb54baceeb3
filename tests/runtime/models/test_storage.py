"""list, rm and clean, against the mock Hub."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from harness import DSPARK, ROOT, dspark, refusal
from mock_hub import DRAFT, REVISION, W4
from terminal import Terminal

from dspark.runtime import paths
from dspark.runtime.engine.build import build, engine_folder
from dspark.runtime.engine.toolchain import zig_folder
from dspark.runtime.files import human_size
from dspark.runtime.lockfile import load_lockfile

with_hub = pytest.mark.usefixtures("hub")
KEY = "0123456789ab"


@pytest.fixture(autouse=True)
def own_home(home):
    """The usual test home links to engines and sources that last, which clean must not be let loose on."""
    for name in ("engines", "sources"):
        (home / name).unlink()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir() and path.suffix != ".lock"}


def write(path, size=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    return path


def listed():
    """By name and type: the size, and the names that run it."""
    rows = [re.split("  +", line) for line in dspark("list").stdout.splitlines()[1:]]
    return {(names if part == "-" else part, kind): (size, names) for names, kind, size, part, _ in rows}


def snapshot(tmp_path, repo):
    revision = next((pin.revision for pin in load_lockfile().checkpoints.values() if pin.repo == repo), REVISION)
    return tmp_path / "hf/hub" / f"models--{repo.replace('/', '--')}" / "snapshots" / revision


def test_an_empty_home():
    assert (dspark("list").stdout, dspark("clean").stdout) == ("", "There is nothing to free.\n")
    assert "Nothing is stored for 'demo'" in refusal("rm", "demo")


@with_hub
def test_a_converted_model_outlives_its_checkpoint(engine, request, tmp_path, monkeypatch):
    monkeypatch.setenv("DSPARK_ENGINE", str(engine))
    target, draft = map(Path, dspark("convert").stdout.splitlines())
    downloaded = sum(file.stat().st_size for file in snapshot(tmp_path, DRAFT).iterdir())
    before = listed()
    assert len(before) == 4
    assert before["minicpm5-2b-w4", "w4"] == (human_size(target.stat().st_size), "minicpm5-2b")
    assert before["minicpm5-2b-dspark", "checkpoint"] == (human_size(downloaded), "minicpm5-2b")

    with FileLock(paths.stored("locks") / f"{KEY}.lock"):  # as during a conversion
        assert "nothing to free" in dspark("clean", "--yes").stdout
    dspark("clean", "--yes")
    assert not list((tmp_path / "hf/hub").glob("models--*"))
    request.getfixturevalue("hub").repos = {}
    assert "draft tokens" in dspark("chat", "-p", "Hi", "--max-tokens", 9, "--seed", 3, "--draft-length", 2).stderr

    size = target.stat().st_size + draft.stat().st_size
    assert dspark("rm", "MiniCPM5-2B").stdout == f"Freed {human_size(size)}.\n"
    assert listed() == {}


@with_hub
def test_files_that_others_put_in_the_hub_cache_stay(small, tmp_path):
    folder = snapshot(tmp_path, W4)
    folder.mkdir(parents=True)
    shutil.copy(small.awq / "tokenizer.json", folder)
    (folder / "config.json").symlink_to(small.awq / "config.json")
    write(folder.parent.parent / "blobs" / f"{'e' * 64}.incomplete")
    dspark("convert", "minicpm5-2b-w4")
    # huggingface_hub downloads one of our files again.
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").symlink_to(small.awq / "chat_template.jinja")

    assert (folder / "model.safetensors").exists()
    dspark("rm", W4)
    assert files_in(folder) == {"tokenizer.json", "config.json", "chat_template.jinja"}
    assert files_in(folder.parent.parent / "blobs") == {f"{'e' * 64}.incomplete"}
    assert listed() == {}


@with_hub
def test_a_repository_is_removed_offline_and_unpinned(request, small, home, tmp_path):
    request.getfixturevalue("hub").repos["someone/small"] = small.awq
    dspark("convert", "someone/small")
    request.getfixturevalue("hub").repos = {}
    assert "Did you mean someone/small?" in refusal("rm", "someone/small", "someone/smal")
    assert snapshot(tmp_path, "someone/small").exists()
    dspark("rm", "someone/small")
    assert not snapshot(tmp_path, "someone/small").exists()
    assert files_in(home) == {f"pins/someone--small@{REVISION}.json"}


@with_hub
def test_downloaded_gguf_files_are_models_and_share_their_draft(request, small, tmp_path):
    repo = request.getfixturevalue("hub").repos["someone/ready"] = tmp_path / "ready"
    repo.mkdir()
    with (tmp_path / "models.lock").open("a") as lock:
        for name, file in (("a", small.target), ("b", small.target), ("d", small.draft)):
            shutil.copy(file, repo / f"{name}.gguf")
            lock.write(f'\n[checkpoints.{name}]\nrepo = "someone/ready"\nrevision = "{REVISION}"\n')
            lock.write(f'files = {{ "{name}.gguf" = {{}} }}\n')
        lock.write('[pairs.pa]\ntarget = "a"\ndraft = "d"\n[pairs.pb]\ntarget = "b"\ndraft = "d"\n')
    script = "from dspark.runtime.models import resolve as sources, store\n"
    script += "for name in 'abd': store.stored_gguf(sources.find_model(name).source)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True)

    assert listed()["d", "gguf"] == (human_size(small.draft.stat().st_size), "pa,pb")
    assert "nothing to free" in dspark("clean", "--yes").stdout
    dspark("rm", "pa")
    assert files_in(snapshot(tmp_path, "someone/ready")) == {"b.gguf", "d.gguf"}
    dspark("rm", "pb")
    assert not snapshot(tmp_path, "someone/ready").exists()
    assert not files_in(paths.stored("models"))


def test_the_users_own_files_stay(small, home, tmp_path):
    folder = shutil.copytree(small.awq, tmp_path / "my model")
    stored, other_type = (Path(dspark("convert", folder, *more).stdout.strip()) for more in ([], ["--type", "f16"]))
    own = [shutil.copy(small.target, place) for place in (tmp_path / "own.gguf", home / "models/own.gguf")]
    damaged = write(home / f"models/smollm2-135m-f16-{KEY}.gguf")
    assert set(listed()) == {("my model", "w4"), ("my model", "f16"), ("smollm2-135m", "unreadable")}

    assert "never deletes your own files" in refusal("rm", own[0])
    assert "never deletes your own files" in refusal("rm", own[1])
    dspark("rm", other_type, "demo")
    assert (stored.exists(), other_type.exists(), damaged.exists()) == (True, False, False)
    dspark("rm", folder)
    assert files_in(home) == {"models/own.gguf"}
    assert files_in(folder) == files_in(small.awq)


def test_a_model_that_is_being_served_stays(serve, small):
    stored = shutil.copy(small.target, paths.stored("models") / f"awq-{KEY}.gguf")
    with serve(stored) as server:
        assert f"(process {server.engine.process.pid})" in refusal("rm", stored)
    assert stored.exists()


def test_a_model_that_a_server_offers_but_has_not_loaded_stays(engine, small, tmp_path, monkeypatch):
    monkeypatch.setenv("DSPARK_ENGINE", str(engine))
    folder = shutil.copytree(small.awq, tmp_path / "模型 #2")
    command = [*DSPARK, "serve", small.target, folder, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert b"Serving" in server.stdout.readline()
            assert "in use by a running engine" in refusal("rm", folder)
        finally:
            server.terminate()
    dspark("rm", folder)


def test_clean_frees_the_temporary_folders_of_killed_processes(home):
    left = ["models/tmpab_12345/model.safetensors", "models/tmp12345678/.readable.gguf.7.partial"]
    left += [f"models/.m-w4-{KEY}.gguf.0.partial/bf16.gguf", "sources/tmpabcdefgh/requirement.txt"]
    others = ["models/tmpmynotes1/poem.txt", "models/tmp/model.safetensors"]
    for path in left + others:
        os.utime(write(home / path).parent, (0, 0))
    write(home / (in_use := "models/tmpjustmade/config.json"))
    assert dspark("clean", "--yes").stdout == "Freed 4.0 kB.\n"
    assert files_in(home) == {*others, in_use}


def test_clean_frees_old_builds_only(home, monkeypatch):
    monkeypatch.delenv("DSPARK_ENGINE", raising=False)
    for stock in (False, True):
        write(engine_folder(stock) / "llama-server")
        write(engine_folder(stock) / "llama-quantize")
        assert build(stock) == engine_folder(stock)
    engines, pin = home / "engines", load_lockfile().engine
    monkeypatch.setenv("DSPARK_ENGINE", str(write(engines / f"dspark-cpu-{'c' * 12}/llama-server").parent))
    for path in (f"engines/dspark-cpu-{'b' * 12}.work/source/a.c", "engines/mine/notes", "prompts/poem.txt"):
        write(home / path)
    write(home / f"sources/{pin.package}-{pin.version}.tar.gz")
    write(home / f"models/.new-{KEY}.gguf.7.partial")
    kept = files_in(home)

    old = [f"engines/dspark-cpu-{KEY}/llama-server", f"engines/dspark-cpu-{KEY}.log", f"prompts/{KEY}.bin"]
    old += [f"engines/stock-cpu-{KEY}.work/a.o", f"sources/{pin.package}-0.1.tar.gz", f"models/.a-{KEY}.gguf.7.partial"]
    for path in old:
        os.utime(write(home / path), (0, 0))
    assert "prompt state 1.0 kB" in dspark("list").stderr
    with FileLock(engines / f"dspark-cpu-{'b' * 12}.lock"):  # as during a build
        assert "add --yes" in refusal("clean")
        assert files_in(home) == kept | set(old)
        assert dspark("clean", "--yes").stdout == "Freed 6.0 kB.\n"
    assert files_in(home) == kept


def test_clean_frees_zig_once_no_build_needs_it(home):
    no_compiler = {name: value for name, value in os.environ.items() if name != "CXX"} | {"PATH": ""}
    current, own = write(zig_folder() / "ziglang/zig"), write(home / "sources/zig-notes/ziglang/zig")
    old = [write(home / f"sources/{name}/ziglang/zig") for name in ("zig-0.1.0", "zig.partial")]
    assert "engines 3.0 kB" in dspark("list").stderr

    assert dspark("clean", "--yes", env=no_compiler).stdout == "Freed 2.0 kB.\n"
    assert current.exists() and not any(path.exists() for path in old)
    with FileLock(paths.stored("engines") / f"dspark-cpu-{KEY}.lock"):  # as during a build
        assert "It stays" in dspark("clean", "--yes").stderr
    assert dspark("clean", "--yes").stdout == "Freed 1.0 kB.\n"
    assert own.exists() and not current.exists()


def test_clean_asks_and_reads_a_download_record_of_version_1(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the sample's cache is a relative path
    shutil.copy(ROOT / "tests/formats/download-v1.json", paths.stored("downloads"))
    weights = write(tmp_path / f"hub/models--owner--model/snapshots/{REVISION}/model.safetensors", 2000)
    os.utime(weights, (1_700_000_000, 1_700_000_000))
    partial = write(tmp_path / f"hub/models--owner--model/blobs/{REVISION}-tokenizer.json.incomplete", 500)
    (tmp_path / "hub/.locks/models--owner--model").mkdir(parents=True)
    state = write(home / f"prompts/{KEY}.bin")

    with Terminal("clean", size=(24, 200)) as terminal:
        for question, answer in (
            (r"\(not converted yet\)\nFree 2\.0 kB", "y"),
            ("Free 500 bytes", "y"),
            ("Free 1", ""),
        ):
            terminal.expect(question)
            terminal.type(f"{answer}\r")
        assert terminal.exit_code() == 0
        assert terminal.text.endswith("Freed 2.5 kB.")
    assert (weights.exists(), partial.exists(), state.exists()) == (False, False, True)
