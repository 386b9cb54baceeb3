"""Edit the engine in a git work tree, and export the result to patches/. See patches/README.md."""

import argparse
import shutil
import subprocess
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PATCHED_FLAGS, PROGRAMS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import fetch_source, patch_series, unpack_source
from dspark.runtime.lockfile import load_lockfile

OVERLAY = paths.PATCHES / "overlay"


def git(tree: Path, *arguments: str | Path) -> str:
    return subprocess.run(["git", *arguments], cwd=tree, check=True, stdout=subprocess.PIPE, text=True).stdout


def checkout(tree: Path) -> None:
    """The pristine source as `base`, a commit per patch, and the overlay untracked."""
    pin = load_lockfile().engine
    tree.mkdir(parents=True)
    unpack_source(fetch_source(pin, REPORTER), pin, tree)
    git(tree, "init", "--quiet")
    git(tree, "add", "--all", "--force")
    git(tree, "commit", "--quiet", "--message", "base")
    git(tree, "tag", "base")
    shutil.copytree(OVERLAY, tree, dirs_exist_ok=True)
    git(tree, "am", "--3way", *patch_series())


def export(tree: Path) -> None:
    if changed := git(tree, "status", "--short", "--untracked-files=no"):
        raise SystemExit(f"Commit these edits of upstream files first:\n{changed}")
    added = git(tree, "ls-files", "--others", "--", "*dspark*").splitlines()

    shutil.rmtree(OVERLAY, ignore_errors=True)
    for name in (name for name in added if "__pycache__" not in name):
        (OVERLAY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(tree / name, OVERLAY / name)
    for patch in patch_series():
        patch.unlink()
    series = (paths.PATCHES / "series").resolve()
    git(tree, "format-patch", "--zero-commit", "--no-signature", "--no-numbered", "--output-directory", series, "base")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["checkout", "build", "export"])
    parser.add_argument("work", type=Path, nargs="?", default=Path("engine-work"))
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    if arguments.action == "build":
        print(compile_tree(work, PATCHED_FLAGS, PROGRAMS, work / "build.log", REPORTER))
    else:
        {"checkout": checkout, "export": export}[arguments.action](work / "source")


if __name__ == "__main__":
    main()
