"""Edit the engine in a git work tree, and export the result to patches/. See patches/README.md."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import PATCHED_FLAGS, PROGRAMS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import fetch_source, patch_series, unpack_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import load_lockfile

OVERLAY_PATTERN = "*dspark*"


def git(tree: Path, *arguments: str | Path, **variables: str) -> str:
    result = subprocess.run(
        ["git", *arguments],
        cwd=tree,
        env=os.environ | variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if result.returncode:
        raise DsparkError(f"git {arguments[0]} failed in {tree}:", (result.stdout + result.stderr).strip())
    return result.stdout.strip()


def commit_pinned_source(tree: Path) -> str:
    """Stores the source that models.lock pins as a commit without parents, whose message names the pin."""
    pin = load_lockfile().engine
    with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
        (source := Path(scratch, "source")).mkdir()
        unpack_source(fetch_source(pin, REPORTER), pin, source)
        index = str(Path(scratch, "index"))
        git(tree, "add", "--all", "--force", GIT_INDEX_FILE=index, GIT_WORK_TREE=str(source))
        files = git(tree, "write-tree", GIT_INDEX_FILE=index)
    return git(tree, "commit-tree", files, "-m", f"{pin.package} {pin.version}", "-m", pin.sha256)


def require_finished(tree: Path) -> None:
    """Refuses a tree whose commits may not be the whole series, and points the tag `base` at its first commit."""
    if not (tree / ".git").is_dir():
        raise DsparkError(f"There is no work tree in {tree}.", "Run `checkout` first.")
    for folder, command in (("rebase-apply", "am"), ("rebase-merge", "rebase")):
        if (tree / ".git" / folder).exists():
            raise DsparkError(f"`git {command}` is unfinished in {tree}.", f"Run `git {command} --continue` there.")
    if not git(tree, "branch", "--show-current"):
        raise DsparkError(f"{tree} is not on its branch, so it may lack patches.", "Run `git switch series` there.")
    if changed := git(tree, "diff", "--name-only", "HEAD"):
        raise DsparkError(f"These upstream files have uncommitted edits:\n{changed}", "Commit them, or restore them.")
    git(tree, "tag", "--force", "base", git(tree, "rev-list", "--max-parents=0", "HEAD"))


def is_on_pinned_source(tree: Path) -> bool:
    return git(tree, "log", "-1", "--format=%b", "base") == load_lockfile().engine.sha256


def overlay_of(tree: Path) -> list[str]:
    names = git(tree, "ls-files", "-z", "--others", "--", OVERLAY_PATTERN).split("\0")
    return [name for name in names if name and "__pycache__" not in name]


def checkout(tree: Path) -> None:
    """Makes the work tree: the pinned source as `base`, a commit per patch, and the overlay untracked."""
    if tree.exists():
        raise DsparkError(f"{tree} exists already.", "Delete it, or name another folder.")
    # It gets its name only when whole, so that half a series is never exported.
    shutil.rmtree(partial := tree.with_suffix(".partial"), ignore_errors=True)
    partial.mkdir(parents=True)
    git(partial, "init", "--quiet", "--initial-branch", "series")
    git(partial, "config", "core.autocrlf", "false")
    # Or `git add --all` would commit the overlay while a conflict is resolved.
    (partial / ".git/info").mkdir(exist_ok=True)
    (partial / ".git/info/exclude").write_text(f"{OVERLAY_PATTERN}\n")
    git(partial, "tag", "base", commit_pinned_source(partial))
    git(partial, "reset", "--quiet", "--hard", "base")
    for patch in patch_series():
        try:
            git(partial, "am", "--quiet", patch)
        except DsparkError as error:
            raise DsparkError(
                f"The patch {patch.name} does not apply to the pinned source.",
                "To move the pin, run `checkout` with the old models.lock, then change it and run `rebase`.",
            ) from error
    shutil.copytree(paths.PATCHES / "overlay", partial, dirs_exist_ok=True)
    partial.rename(tree)


def rebase(tree: Path) -> None:
    """Moves the commits onto the source that models.lock pins now. With the old source at hand, git can merge."""
    require_finished(tree)
    if is_on_pinned_source(tree):
        raise DsparkError(f"{tree} is on the pinned source already.", "Change [engine] in models.lock first.")
    old, new = git(tree, "rev-parse", "base"), commit_pinned_source(tree)
    if taken := set(overlay_of(tree)) & set(git(tree, "ls-tree", "-rz", "--name-only", new).split("\0")):
        raise DsparkError(f"Upstream now has files named as ours are: {', '.join(sorted(taken))}", "Rename ours.")

    git(tree, "tag", "--force", "base", new)
    try:
        git(tree, "rebase", "--merge", "--onto", new, old)
    except DsparkError as error:
        if not (conflicts := git(tree, "diff", "--name-only", "--diff-filter=U")):
            raise
        raise DsparkError(
            f'"{git(tree, "log", "-1", "--format=%s", "REBASE_HEAD")}" conflicts with upstream in:\n{conflicts}',
            f"In {tree}, resolve that and run `git add --all && git rebase --continue`, "
            "or drop the patch with `git rebase --skip`. Then run `export`.",
        ) from error


def require_exportable(tree: Path) -> None:
    require_finished(tree)
    if not is_on_pinned_source(tree):
        raise DsparkError(f"{tree} is not on the source that models.lock pins.", "Run `rebase` first.")
    if added := git(tree, "diff", "--name-only", "--diff-filter=A", "base", "HEAD"):
        raise DsparkError(f"A commit adds these files:\n{added}", "New files stay untracked, as the overlay.")
    if strays := git(tree, "ls-files", "--others", "--exclude-standard"):
        raise DsparkError(f"These new files would be lost:\n{strays}", "Put `dspark` in their paths, or delete them.")
    if marked := git(tree, "log", "--format=%s", "-G", "^(<{7}|>{7}) ", "base..HEAD"):
        raise DsparkError(f"These commits have conflict markers:\n{marked}", "Correct them with `git rebase -i base`.")
    if re.search("^(fixup|squash|amend)! ", git(tree, "log", "--format=%s", "base..HEAD"), re.MULTILINE):
        raise DsparkError("A fixup is not folded into its patch yet.", "Run `git rebase -i --autosquash base`.")


def export(tree: Path) -> None:
    """Replaces overlay/ and series/ with what the work tree holds."""
    require_exportable(tree)
    with tempfile.TemporaryDirectory() as scratch:
        overlay, series = Path(scratch, "overlay"), Path(scratch, "series")
        overlay.mkdir()
        for name in overlay_of(tree):
            (overlay / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tree / name, overlay / name)
        git(tree, "format-patch", "--zero-commit", "--no-signature", "--no-numbered", "-o", series, "base")

        kept = {patch.name.partition("-")[2] for patch in series.iterdir()}
        for patch in patch_series():
            if patch.name.partition("-")[2] not in kept:
                REPORTER.note(f"No longer in the series: {patch.name}")
        for folder in (overlay, series):
            shutil.rmtree(paths.PATCHES / folder.name)
            shutil.move(folder, paths.PATCHES / folder.name)


def build(tree: Path) -> None:
    """Compiles the work tree as it is, and prints the folder of llama-server."""
    print(compile_tree(tree.parent, PATCHED_FLAGS, PROGRAMS, tree.parent / "build.log", REPORTER))


def main() -> None:
    actions = {action.__name__: action for action in (checkout, build, rebase, export)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("work", type=Path, nargs="?", default=Path("engine-work"), help="default: engine-work")
    arguments = parser.parse_args()
    try:
        actions[arguments.action](arguments.work.resolve() / "source")
    except DsparkError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
