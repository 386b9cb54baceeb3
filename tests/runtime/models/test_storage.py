"""list, rm and clean, against the mock Hub."""

import json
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
from dspark.runtime.engine.build import build, engine_folder, work_folder
from dspark.runtime.engine.toolchain import zig_folder
from dspark.runtime.files import human_size, sha256_of, whole_file
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.models import ownership
from dspark.runtime.models.checksums import record_checksum
from dspark.runtime.models.cleanup import old_builds
from dspark.runtime.models.demo import unpack_draft
from dspark.runtime.models.inventory import prompt_states

with_hub = pytest.mark.usefixtures("hub")
KEY, DATE = "0123456789ab", "202501311845"
PROMPT = f"prompts/{'a' * 16}-{'b' * 16}.prompt"
TRAILER = b"dspark-prompt 2 " + b"a" * 16


@pytest.fixture(autouse=True)
def own_home(home):
    """The usual test home links to engines and sources that last, which clean must not be let loose on."""
    for name in ("engines", "sources"):
        (home / name).unlink()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir() and path.suffix != ".lock"}


def write(path, size=1000, start=b"", end=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(start.ljust(size - len(end), b" ") + end)
    return path


def write_requirement(folder, package):
    return write(folder / "requirement.txt", start=f"{package}==1.0 --hash=sha256:{'e' * 64}".encode())


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0), follow_symlinks=False)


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
    record_checksum(damaged := write(home / f"models/smollm2-135m-f16-{KEY}.gguf"))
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
    record_checksum(stored)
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
    (draft := paths.stored("models") / "tmpab_12345").mkdir()
    unpack_draft(paths.DEMO_DRAFT, draft)
    write(home / "models/tmp12345678/.readable.gguf.7.partial")
    write(home / f"models/.m-w4-{KEY}.gguf.0.partial/bf16.gguf")
    write(write_requirement(home / "sources/tmpabcdefgh", "llama-cpp-python").parent / "pip-unpack-x/a.tar.gz")
    age(home)
    write(home / (in_use := "models/tmpjustmade/.readable.gguf.7.partial"))
    dspark("clean", "--yes")
    assert files_in(home) == {in_use}


def test_files_that_only_look_like_ours_stay(small, home):
    stored = Path(dspark("convert", small.awq).stdout.strip())
    before = files_in(home)
    names = [f"prompts/review-{DATE}.txt", f"prompts/{KEY}/system.md", PROMPT, PROMPT.replace(".prompt", ".partial")]
    names += [
        "models/tmp_trained/config.json",
        "models/tmp_trained/model.safetensors",
        f"models/demo-dspark-{KEY}.gguf",
    ]
    names += [
        f"models/.a-{KEY}.gguf.old.partial",
        f"engines/dspark-cpu-{DATE}/llama-server",
        f"engines/ui-{KEY}/index.html",
    ]
    names += [f"engines/stock-prices-{KEY}.log", f"engines/dspark-cpu-{KEY}.log", f"engines/dspark-cpu-{KEY}/llama.txt"]
    names += [f"engines/stock-cpu-{KEY}.work/source/a.c", "sources/llama-cpp-python-0.2.90.tar.gz"]
    names += ["sources/zig-0.1.0/ziglang/zig", "sources/tmpabcdefgh/requirement.txt"]
    for name in names:
        write(home / name, start=b"mine")
    for name in (f"awq-{DATE}.gguf", f"awq-w4-{KEY}.gguf", f"backup-{stored.name}"):
        shutil.copy(stored, home / "models" / name)
    (home / f"models/smollm2-135m-{KEY}.gguf").symlink_to(small.target)
    (home / "models/tmp_emptied").mkdir()
    age(home)
    own = files_in(home) - before

    assert dspark("clean", "--yes").stdout == "There is nothing to free.\n"
    assert "Nothing is stored" in refusal("rm", "demo")
    dspark("rm", small.awq)
    assert files_in(home) == own


def test_writing_a_file_removes_only_its_own_leftovers(tmp_path):
    ours, own = write(tmp_path / ".out.7.partial"), write(tmp_path / ".out.notes.partial")
    age(tmp_path)
    with whole_file(tmp_path / "out") as partial:
        partial.touch()
    assert (ours.exists(), own.exists()) == (False, True)


def test_a_baselines_file_is_known_by_its_lock(small, home):
    shutil.copy(small.target, paths.stored("models") / f"awq-q4_0-{KEY}.gguf")
    write(paths.stored("locks") / f"{KEY}.lock", 0)
    dspark("rm", "awq")
    assert not files_in(home)


def test_the_prompt_files_of_a_real_engine_are_known(serve, small):
    with serve(small.target, prompt_cache=(folder := paths.stored("prompts")), threads=1) as server:
        server.complete([0, *range(40, 290)], 1, grammar='root ::= "a"')
    (file,) = folder.iterdir()
    (partial := file.with_suffix(".partial")).write_bytes(file.read_bytes()[:100])
    assert set(prompt_states()[0].parts) == {file, partial}


def test_a_source_archive_is_freed_only_if_a_release_pinned_it(home, monkeypatch):
    lock = load_lockfile()
    assert ownership.RELEASED_ARCHIVES[f"{lock.engine.package}-{lock.engine.version}.tar.gz"] == lock.engine.sha256
    old = write(home / f"sources/{lock.engine.package}-0.1.tar.gz")
    monkeypatch.setitem(ownership.RELEASED_ARCHIVES, old.name, sha256_of(old))
    assert [item.path for item in old_builds(lock)] == [old]
    write(old, start=b"edited")
    assert not old_builds(lock)


@with_hub
def test_list_as_json_counts_files_that_another_program_downloaded(small, tmp_path):
    assert json.loads(dspark("list", "--json").stdout) == []
    (folder := snapshot(tmp_path, W4)).mkdir(parents=True)
    (folder / "model.safetensors").symlink_to(small.awq / "model.safetensors")
    stored = Path(dspark("convert", "minicpm5-2b-w4").stdout.strip())
    converted, checkpoint = json.loads(dspark("list", "--json").stdout)
    names = {"models": ["minicpm5-2b"], "part": "minicpm5-2b-w4"}
    assert converted == names | {"type": "w4", "bytes": stored.stat().st_size, "path": str(stored)}
    assert checkpoint["bytes"] == sum(file.stat().st_size for file in folder.iterdir())


def test_clean_frees_old_builds_only(home, monkeypatch):
    monkeypatch.delenv("DSPARK_ENGINE", raising=False)
    for stock in (False, True):
        write(engine_folder(stock) / "llama-server")
        write(engine_folder(stock) / "llama-quantize")
        assert build(stock) == engine_folder(stock)
    engines, pin = home / "engines", load_lockfile().engine
    monkeypatch.setenv("DSPARK_ENGINE", str(write(engines / f"dspark-cpu-{'c' * 12}/llama-server").parent))
    for path in (f"engines/dspark-cpu-{'b' * 12}.work/source/ggml/a.c", f"engines/dspark-cpu-{KEY}/notes.txt"):
        write(home / path)
    write(work_folder(stock=False) / "source/ggml/a.c")
    write(home / f"sources/{pin.package}-{pin.version}.tar.gz")
    write(home / f"models/.new-{KEY}.gguf.7.partial")
    kept = files_in(home)

    old = [
        f"engines/dspark-cpu-{KEY}/llama-server",
        f"engines/dspark-cpu-{KEY}.log",
        PROMPT,
        f"engines/ui-{KEY}/LICENSE",
    ]
    old += [
        f"engines/ui-{KEY}/_app/a.js",
        f"engines/stock-cpu-{KEY}.work/source/ggml/a.c",
        f"models/.a-{KEY}.gguf.7.partial",
    ]
    for path in old:
        os.utime(write(home / path, start=b"-- The ggml authors", end=TRAILER), (0, 0))
    assert "prompt state 1.0 kB" in dspark("list").stderr
    with FileLock(engines / f"dspark-cpu-{'b' * 12}.lock"):  # as during a build
        assert "add --yes" in refusal("clean")
        assert files_in(home) == kept | set(old)
        assert dspark("clean", "--yes").stdout == "Freed 7.0 kB.\n"
    assert files_in(home) == kept
    assert not (engines / f"ui-{KEY}").exists()


def test_clean_frees_zig_once_no_build_needs_it(home):
    no_compiler = {name: value for name, value in os.environ.items() if name != "CXX"} | {"PATH": ""}
    current, own = write(zig_folder() / "ziglang/zig"), write(home / "sources/zig-notes/ziglang/zig")
    old = [write(home / f"sources/{name}/ziglang/zig") for name in ("zig-0.1.0", "zig.partial")]
    for program in (current, *old):
        write_requirement(program.parents[1], "ziglang")
    assert "engines 6.0 kB" in dspark("list").stderr

    assert dspark("clean", "--yes", env=no_compiler).stdout == "Freed 4.0 kB.\n"
    assert current.exists() and not any(path.exists() for path in old)
    with FileLock(paths.stored("engines") / f"dspark-cpu-{KEY}.lock"):  # as during a build
        assert "It stays" in dspark("clean", "--yes").stderr
    assert dspark("clean", "--yes").stdout == "Freed 2.0 kB.\n"
    assert own.exists() and not current.exists()


def test_clean_asks_and_reads_a_download_record_of_version_1(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the sample's cache is a relative path
    shutil.copy(ROOT / "tests/formats/download-v1.json", paths.stored("downloads"))
    weights = write(tmp_path / f"hub/models--owner--model/snapshots/{REVISION}/model.safetensors", 2000)
    os.utime(weights, (1_700_000_000, 1_700_000_000))
    partial = write(tmp_path / f"hub/models--owner--model/blobs/{REVISION}-tokenizer.json.incomplete", 500)
    (tmp_path / "hub/.locks/models--owner--model").mkdir(parents=True)
    state = write(home / PROMPT, end=TRAILER)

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
