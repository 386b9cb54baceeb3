"""Models that Ollama and LM Studio have stored, in stores that these tests build."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing

import gguf
import platformdirs
import pytest
import tiny
from harness import dspark, refusal, request, served
from mock_engine import MockEngine

from dspark.runtime.errors import DsparkError
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.modelfile import draft_match
from dspark.runtime.modelfile.header import Header, read_header
from dspark.runtime.models.other_stores import lookup
from dspark.runtime.models.other_stores import ollama as ollama_store
from dspark.runtime.models.resolve import find_model
from dspark.runtime.progress import Reporter
from dspark.runtime.settings.layers import load_settings
from dspark.runtime.settings.ollama import ollama_settings
from dspark.runtime.settings.run import run_settings

LIBRARY = "registry.ollama.ai/library"


def pull(store, place, **layers):
    """Returns the path of the first layer."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    tiny.write_json(manifest, {"schemaVersion": 2, "layers": listed or None})
    return listed and store / "blobs" / listed[0]["digest"].replace(":", "-")


def put(file, data=b"GGUF"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return file


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "stores/ollama"))
    monkeypatch.setenv("DSPARK_LMSTUDIO_MODELS", str(tmp_path / "stores/lm studio"))
    return tmp_path / "stores/ollama"


@pytest.fixture
def lm_studio(ollama):
    return ollama.with_name("lm studio")


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder, on a computer where no variable names a store."""
    for name in ("OLLAMA_MODELS", "DSPARK_LMSTUDIO_MODELS", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "SERVICE_FOLDERS", ())
    monkeypatch.setattr(ollama_store, "SERVICE_SETTINGS", tmp_path / "systemd")
    return tmp_path


def test_each_listed_name_runs_its_own_file(ollama, lm_studio):
    files = {
        "ollama:ann/mini": pull(ollama, "registry.ollama.ai/ann/mini/latest", model=b"1"),
        "ollama:hf.co/ann/Mini-GGUF:Q8_0": pull(ollama, "hf.co/ann/Mini-GGUF/Q8_0", model=b"2"),
        "ollama:mini": pull(ollama, f"{LIBRARY}/mini/latest", model=b"3"),
        "ollama:mini:1.5b": pull(ollama, f"{LIBRARY}/mini/1.5b", model=b"3"),
        "lmstudio:ann/A-GGUF/a-Q4_0": put(lm_studio / "ann/A-GGUF/a-Q4_0.gguf"),
        "lmstudio:bob/A-GGUF/a-Q4_0": put(lm_studio / "bob/A-GGUF/a-Q4_0.gguf"),
        "lmstudio:big-1.5B": put(lm_studio / "bob/Big/Q8/big-1.5B-00001-of-00002.gguf"),
    }
    for other in ("Q8/big-1.5B-00002-of-00002.gguf", "mmproj-f16.gguf", "._big.gguf", "downloading_big.gguf.part"):
        put(lm_studio / "bob/Big" / other)
    pull(ollama, f"{LIBRARY}/far/cloud")
    put(ollama / f"manifests/{LIBRARY}/broken/latest", b"{")

    rows = json.loads(dspark("list", "--json").stdout)
    assert {row["models"][0]: row["path"] for row in rows} == {name: str(file) for name, file in files.items()}
    files |= {"MINI:latest": files["ollama:mini"], "big-1.5b": files["lmstudio:big-1.5B"]}
    files |= {"lmstudio:bob/Big": files["lmstudio:big-1.5B"], "ollama:library/mini": files["ollama:mini"]}
    assert {name: find_model(name).source.path for name in files} == files


def test_a_pinned_name_and_a_folder_win_over_a_bare_name(ollama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    for name in ("demo", "mine"):
        blob = pull(ollama, f"{LIBRARY}/{name}/latest", model=b"1", system=b"Ollama's")
        assert not find_model(name).source.is_gguf and load_settings(name) == {}
        assert find_model(f"ollama:{name}").source.path == blob


@pytest.mark.parametrize(
    "name, message",
    [
        ("ollama:minni", "(?s)Ollama has no model minni.*Did you mean ollama:mini.*OLLAMA_MODELS"),
        ("lmstudio:mini", "LM Studio has no model mini"),
        ("lmstudio:A-GGUF", "lmstudio:ann/A-GGUF/a-Q4_0, lmstudio:ann/A-GGUF/a-Q8_0"),
        ("tuned", "has an ADAPTER"),
        ("far:cloud", "runs in the cloud"),
        ("gone", "is missing.\nGet it again: ollama pull gone"),
        ("broken", "is damaged"),
    ],
)
def test_what_cannot_run_is_explained(ollama, lm_studio, name, message):
    pull(ollama, f"{LIBRARY}/mini/latest", model=b"1")
    pull(ollama, f"{LIBRARY}/tuned/latest", model=b"1", adapter=b"2")
    pull(ollama, f"{LIBRARY}/far/cloud")
    pull(ollama, f"{LIBRARY}/gone/latest", model=b"3").unlink()
    put(ollama / f"manifests/{LIBRARY}/broken/latest", b"[]")
    for kind in ("Q4_0", "Q8_0"):
        put(lm_studio / f"ann/A-GGUF/a-{kind}.gguf")
    with pytest.raises(DsparkError, match=message):
        find_model(name)


def test_ollama_s_folder_is_its_usual_one_or_the_one_in_its_settings(user, monkeypatch):
    for name, folder in (("usual", ".ollama/models"), ("app", "app"), ("service", "big disk"), ("variable", "set")):
        pull(user / folder, f"{LIBRARY}/{name}/latest", model=b"1")
    assert list(lookup.borrowed_files()) == ["ollama:usual"]

    put(user / "systemd/ollama.service", b'[Service]\nEnvironment="OLLAMA_MODELS=/overridden"')
    lines = f'[Service]\nEnvironment="A=1" "OLLAMA_MODELS={user}/big disk"\n#Environment=OLLAMA_MODELS=/old\n'
    put(user / "systemd/ollama.service.d/override.conf", lines.encode())
    database = put(platformdirs.user_data_path("Ollama", appauthor=False) / "db.sqlite", b"")
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(f"PRAGMA journal_mode=WAL; CREATE TABLE settings AS SELECT '{user}/app' AS models")
    before = contents(user)
    assert list(lookup.borrowed_files()) == ["ollama:app", "ollama:service", "ollama:usual"]
    assert contents(user) == before

    monkeypatch.setenv("OLLAMA_MODELS", str(user / "set"))
    assert list(lookup.borrowed_files()) == ["ollama:variable"]


def test_lm_studio_s_folder_is_its_usual_one_or_the_one_in_its_settings(user):
    for name, folder in (("usual", ".lmstudio/models"), ("moved", "moved/models"), ("chosen", "模型")):
        put(user / folder / f"ann/repository/{name}.gguf")
    assert list(lookup.borrowed_files()) == ["lmstudio:usual"]
    put(user / ".lmstudio-home-pointer", f"{user}/moved\r\n".encode())
    assert list(lookup.borrowed_files()) == ["lmstudio:moved"]
    tiny.write_json(user / "moved/settings.json", {"downloadsFolder": str(user / "模型")})
    assert list(lookup.borrowed_files()) == ["lmstudio:chosen"]


def test_a_store_that_may_not_be_read_is_named(ollama, monkeypatch):
    def refuse(folder):
        raise PermissionError

    monkeypatch.setattr(os, "listdir", refuse)
    with pytest.raises(DsparkError, match=f"{ollama} cannot be read"):
        find_model("ollama:mini")


def test_a_chat_has_the_model_s_own_settings_below_the_user_s(ollama, small, tmp_path, monkeypatch, config):
    engine = MockEngine(tmp_path / "engine", monkeypatch)
    parameters = {"temperature": 0.3, "top_k": 7, "top_p": 0.5, "num_ctx": 512, "num_predict": 9, "seed": -1}
    parameters |= {"min_p": 4, "mirostat": 2, "stop": ["END"]}
    layers = {"system": "Sé breve.".encode(), "params": parameters, "template": b"{{ .Prompt }}", "messages": []}
    blob = pull(ollama, f"{LIBRARY}/mini/1b", model=small.target.read_bytes(), **layers)
    config.write_text("top-k = 3")
    result = dspark("chat", "mini:1b", "--top-p", "0.9", "-p", "Hi")

    sent = engine.requests[-1]
    assert engine.last_contents == ["Sé breve.", "Hi"]
    assert [sent.get(key) for key in ("temperature", "top_k", "top_p", "max_tokens", "seed")] == [0.3, 3, 0.9, 9, None]
    assert {str(blob), "512"} <= set(sent["arguments"])
    assert "min_p 4; mirostat 2; stop 'END'; its example messages; its template, in favour of the GGUF" in result.stderr
    assert "ChatML" in ollama_settings("mini:1b").note("mini:1b", Header({}, {}))


def test_a_server_has_the_system_prompt_and_nothing_touches_the_stores(engine, ollama, lm_studio, small, home):
    model = small.target.read_bytes()
    pull(ollama, f"{LIBRARY}/mini/1b", model=model, system=b"x" * 200, params={"num_predict": 2})
    put(lm_studio / "ann/A-GGUF/a.gguf", model)
    before = contents(ollama.parent)
    with served("ollama:mini:1b") as (_, url):
        body = {"model": "mini:1b", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
        usage = request(f"{url}/v1/chat/completions", body)["usage"]
    assert usage["prompt_tokens"] > 200 and usage["completion_tokens"] == 2
    assert not list(home.glob("models/*"))

    for name in ("ollama:mini:1b", "lmstudio:a"):
        assert "rm never deletes from" in refusal("rm", name)
    assert "never deletes your own files" in refusal("rm", lm_studio / "ann/A-GGUF/a.gguf")
    assert contents(ollama.parent) == before


def test_rm_frees_only_what_was_made_from_a_model(engine, ollama, home, tmp_path):
    tiny.write_target(tmp_path / "plain")
    dspark("convert", tmp_path / "plain", "-o", tmp_path / "plain.gguf")
    blob = pull(ollama, "hf.co/ann/mini/Q8_0", model=(tmp_path / "plain.gguf").read_bytes())
    assert str(home) in dspark("quantize", "ollama:hf.co/ann/mini:Q8_0", "--type", "q4_0").stdout
    dspark("rm", "ollama:hf.co/ann/mini:Q8_0")
    assert blob.exists() and not list(home.glob("models/*"))


def test_minicpm5_2b_is_known_by_its_shape(tmp_path):
    def is_it(layers):
        writer = gguf.GGUFWriter(tmp_path / "any.gguf", "llama")
        writer.add_block_count(layers)
        writer.add_embedding_length(2048)
        writer.add_feed_forward_length(6144)
        writer.add_head_count(16)
        writer.add_head_count_kv(2)
        writer.add_token_list(["a"] * 130560)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return draft_match.is_minicpm5_2b(read_header(tmp_path / "any.gguf"))

    assert is_it(layers=42) and not is_it(layers=24)


def test_minicpm5_2b_is_offered_its_draft_and_keeps_it_once_taken(hub, ollama, small, tmp_path, monkeypatch):
    class Notes(list, Reporter):
        note = list.append

    def start(**flags):
        return unplaced_launch(run_settings("ollama:mini", **flags), notes := Notes()).draft, "".join(notes)

    MockEngine(tmp_path / "engine", monkeypatch)
    blob = pull(ollama, f"{LIBRARY}/mini/latest", model=small.target.read_bytes())
    assert start() == (None, "")
    monkeypatch.setattr(draft_match, "MINICPM5_2B_SHAPE", {"block_count": tiny.LAYERS})
    monkeypatch.setattr(draft_match, "MINICPM5_VOCABULARY", tiny.VOCAB)
    draft, note = start()
    assert not draft and "--draft minicpm5-2b-dspark" in note and not hub.requests

    command = dspark("serve", "ollama:mini", "--draft", "minicpm5-2b-dspark", "--print-command").stdout
    taken, note = start()
    assert str(taken) in command and str(blob) in command and not note
    assert start(no_draft=True) == (None, "")


def test_a_chat_with_any_other_model_loads_none_of_this(small, tmp_path, monkeypatch):
    MockEngine(tmp_path / "engine", monkeypatch)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = dspark("chat", small.target, "-p", "Hi").stderr
    assert "dspark.runtime.models.resolve" in imported
    assert not [name for name in ("other_stores", "ollama", "models.adapters", "sqlite3", "numpy") if name in imported]
