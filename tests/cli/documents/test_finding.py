import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dspark.cli.documents.finding import find_all, find_files
from dspark.runtime.errors import DsparkError

TREE = ["a.txt", "b.log", "src/a.txt", "src/b.log", "src/out/a.txt", "out/b.log", "out/src/a.txt"]
PATTERNS = ["*.log", "a.txt", "/a.txt", "out", "out/", "/out", "out/*", "out/**", "src/out", "**/src/a.txt", "*", "*/"]
IGNORE_FILES = st.lists(st.sampled_from([*PATTERNS, *(f"!{pattern}" for pattern in PATTERNS)]), max_size=4)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)


def found(name):
    return [path.as_posix() for path in find_files(name).files]


def test_a_folder_says_in_one_line_what_it_leaves_out():
    write({"p/b.py": b"b", "p/a/z.py": b"z", "p/__init__.py": b"", "p/logo.png": b"\x89PNG\0", "p/build/x": b"x"})
    write({"p/.gitignore": "build/\r\n".encode("utf-16"), "p/old.txt": "café".encode("cp1252"), "secret": b"s"})
    os.symlink("../secret", "p/link")
    os.mkfifo("p/pipe")
    assert found("p") == ["p/a/z.py", "p/b.py", "p/old.txt"]
    assert find_files("p").note == (
        "Left out: 2 binary (p/logo.png, p/pipe); 1 empty (p/__init__.py); 1 hidden (p/.gitignore); "
        "1 ignored by .gitignore (p/build); 1 linked (p/link)."
    )
    assert find_files("p/a").note is None


def test_a_folder_inherits_the_rules_of_its_repository_unless_it_is_ignored_itself():
    write({".gitignore": b"*.log\nout/", "src/a.py": b"a", "src/b.log": b"b", "src/c.key": b"c", "out/d.log": b"d"})
    assert len(found("src")) == 3
    write({".git/info/exclude": b"*.key"})
    assert found("src") == ["src/a.py"]
    assert found("out") == ["out/d.log"]


@pytest.mark.skipif(not shutil.which("git"), reason="Git is the reference")
@given(IGNORE_FILES, IGNORE_FILES)
@example(["out/*", "!b.log"], [])
@example(["out/**", "!*.log"], [])
@example(["out"], ["!out"])
@example(["*", "!*/", "!a.txt"], [])
def test_a_folder_ignores_what_git_does(outer, inner):
    with tempfile.TemporaryDirectory() as folder:
        rules = {".gitignore": "\n".join([*outer, "!kept"]), "src/.gitignore": "\n".join(inner)}
        write(
            {f"{folder}/{name}": text.encode() for name, text in (dict.fromkeys([*TREE, "kept"], "x") | rules).items()}
        )
        subprocess.run(["git", "init", "-q", folder], check=True)
        command = ["git", "-C", folder, "ls-files", "--others", "--exclude-per-directory=.gitignore"]
        expected = set(subprocess.check_output(command, text=True).split()) - rules.keys()
        assert {name.removeprefix(f"{folder}/") for name in found(folder)} == expected


def test_wildcards():
    write({"a.py": b"a", "empty.py": b"\n", "[old]/b.py": b"b", "[old]/deep/c.py": b"c"})
    assert found("*.py") == found("[ab].py") == ["a.py"]
    assert found("[old]/*.py") == ["[old]/b.py"]
    assert found("**/*.py") == found("**") == found("*") == ["[old]/b.py", "[old]/deep/c.py", "a.py"]
    assert find_all(["a.py", "*.py", os.path.abspath("a.py")]).files == [Path("a.py")]
    for name, message in [("*.md", r"No file matches \*\.md"), ("e*", r"1 empty \(empty\.py\)"), ("b", "no file at b")]:
        with pytest.raises(DsparkError, match=message):
            find_files(name)
