"""One conversation about a small project, in each agent's own tools, and how to open each agent without a question."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Call = tuple[str, dict[str, Any]]

SHOP = '''"""Prices in a small shop."""

PRICES = {"tea": 3.5, "bread": 2.25, "cheese": 7.0, "apples": 0.4}


def total(basket):
    """The price of a basket, which maps names to amounts."""
    result = 0
    for name, amount in basket.items():
        result += PRICES[name] * amount
    return result


def cheapest():
    return min(PRICES, key=PRICES.get)
'''
FILES = {"shop.py": SHOP, "README.md": "# Shop\n\nIt adds up a basket. Prices are in euros, and include tax.\n"}
LOOP = "    result = 0\n    for name, amount in basket.items():\n        result += PRICES[name] * amount\n    return result"
SUM = "    return sum(PRICES[name] * amount for name, amount in basket.items())"
TESTS = "from shop import total\n" + "".join(
    f'\n\ndef test_{name}():\n    assert 0 < total({{"{name}": 2}}) <= 14\n' for name in ("tea", "bread", "cheese")
)
PLAN = ("Shorten the loop", "Write the tests", "Look at the result")
ERRAND = "Say in one sentence what the README promises."


class Tools(NamedTuple):
    read: Callable[[Path], Call]
    run: Callable[[str], Call]
    edit: Callable[[Path, str, str], Call]
    write: Callable[[Path, str], Call]
    plan: Call | None = None
    delegate: Call | None = None
    search: Call | None = None
    """For a tool that the agent holds back until it is asked for."""


class Reply(NamedTuple):
    thinking: str
    text: str
    calls: tuple[Call, ...] = ()
    is_loose: bool = False
    """Then it is not spelt as the template would: it has JSON's literals, and a blank line before its calls."""

    def written(self) -> str:
        """All that follows the thinking."""
        calls = "\n".join(self._call(*call) for call in self.calls)
        return self.text + ("\n" * (1 + self.is_loose) if self.text and calls else "") + calls

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        values = "".join(f'<param name="{key}">{self._value(value)}</param>' for key, value in arguments.items())
        return f'<function name="{name}">{values}</function>'

    def _value(self, value: Any) -> str:
        if isinstance(value, str):
            return f"<![CDATA[{value}]]>" if set(value) & set("<&\n") else value
        return json.dumps(value) if self.is_loose else str(value)


def conversation(tools: Tools, project: Path) -> dict[str, list[Reply]]:
    """The replies that follow each of the user's questions."""
    shop, readme, tests = (project / name for name in ("shop.py", "README.md", "test_shop.py"))
    plan, errand = tools.plan or tools.run("wc -l shop.py"), tools.delegate or tools.read(readme)
    return {
        "What does this project do?": [
            Reply("I do not know its files yet, so I should list them first.", "", (tools.run("ls -l"),)),
            Reply(
                "There are two files. Both are small, so I can read them together.",
                "I will read both files.",
                (tools.read(shop), tools.read(readme)),
            ),
            Reply("The code and the README agree. A short answer will do.", "It adds up the prices in a basket."),
        ],
        "Shorten the total function, and test it.": [
            Reply("That is three steps, which I should keep in view.", "First, the steps.", (plan,), is_loose=True),
            Reply("The loop only adds, so a generator in sum does the same.", "", (tools.edit(shop, LOOP, SUM),)),
            Reply("Each product needs a test.\n\nThree are enough.", "Now the tests.", (tools.write(tests, TESTS),)),
            Reply("I should see that both changes arrived.", "", (tools.run("cat shop.py && cat test_shop.py"),)),
            Reply("Both are as I meant them.", "Done:\n\n- `total` is one line.\n- There are three tests.\n"),
        ],
        "Does the README still hold?": [
            Reply("A second look would be fair here.", "I will have it checked.", (errand,)),
            Reply(
                "It speaks of tax. The code may not.", "One search.", (tools.run("grep -ci tax *.*"),), is_loose=True
            ),
            Reply("Only the README names tax, and it says that prices include it.", "Yes, it still holds."),
        ],
        "Which product is the cheapest?": [
            Reply("There may be a better tool for this.", "", (tools.search or tools.run("ls"),)),
            Reply("The prices are at the top of the file.", "", (tools.run("head -n 4 shop.py"),)),
            Reply("Of the four prices, 0.4 is the lowest.", "Apples, at 0.40 euros."),
        ],
    }


def _patch(text: str) -> Call:
    return "exec_command", {"cmd": f"apply_patch <<'END'\n*** Begin Patch\n{text}*** End Patch\nEND"}


def _prefixed(sign: str, text: str) -> str:
    return "".join(f"{sign}{line}\n" for line in text.splitlines())


_TASK = {"description": "Check the README", "prompt": ERRAND}
TOOLS = {
    "claude": Tools(
        lambda file: ("Read", {"file_path": str(file)}),
        lambda command: ("Bash", {"command": command, "description": "Look at the project"}),
        lambda file, old, new: ("Edit", {"file_path": str(file), "old_string": old, "new_string": new}),
        lambda file, text: ("Write", {"file_path": str(file), "content": text}),
        delegate=("Agent", _TASK | {"subagent_type": "general-purpose"}),
        search=("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}),
    ),
    "codex": Tools(
        lambda file: ("exec_command", {"cmd": f"cat {file}"}),
        lambda command: ("exec_command", {"cmd": command, "login": False}),
        lambda file, old, new: _patch(f"*** Update File: {file}\n@@\n{_prefixed('-', old)}{_prefixed('+', new)}"),
        lambda file, text: _patch(f"*** Add File: {file}\n{_prefixed('+', text)}"),
    ),
    "opencode": Tools(
        lambda file: ("read", {"filePath": str(file)}),
        lambda command: ("bash", {"command": command}),
        lambda file, old, new: ("edit", {"filePath": str(file), "oldString": old, "newString": new}),
        lambda file, text: ("write", {"filePath": str(file), "content": text}),
        ("todowrite", {"todos": [{"content": step, "status": "pending", "priority": "high"} for step in PLAN]}),
        ("task", _TASK | {"subagent_type": "general"}),
    ),
    "pi": Tools(
        lambda file: ("read", {"path": str(file)}),
        lambda command: ("bash", {"command": command}),
        lambda file, old, new: ("edit", {"path": str(file), "edits": [{"oldText": old, "newText": new}]}),
        lambda file, text: ("write", {"path": str(file), "content": text}),
    ),
    "qwen": Tools(
        lambda file: ("read_file", {"file_path": str(file)}),
        lambda command: ("run_shell_command", {"command": command, "is_background": False}),
        lambda file, old, new: ("edit", {"file_path": str(file), "old_string": old, "new_string": new}),
        lambda file, text: ("write_file", {"file_path": str(file), "content": text}),
        delegate=("agent", _TASK | {"subagent_type": "general-purpose"}),
        search=("tool_search", {"query": "select:web_fetch"}),
    ),
}

UNASKED = {
    "claude": ["--allowedTools", "Bash,Edit,Write"],
    "codex": ["--ask-for-approval", "never", "--sandbox", "workspace-write"],
    "qwen": ["--approval-mode", "yolo"],
}
"""The arguments with which an agent runs the script's calls without asking."""


def first_answers(agent: str, project: Path) -> dict[str, str]:
    """By file in the home folder, the text to add so that the agent asks nothing at its start."""
    claude = {"hasCompletedOnboarding": True, "projects": {str(project): {"hasTrustDialogAccepted": True}}}
    return {
        "claude": {".claude.json": json.dumps(claude)},
        "codex": {".codex/config.toml": f'[projects."{project}"]\ntrust_level = "trusted"\n'},
    }.get(agent, {})
