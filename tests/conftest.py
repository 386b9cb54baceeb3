"""Every test has a home of its own. Downloads are the user's, and test engines last, so that each is made only once."""

import functools
import os
import shutil
import signal
from types import SimpleNamespace

# Every core has a worker, so more threads would only spin. NumPy and PyTorch read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import pytest
import tiny
from filelock import FileLock
from gpu_fixtures import NO_GPU, built_gpu, gpu, gpu_environment  # noqa: F401
from harness import ROOT, serving
from hypothesis import settings
from keeping import kept
from mock_hub import hub  # noqa: F401

from dspark.convert.conversion import convert
from dspark.runtime import paths
from dspark.runtime.engine.build import CMAKE_FLAGS, IMATRIX, QUANTIZE, build
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import fetch_source, unpack_source, update_tree
from dspark.runtime.files import sha256_of
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.models.resolve import find_model
from dspark.runtime.models.store import stored_gguf

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
# Background jobs ignore SIGINT and nohup ignores SIGHUP. The commands under test would inherit that, but not a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

SHARED = {"engines": paths.stored("test-engines"), "sources": paths.stored("sources")}


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=["vulkan", "cuda", "hip"], help="run the GPU tests on a real one, not lavapipe")


def slow_modules():
    lines = (ROOT / "tests/slow.txt").read_text(encoding="utf-8").splitlines()
    return [(ROOT / "tests" / line).resolve() for line in lines if not line.startswith("#")]


def pytest_collection_modifyitems(items):
    """Slow modules start first, so that no worker is left alone with one at the end."""
    ranks = {module: rank for rank, module in enumerate(slow_modules())}
    if gone := [module for module in ranks if not module.is_file()]:
        raise pytest.UsageError(f"tests/slow.txt names {gone[0]}, which is gone. Correct or remove that line.")
    items.sort(key=lambda item: ranks.get(item.path.resolve(), len(ranks)))
    for item in items:
        if item.path.resolve() in ranks or {"built_gpu", "stock_simple", "smol"} & set(item.fixturenames):
            item.add_marker("slow")
        for marker, fixtures in (("engine", {"engine", "stock_simple"}), ("hub", {"smol"})):
            if fixtures & set(item.fixturenames):
                item.add_marker(marker)


def make_home(folder):
    folder.mkdir()
    for name, shared in SHARED.items():
        (folder / name).symlink_to(shared, target_is_directory=True)
    return folder


@pytest.fixture(scope="session", autouse=True)
def session_home(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("DSPARK_", "LLAMA_"))]:
            if name != "DSPARK_ENGINE":
                patch.delenv(name)
        for name, value in ({} if request.config.getoption("gpu") else NO_GPU).items():
            patch.setenv(name, value)
        for name in ("OLLAMA_MODELS", "DSPARK_LMSTUDIO_MODELS"):
            patch.setenv(name, str(tmp_path_factory.mktemp("no-models")))
        patch.setenv("DSPARK_CONFIG", os.devnull)
        patch.setenv("DSPARK_HOME", str(folder := make_home(tmp_path_factory.mktemp("session") / "home")))
        yield folder


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DSPARK_HOME", str(folder := make_home(tmp_path_factory.mktemp("test") / "模型 é test")))
    return folder


@pytest.fixture(autouse=True)
def chats(tmp_path_factory, monkeypatch):
    """The folder of saved chats, which does not exist yet."""
    monkeypatch.setenv("DSPARK_CHATS", str(folder := tmp_path_factory.mktemp("data") / "chats"))
    return folder


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The settings file, empty so far."""
    (path := tmp_path / "config.toml").touch()
    monkeypatch.setenv("DSPARK_CONFIG", str(path))
    return path


@pytest.fixture(scope="session")
def engine():
    return build(tools=[QUANTIZE, IMATRIX]).resolve()


@pytest.fixture(scope="session")
def upstream(tmp_path_factory):
    """The pristine llama.cpp source."""
    pin, tree = load_lockfile().engine, tmp_path_factory.mktemp("upstream")
    unpack_source(fetch_source(pin), pin, tree)
    return tree


@pytest.fixture(scope="session")
def patched(tmp_path_factory):
    """The source that the engine is built from."""
    update_tree(tree := tmp_path_factory.mktemp("patched") / "source", is_patched=True)
    return tree


@pytest.fixture(scope="session")
def stock_simple(upstream):
    """Stock llama.cpp's smallest program that generates text. Unoptimised, which is several times quicker to build."""
    work = SHARED["engines"] / f"test-stock-{load_lockfile().engine.sha256[:12]}"
    program = work / "build" / "bin" / "llama-simple"
    flags = ("-DCMAKE_BUILD_TYPE=None", "-DLLAMA_BUILD_EXAMPLES=ON", "-DLLAMA_BUILD_TOOLS=OFF", "-DGGML_NATIVE=OFF")
    with FileLock(work.with_suffix(".lock")):  # another worker may be building it
        if not program.is_file():
            shutil.copytree(upstream, work / "source", dirs_exist_ok=True)
            compile_tree(work, CMAKE_FLAGS + flags, ("llama-simple",), work / "build.log")
            shutil.rmtree(work / "source")
    return program


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct's checkpoint."""
    with find_model("demo").source.opened() as folder:
        return folder


@pytest.fixture(scope="session")
def demo(smol, session_home):
    """Stored in the session's home. It is converted again only when the code that converts it has changed."""
    model = find_model("demo")

    def stored(home):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DSPARK_HOME", str(home))
            return SimpleNamespace(
                target=stored_gguf(model.source), draft=stored_gguf(model.draft, target=model.source)
            )

    code = sorted(
        file for part in ("convert", "runtime/modelfile", "runtime/models") for file in (ROOT / part).rglob("*.py")
    )
    inputs = [*code, *sorted(paths.DEMO_DRAFT.iterdir()), paths.LOCK]
    converted = kept(stored, np.__version__, [sha256_of(file) for file in inputs])
    for name in ("models", "checksums"):
        shutil.copytree(converted / name, session_home / name, dirs_exist_ok=True)
    return stored(session_home)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tiny AWQ target and its draft, as checkpoints and as w4 files. Read only."""
    root = tmp_path_factory.mktemp("small")
    _, weights = tiny.write_awq(root / "awq")
    draft_weights = tiny.write_draft(root / "dspark")
    convert(root / "awq", root / "target.gguf")
    convert(root / "dspark", root / "draft.gguf", target=root / "awq")
    return SimpleNamespace(
        awq=root / "awq",
        dspark=root / "dspark",
        target=root / "target.gguf",
        draft=root / "draft.gguf",
        weights=weights,
        draft_weights=draft_weights,
    )


@pytest.fixture(scope="session")
def serve(engine, tmp_path_factory):
    """`with serve(target, draft, *flags, **launch_settings) as server`."""
    return functools.partial(serving, engine, tmp_path_factory.mktemp("logs"))
