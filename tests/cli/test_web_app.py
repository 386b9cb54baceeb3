"""The page at /, and --ui with a stand-in for Node.js. tools/check/browser_check.py runs the real app."""

import os
import shutil
import sys

import pytest
from api_calls import refusal_of
from harness import refusal, request, served, wait_for

import dspark
from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine import web_app
from dspark.runtime.engine.web_app import FOLDER_IN_WHEEL, app_folder
from dspark.runtime.launch.serving import prepare_serving
from dspark.runtime.settings.run import RunSettings

NPM = """
import os, pathlib, sys
assert pathlib.Path("package-lock.json").is_file()
assert "#lib/dspark.ts" in pathlib.Path("src/lib/services/chat.service.ts").read_text(encoding="utf-8")
assert pathlib.Path("src/lib/dspark.ts").is_file()
with open(os.environ["CALLS"], "a") as calls:
    print(*sys.argv[1:4], file=calls)
if sys.argv[1] == os.environ.get("FAILING"):
    sys.exit("npm error network unreachable")
if sys.argv[1] == "run":
    (assets := pathlib.Path(os.environ["LLAMA_UI_OUT_DIR"], "_app", "immutable")).mkdir(parents=True)
    (assets / "app.js").write_text("script")
    (assets.parents[1] / "index.html").write_text("the app")
    (assets.parents[1] / "service-worker.js").write_text("a worker that stays")
    (assets.parents[1] / "sw.js").write_text(pathlib.Path("static/sw.js").read_text())
"""


def write_program(path, code):
    path.write_text(f"#!{sys.executable}\n{code}")
    path.chmod(0o755)


@pytest.fixture
def programs(tmp_path, home, engine, monkeypatch):
    """First on PATH. The app that they build stays out of the user's own engines."""
    (home / "engines").unlink()
    monkeypatch.setenv("DSPARK_ENGINE", str(engine))
    write_program(tmp_path / "node", "print('v22.17.0')")
    write_program(tmp_path / "npm", NPM)
    write_program(tmp_path / "browser", "import sys; open(sys.argv[0] + '.url', 'w').write(sys.argv[1])")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("BROWSER", str(tmp_path / "browser"))
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return tmp_path


def test_without_the_app_a_page_names_the_url_and_the_models(engine, small, tmp_path):
    (other := tmp_path / "a<b.gguf").symlink_to(small.target)
    with served(small.target, other, small.awq) as (_, url):
        page = request(url)
    assert all(text in page for text in (f"{url}/v1", "<code>target</code>", "a&lt;b", "dspark serve --ui"))
    assert f"--port {url.rpartition(':')[2]} " in page and f" {small.awq}" in page


def test_with_a_key_the_page_keeps_the_models_to_itself(engine, small, monkeypatch):
    monkeypatch.setenv("DSPARK_API_KEY", "secret")
    with served(small.target) as (_, url):
        page = request(url)
    assert ("needs an API key" in page, "target" in page) == (True, False)


def test_the_app_is_built_once_and_opened_and_only_its_own_page_gets_in(programs, small, monkeypatch):
    with served(small.target, "--ui") as (_, url):
        assert request(url) == "the app"
        opened = programs / "browser.url"
        assert wait_for(lambda: opened.is_file() and opened.read_text()) == url

    monkeypatch.setenv("DSPARK_API_KEY", "secret")
    with served(small.target, "--ui") as (_, url):
        key = {"Authorization": "Bearer secret"}
        assert request(f"{url}/_app/immutable/app.js") == "script"
        assert "unregister()" in request(f"{url}/service-worker.js")
        assert refusal_of(f"{url}/props", None, {"Origin": url})[0] == 401
        assert request(f"{url}/props", None, key | {"Origin": url})["ui"]
        assert refusal_of(f"{url}/props", None, key | {"Origin": "http://127.0.0.1:3000"})[0] == 403
    assert (programs / "calls").read_text().splitlines() == ["ci --include=dev --legacy-peer-deps", "run build"]


def test_python_serves_the_app_and_opens_no_browser(programs, small):
    with dspark.serve(small.target, ui=True) as server:
        assert request(server.client.url) == "the app"
    assert not (programs / "browser.url").exists()


def test_a_failed_build_names_its_cause_and_leaves_no_app(programs, small, monkeypatch):
    monkeypatch.setenv("FAILING", "ci")
    assert "network unreachable" in refusal("serve", small.target, "--port", 0, "--ui")
    assert not [path for path in app_folder().parent.iterdir() if path.is_dir()]

    write_program(programs / "node", "print('v20.20.2')")
    assert "Node.js 22.17 or newer" in refusal("serve", small.target, "--port", 0, "--ui")


def test_a_changed_patch_makes_another_app(tmp_path, monkeypatch):
    before = app_folder()
    monkeypatch.setattr(web_app, "APP_PATCHES", shutil.copytree(web_app.APP_PATCHES, tmp_path / "app"))
    assert app_folder() == before
    next((tmp_path / "app").glob("*.patch")).write_text("changed")
    assert app_folder() != before


def test_a_wheels_app_is_served_unless_it_is_turned_off(programs, small, monkeypatch):
    monkeypatch.setattr(paths, "ENGINE", programs)
    (app := programs / FOLDER_IN_WHEEL).mkdir()
    (app / "index.html").touch()
    options = {"host": "127.0.0.1", "port": 0, "api_key_file": None, "allow_origin": None, "parallel": 1, "idle": 0}
    for ui, expected in ((None, app), (True, app), (False, None)):
        (launch,), _ = prepare_serving([RunSettings(str(small.target))], REPORTER, extra=(), ui=ui, **options)
        assert launch.web_app == expected
    assert not (programs / "calls").exists()
