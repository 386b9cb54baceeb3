"""The parts of the manual that can be checked against the code."""

import re

import pytest
import typer
from harness import ROOT

from dspark.cli.app import make_app
from dspark.cli.chat.slash_commands import COMMANDS as SLASH_COMMANDS
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.settings.table import SETTINGS

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("patches/**/README.md")), *sorted(ROOT.glob("docs/*.md"))]
PYTHON = "".join(
    file.read_text(encoding="utf-8") for name in ("cli", "convert", "runtime") for file in (ROOT / name).rglob("*.py")
)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_from(page, names, form):
    assert names
    text = (ROOT / page).read_text(encoding="utf-8")
    return sorted({name for name in names if form.format(name) not in text})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert not missing_from("README.md", [page.name for page in (ROOT / "docs").glob("*.md")], "(docs/{}")


def test_every_command_and_flag_is_described():
    commands = typer.main.get_command(make_app(None)).commands
    assert not missing_from("docs/commands.md", commands, "`{}")

    flags = {name for command in commands.values() for option in command.params for name in option.opts}
    manual = "".join(map(prose, PAGES))
    assert not {flag for flag in flags if flag.startswith("--")} - set(re.findall(r"--[a-z-]+", manual))


def test_every_setting_is_listed():
    assert not missing_from("docs/settings.md", [name.replace("_", "-") for name in SETTINGS], "`{}`")


def test_every_slash_command_is_listed():
    assert not missing_from("docs/chat.md", SLASH_COMMANDS, "| `{}")


def test_every_pinned_pair_is_listed():
    assert not missing_from("docs/models.md", load_lockfile().pairs, "| `{}` |")


def test_every_variable_is_listed():
    assert not missing_from("docs/commands.md", re.findall(r'"(DSPARK_[A-Z_]*[A-Z])"', PYTHON), "`{}")


def test_every_stored_folder_is_listed():
    assert not missing_from("docs/storage.md", re.findall(r'\bstored\("(\w+)"\)', PYTHON), "`{}/`")


def test_every_tool_is_listed():
    tools = [tool.relative_to(ROOT / "tools").as_posix() for tool in (ROOT / "tools").rglob("*.py")]
    assert not missing_from("docs/architecture.md", tools, "`{}`")
