"""The engine's folders, the direction of their includes, and the size of the series."""

import re
from collections import Counter

import pytest

from dspark.runtime import paths
from dspark.runtime.engine.source import overlay_files, patch_series

OVERLAY = paths.PATCHES / "overlay"
ROOTS = ("tools/server", "common", "src")
SERVER, COMMON, LLAMA = (f"{root}/dspark" for root in ROOTS)

# A folder includes only from the rows below its own. Any may include a library's hooks.h, which has declarations alone.
ROOMS = [
    {f"{SERVER}/hooks", f"{SERVER}/http", f"{SERVER}/router"},
    {f"{SERVER}/apis"},
    {f"{SERVER}/apis/{api}" for api in ("openai", "anthropic", "responses", "ollama")},
    {f"{SERVER}/apis/shared", SERVER},
    {f"{SERVER}/slots", f"{SERVER}/reply"},
    {f"{SERVER}/prompt", f"{SERVER}/guards"},
    {COMMON},
    {f"{COMMON}/draft", f"{COMMON}/chat"},
    {f"{COMMON}/draft/text"},
    {f"{COMMON}/sampling", f"{COMMON}/schedule", f"{COMMON}/schema"},
    {f"{COMMON}/pattern"},
    {f"{COMMON}/bounds", f"{COMMON}/options"},
    {f"{LLAMA}/{room}" for room in ("draft", "grammar", "graph", "load", "tokenizer")},
    {LLAMA},
]
ROW = {room: row for row, rooms in enumerate(ROOMS) for room in rooms}
SOURCES = [file for file in overlay_files() if file.relative_to(OVERLAY).as_posix().startswith(ROOTS)]


def room_of(file):
    return file.parent.relative_to(OVERLAY).as_posix()


def included_by(file):
    """Our files, as the compiler would find them."""
    root = next(root for root in ROOTS if room_of(file).startswith(root))
    folders = [file.parent, OVERLAY / root, *[OVERLAY / "common"] * (root == "tools/server")]
    for name in re.findall(r'#\s*include "(.*)"', file.read_text()):
        found = [(folder / name).resolve() for folder in folders]
        yield from [ours for path in found for ours in SOURCES if ours.resolve() == path][:1]


def test_every_folder_has_its_row():
    assert {room_of(file) for file in SOURCES} == set(ROW)


def test_includes_point_one_way():
    across = [(file, other) for file in SOURCES for other in included_by(file) if other.parent != file.parent]
    assert len(across) > 50
    upward = [
        f"{file.relative_to(OVERLAY)} includes {other.relative_to(OVERLAY)}"
        for file, other in across
        if ROW[room_of(other)] <= ROW[room_of(file)] and other.name != "hooks.h"
    ]
    assert not upward


def test_no_headers_include_each_other():
    left = {file: set(included_by(file)) for file in SOURCES}
    while done := {file for file, included in left.items() if not included & left.keys()}:
        left = {file: included for file, included in left.items() if file not in done}
    assert not left


def test_names_are_in_our_namespace():
    assert not [file.name for file in SOURCES if not re.search(r"namespace dspark\b|dspark::", file.read_text())]


def test_no_folder_is_crowded():
    ((folder, count),) = Counter(room_of(file) for file in overlay_files()).most_common(1)
    assert count <= 20, f"split {folder}"


@pytest.mark.parametrize(("files", "most"), [("", 150), ("server-context.cpp", 20), ("CMakeLists.txt", 10)])
def test_the_series_stays_small(files, most):
    diffs = [diff for patch in patch_series() for diff in patch.read_text().split("\n+++ b/")[1:]]
    hunks = sum(diff.count("\n@@ ") for diff in diffs if diff.partition("\n")[0].endswith(files))
    assert 0 < hunks <= most
    assert len(patch_series()) <= 25
