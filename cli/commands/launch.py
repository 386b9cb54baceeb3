"""The launch command: it finds or starts a server, and runs the user's agent against it."""

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dspark.cli import options
from dspark.runtime.agents.running import run_agent
from dspark.runtime.agents.setups import AGENTS, Agent, Endpoint, Setup
from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.launch.prepare import unplaced_launch
from dspark.runtime.launch.sharing import find_server, reuse_or_start
from dspark.runtime.models.resolve import DEFAULT_MODEL, find_model
from dspark.runtime.placement.backend import place
from dspark.runtime.server.access import api_key
from dspark.runtime.server.client import Client
from dspark.runtime.server.command import alias_of
from dspark.runtime.server.process import LOOPBACK, ServerProcess
from dspark.runtime.server.registry import running_servers
from dspark.runtime.settings.layers import settings_or_defaults
from dspark.runtime.settings.request_defaults import request_defaults
from dspark.runtime.settings.run import RunSettings

NO_KEY = "none"
"""Most agents refuse to start without a key, and an open server ignores it."""
SHOWN_KEY = "YOUR_API_KEY"
WORKING_ROOM_TOKENS = 4096
AGENT_CONTEXT = 65536
"""What --ctx auto aims for. In half of it, Claude Code summarizes the conversation after reading one small file."""


@options.with_settings()
def launch(
    context: typer.Context,
    settings_for: options.SettingsFor,
    agent: Annotated[
        str | None,
        typer.Argument(metavar="AGENT", help=f"One of: {', '.join(AGENTS)}.", autocompletion=lambda: list(AGENTS)),
    ] = None,
    model: options.ModelArgument = DEFAULT_MODEL,
    only_print: Annotated[bool, typer.Option("--print", help="Show the agent's settings, and run nothing.")] = False,
) -> None:
    """Run a coding agent on a local model. Arguments after -- go to the agent.

    \b
      dspark launch pi
      dspark launch codex --ctx 131072
      dspark launch claude -- -p "Explain this project."
    """
    name = _program_name(agent)
    chosen, arguments = AGENTS[name], context.meta[options.ENGINE_ARGUMENTS]
    # With a second slot, a request for a title does not push the agent's long prompt out of the cache.
    settings = replace(settings_for(model), parallel=2, keeps_prompts=True, defaults=request_defaults(model))
    if only_print:
        _print(name, chosen.setup(_lasting_endpoint(settings), Path.cwd()), arguments)
        return
    if not (program := shutil.which(name)):
        raise DsparkError(
            f"{chosen.title} is not installed: there is no {name} on the PATH.",
            f"Install it with: npm install -g {chosen.package}",
        )

    if not _is_served(settings):
        settings = replace(settings, auto_ctx=AGENT_CONTEXT)
    with reuse_or_start(settings, REPORTER) as (running, server), tempfile.TemporaryDirectory() as folder:
        endpoint = Endpoint(server.client.url, server.api_key or NO_KEY, running.alias, running.context)
        REPORTER.note(f"{chosen.title} uses {running.name} at {server.url}, with {running.context} tokens of context.")
        _check_model(chosen, endpoint, server.client)
        code = run_agent(program, chosen.setup(endpoint, Path(folder)), arguments, server.client.host)
        if isinstance(server, ServerProcess) and server.process.poll() is not None:
            raise server.failure()  # the agent could only say that its connection broke
    raise typer.Exit(code)


def _program_name(agent: str | None) -> str:
    if not agent:
        raise DsparkError("No agent is named.", f"Name one of these: {', '.join(AGENTS)}.")
    if (name := agent.lower().removesuffix("-code")) not in AGENTS:
        raise DsparkError(
            f"'{agent}' is not an agent that dspark can launch.",
            f"{did_you_mean(name, AGENTS)}The agent comes before the model, and is one of: {', '.join(AGENTS)}.",
        )
    return name


def _is_served(settings: RunSettings) -> bool:
    """Whether a server has the model. If so, its smaller context is better than loading a second copy."""
    alias = alias_of(settings.preset or find_model(settings.model).name)
    return any(served.name == alias for server in running_servers() for served in server.models)


def _check_model(agent: Agent, endpoint: Endpoint, client: Client) -> None:
    features = client.call("/props")["chat_template_caps"]
    if not (features["supports_tools"] and features["supports_tool_calls"]):
        raise DsparkError(
            f"{endpoint.model}'s chat template has no tools, and {agent.title} cannot work without them.",
            f"Use a model that has them, such as {DEFAULT_MODEL}. dspark show MODEL tells.",
        )
    if endpoint.context < (taken := agent.first_request_tokens + agent.reserved_tokens) + WORKING_ROOM_TOKENS:
        REPORTER.note(
            f"Warning: {agent.title} takes about {round(taken, -3)} tokens for itself, which leaves it little or no "
            f"room. Use --ctx {AGENT_CONTEXT} if the model and the memory allow it."
        )


def _lasting_endpoint(settings: RunSettings) -> Endpoint:
    """The endpoint of a running server, or else the one that `dspark serve` would have. Its key is a placeholder."""
    unplaced = unplaced_launch(settings, REPORTER)
    if found := find_server(unplaced, settings, REPORTER):
        planned, client, has_key = found[0], found[1].client, bool(found[1].api_key)
    else:
        serving = settings_or_defaults(settings.name, ("port", "api_key_file"))
        planned = place(unplaced, settings.backend, REPORTER)
        client = Client(LOOPBACK, serving["port"])
        has_key = bool(api_key(serving["api_key_file"]))
        REPORTER.note(
            f"These settings need a server. Start it with the same options: dspark serve {shlex.quote(settings.name)}"
        )
    if has_key:
        REPORTER.note(f"Replace {SHOWN_KEY} with the server's key.")
    return Endpoint(client.url, SHOWN_KEY if has_key else NO_KEY, planned.alias, planned.context)


def _print(program: str, setup: Setup, arguments: Sequence[str]) -> None:
    """Prints the setup as a script for a POSIX shell."""
    for file, text in setup.files.items():
        print(f"cat > {shlex.quote(str(file))} <<'END'\n{text}\nEND")
    variables = [f"{name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    print(" \\\n".join([*variables, shlex.join([program, *setup.arguments, *arguments])]))
