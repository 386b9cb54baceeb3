"""Runs real coding agents through `dspark launch`, on loopback, with a scripted model, a scratch HOME and no telemetry.

Each agent has two conversations, and must read a file with its own tool in both. The first starts its own server. The
second uses a detached server that has just started, and must reuse the first one's system prompt from disk.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from agent_model import ANSWER, PROOF, write_model

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build

DSPARK = [sys.executable, "-P", "-c", "from dspark.cli.main import main; main()"]
TIMEOUT_SECONDS = 600
MOST_COMPUTED_AGAIN = 0.25
"""The share of its longest prompt that the second conversation may compute."""
QUIET = {
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DO_NOT_TRACK": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "PI_OFFLINE": "1",
    "PI_TELEMETRY": "0",
    "QWEN_USAGE_STATISTICS_ENABLED": "0",
    "QWEN_TELEMETRY_ENABLED": "0",
    "npm_config_offline": "true",
}
ELSEWHERE = "http://127.0.0.1:1"
"""Where the user's own configuration points. Nothing listens there, so an agent that follows it fails."""


class Case(NamedTuple):
    arguments: list[str]
    """For one question, without a terminal."""
    call: tuple[str, str, str]
    """The tool that reads a file, its parameter, and the value, with {} for the path."""
    config_file: str
    config: str


CASES = {
    "claude": Case(
        ["-p"],
        ("Read", "file_path", "{}"),
        ".claude/settings.json",
        json.dumps({"model": "other", "env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "other"}}),
    ),
    "codex": Case(
        ["exec", "--skip-git-repo-check"],
        ("exec_command", "cmd", "cat {}"),
        ".codex/config.toml",
        'model = "other"\nmodel_provider = "other"\ncheck_for_update_on_startup = false\n'
        "analytics.enabled = false\nfeedback.enabled = false\nfeatures.plugins = false\n"
        f'[model_providers.other]\nname = "other"\nbase_url = "{ELSEWHERE}"\n',
    ),
    "opencode": Case(
        ["run"],
        ("read", "filePath", "{}"),
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "other/other", "share": "disabled"}),
    ),
    "pi": Case(
        ["-p"],
        ("read", "path", "{}"),
        ".pi/agent/settings.json",
        json.dumps({"defaultProvider": "other", "defaultModel": "other", "enableInstallTelemetry": False}),
    ),
    "qwen": Case(
        ["-p"],
        ("read_file", "file_path", "{}"),
        ".qwen/settings.json",
        json.dumps(
            {"$version": 4, "model": {"name": "other"}, "general": {"enableAutoUpdate": False}}
            | {"privacy": {"usageStatisticsEnabled": False}}  # older releases have no variable for it
        ),
    ),
}


class Failed(Exception):
    pass


def scratch_environment(home: Path, engine: Path) -> dict[str, str]:
    """Nothing else is inherited, so no agent sees the user's keys."""
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LANG") if name in os.environ}
    return inherited | QUIET | {"HOME": str(home), "DSPARK_ENGINE": str(engine), "DSPARK_BACKEND": "cpu"}


def check(agent: str, scratch: Path, engine: Path) -> str:
    case, home, project, model = CASES[agent], scratch / "home", scratch / "project", scratch / "scripted"
    (config := home / case.config_file).parent.mkdir(parents=True)
    config.write_text(case.config)
    project.mkdir()
    (proof := project / "proof.txt").write_text(f"{PROOF}\n")
    tool, parameter, value = case.call
    write_model(model, tool, parameter, value.format(proof))
    environment = scratch_environment(home, engine)

    def dspark(*arguments: str | Path) -> str:
        command, pipe = [*DSPARK, *arguments], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, cwd=project, env=environment
        ) as process:
            try:
                output, notes = process.communicate(timeout=TIMEOUT_SECONDS)
            finally:
                process.terminate()  # subprocess.run would kill it, and so leave the agent running
        if process.returncode or (arguments[0] == "launch" and ANSWER not in output):
            raise Failed(f"{arguments[0]} ended with {process.returncode}:\n{output}{notes[-3000:]}")
        return output

    dspark("launch", agent, model, "--", *case.arguments, "What does the file say?")
    root = re.findall(r"http://[\d.:]+", dspark("serve", model, "--detach", "--port", "0"))[0]
    try:
        dspark("launch", agent, model, "--", *case.arguments, "Please read it once more.")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{root}/metrics") as reply:
            metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)$", reply.read().decode(), re.MULTILINE))
    finally:
        dspark("stop")

    computed, longest = (int(float(metrics[name])) for name in ("prompt_tokens_total", "n_tokens_max"))
    result = f"the second conversation computed {computed} tokens, and reached {longest}"
    if not 0 < computed <= MOST_COMPUTED_AGAIN * longest:
        raise Failed(result)
    if config.read_text() != case.config:
        raise Failed(f"{case.config_file} was changed to:\n{config.read_text()}")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=f"Default: {' '.join(CASES)}")
    agents = parser.parse_args().agents or list(CASES)
    if missing := [agent for agent in agents if agent not in CASES or not shutil.which(agent)]:
        parser.error(f"not an installed agent: {', '.join(missing)}. dspark launch AGENT says how to install one.")
    engine, has_failed = build(reporter=REPORTER), False
    for agent in agents:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print(f"{agent}: passed; {check(agent, Path(scratch).resolve(), engine)}", flush=True)
            except (Failed, subprocess.TimeoutExpired) as error:
                print(f"{agent}: FAILED; {error}", flush=True)
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
