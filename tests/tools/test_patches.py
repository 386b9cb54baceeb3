"""tools/patches.py, with a few lines of text in place of llama.cpp."""

import hashlib
import io
import re
import runpy
import subprocess
import sys
import tarfile

import pytest
from harness import ROOT

from dspark.runtime import paths
from dspark.runtime.engine.source import patch_series, update_tree

LINES = "".join(f"line {number}\n" for number in range(1, 10))
FILES = {"a.c": LINES, "b.c": LINES, "src/c.c": LINES}


class Project:
    """A pinned source, three patches that each change line 5 of a file, and an overlay of one file."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.tree = folder / "work/source"

    def pin(self, version, files):
        archive = paths.stored("sources") / f"small-{version}.tar.gz"
        with tarfile.open(archive, "w:gz") as tar:
            for name, text in files.items():
                member = tarfile.TarInfo(f"top/engine/{name}")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        (self.folder / "models.lock").write_text(
            f'[engine]\npackage = "small"\nversion = "{version}"\nfolder = "engine"\nlicence = "MIT"\n'
            f'size = 1\nsha256 = "{digest}"\n[checkpoints]\n'
        )

    def run(self, action):
        self.monkeypatch.setattr(sys, "argv", ["patches.py", action, str(self.tree.parent)])
        runpy.run_path(str(ROOT / "tools/patches.py"), run_name="__main__")

    def refusal(self, action):
        before = self.exported()
        with pytest.raises(SystemExit) as caught:
            self.run(action)
        assert self.exported() == before
        return caught.value.code

    def shell(self, command):
        subprocess.run(command, shell=True, cwd=self.tree, check=True, capture_output=True)

    def exported(self):
        return {file: file.read_bytes() for file in paths.PATCHES.rglob("*") if file.is_file()}

    def as_users_get_it(self):
        update_tree(tree := self.folder / "users/source", is_patched=True)
        return {file.relative_to(tree).as_posix(): file.read_text() for file in tree.rglob("*") if file.is_file()}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_EDITOR", "true")
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DSPARK_LOCK", str(tmp_path / "models.lock"))
    monkeypatch.setattr(paths, "PATCHES", tmp_path / "patches")
    (paths.PATCHES / "series").mkdir(parents=True)
    (paths.PATCHES / "overlay").mkdir()

    project = Project(tmp_path, monkeypatch)
    project.pin(1, FILES)
    project.run("checkout")
    for name in FILES:
        (project.tree / name).write_text(LINES.replace("line 5", "ours"))
        project.shell(f"git commit -am 'Change {name}'")
    (project.tree / "src/dspark-new.c").write_text("new\n")
    project.run("export")
    return project


@pytest.fixture
def conflict(project):
    """Upstream changes a line near our first patch, and the very line of our second."""
    project.pin(2, FILES | {"a.c": LINES.replace("line 3", "near"), "b.c": LINES.replace("line 5", "theirs")})
    assert re.search(r'"Change b\.c" conflicts.*\nb\.c\n.*--continue', project.refusal("rebase"))
    return project


def subjects():
    return [re.search(r"Subject: \[PATCH\] (.*)", patch.read_text())[1] for patch in patch_series()]


def test_a_fresh_checkout_exports_the_same_bytes(project):
    before = project.exported()
    assert len(before) == 4
    project.tree = project.folder / "again/source"
    project.run("checkout")
    project.run("export")
    assert project.exported() == before


def test_the_pin_moves_through_a_conflict(conflict):
    assert "`git rebase` is unfinished" in conflict.refusal("export")
    assert "`git rebase` is unfinished" in conflict.refusal("rebase")

    (conflict.tree / "b.c").write_text(LINES.replace("line 5", "both"))
    conflict.shell("git add --all && git rebase --continue")
    conflict.run("export")
    assert subjects() == ["Change a.c", "Change b.c", "Change src/c.c"]
    assert conflict.as_users_get_it() == {
        "a.c": LINES.replace("line 3", "near").replace("line 5", "ours"),
        "b.c": LINES.replace("line 5", "both"),
        "src/c.c": LINES.replace("line 5", "ours"),
        "src/dspark-new.c": "new\n",
    }


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("git rebase --abort", "not on the source that models.lock pins"),
        ("git rebase --quit && git reset --hard", "may lack patches"),
        ("git add --all && git rebase --continue", "conflict markers:\nChange b.c"),
    ],
)
def test_a_conflict_that_was_not_resolved_is_not_exported(conflict, command, message):
    conflict.shell(command)
    assert message in conflict.refusal("export")


def test_an_aborted_rebase_can_start_again(conflict):
    conflict.shell("git rebase --abort")
    assert "Change b.c" in conflict.refusal("rebase")
    conflict.shell("git rebase --skip")
    conflict.run("export")
    assert subjects() == ["Change a.c", "Change src/c.c"]


def test_a_patch_that_upstream_took_is_dropped_and_named(project, capsys):
    project.pin(2, FILES | {"a.c": LINES.replace("line 5", "ours")})
    project.run("rebase")
    project.run("export")
    assert subjects() == ["Change b.c", "Change src/c.c"]
    assert "No longer in the series: 0001-Change-a.c.patch" in capsys.readouterr().err


def test_a_checkout_on_a_moved_pin_leaves_nothing_to_export(project):
    project.pin(2, FILES | {"b.c": LINES.replace("line 5", "theirs")})
    project.tree = project.folder / "again/source"
    assert re.search(r"(?s)0002-Change-b.*run `rebase`", project.refusal("checkout"))
    assert "no work tree" in project.refusal("export")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("echo more >> a.c", "uncommitted edits:\na.c"),
        ("echo new > helper.c", "would be lost:\nhelper.c"),
        ("git add --force src/dspark-new.c && git commit -m Add", "adds these files:\nsrc/dspark-new.c"),
        ("echo more >> a.c && git commit -a --fixup HEAD", "--autosquash"),
        ("git format-patch -1 --stdout | git am || true", "`git am` is unfinished"),
    ],
)
def test_unfinished_edits_are_not_exported(project, command, message):
    project.shell(command)
    assert message in project.refusal("export")


def test_nothing_in_the_work_tree_is_overwritten(project):
    assert "exists already" in project.refusal("checkout")
    assert "on the pinned source already" in project.refusal("rebase")
    project.pin(2, FILES | {"src/dspark-new.c": "theirs\n"})
    assert "src/dspark-new.c" in project.refusal("rebase")
    assert (project.tree / "src/dspark-new.c").read_text() == "new\n"
