"""The package as users get it."""

import os
import subprocess
import sys

import pytest
from harness import ROOT, dspark

from dspark.runtime.engine.source import overlay_files, patch_series


def run(*command, **options):
    result = subprocess.run(
        [sys.executable, *map(str, command)], capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a wheel that was built from the sdist."""
    folder = tmp_path_factory.mktemp("package")
    run("-m", "build", "--outdir", folder, ROOT, cwd=folder)
    run("-m", "pip", "install", "--no-deps", "--target", folder / "site", next(folder.glob("*.whl")))
    return folder / "site"


def test_the_wheel_holds_the_patches_the_draft_and_the_notices(installed):
    assert {path.name for path in installed.iterdir() if "dist-info" not in path.name} == {"bin", "dspark"}
    patches = [file.resolve().relative_to(ROOT.resolve()) for file in (*overlay_files(), *patch_series())]
    assert all((installed / "dspark" / name).is_file() for name in [*patches, "models.lock", "__init__.py", "py.typed"])
    assert 0 < (installed / "dspark/runtime/models/demo-draft/weights.npz").stat().st_size < 25e6
    assert {path.name for path in installed.glob("*.dist-info/licenses/*")} == {"LICENSE", "NOTICE"}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a checkout")
def test_a_checkout_as_git_makes_it_on_windows_installs_the_same_files(installed, tmp_path):
    git = ["git", "-c", "core.symlinks=false", "-c", "core.autocrlf=true", "checkout-index", "--all"]
    subprocess.run([*git, f"--prefix={tmp_path}/checkout/"], cwd=ROOT, check=True)
    run("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", tmp_path / "checkout")
    for name in ("__init__.py", "models.lock", "convert/quantize/calibration.txt", "patches/README.md"):
        assert (tmp_path / "site/dspark" / name).read_bytes() == (installed / "dspark" / name).read_bytes()


def test_the_wheel_chats_outside_the_checkout(installed, engine, smol, tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(installed)}}
    assert run("-c", "from dspark.runtime import paths; print(paths.PACKAGE)", **options).strip() == str(
        installed / "dspark"
    )
    question = ("-p", "What is the capital of France?", "--temperature", 0, "--max-tokens", 12)
    assert "Paris" in run(installed / "bin/dspark", "chat", "demo", *question, **options)


def test_a_warm_start_imports_nothing_heavy(engine, small):
    serve = ("serve", small.awq, "--draft", small.dspark, "--print-command")
    dspark(*serve)
    imports = dspark(*serve, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imports
    assert not {"numpy", "gguf", "huggingface_hub", "rich.progress"} & set(imports)
