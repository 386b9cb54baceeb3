"""How each coding agent is pointed at a server for one run, with no change to the user's own configuration."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PROVIDER = "dspark"
TIMEOUT_MS = 3_600_000
"""A laptop can take many minutes over a first prompt, and an agent that gives up sends it all again."""
LONGEST_REPLY_TOKENS = 8192


@dataclass(frozen=True)
class Endpoint:
    root: str
    """The server's URL, without /v1."""
    key: str
    model: str
    context: int

    @property
    def url(self) -> str:
        return f"{self.root}/v1"

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, so their own defaults would leave no room for the prompt."""
        return min(LONGEST_REPLY_TOKENS, self.context // 8)


@dataclass(frozen=True)
class Setup:
    """The key is never among the arguments, which other users of the computer can see."""

    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Agent:
    title: str
    package: str
    """Its name on npm."""
    first_request_tokens: int
    """About how many it sends in an empty project."""
    setup: Callable[[Endpoint, Path], Setup]
    """Takes the folder for any files that it needs."""
    reserved_tokens: int = 0
    """It summarizes the conversation when fewer than this are free."""


def _json(value: Any) -> str:
    return json.dumps(value, indent=2)


def _claude(endpoint: Endpoint, folder: Path) -> Setup:
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.root,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS")},
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": endpoint.model for tier in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_SUBAGENT_MODEL": endpoint.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # that line changes, and it comes before everything that could be reused
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",  # it counts down a budget at Anthropic, in every turn
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": str(TIMEOUT_MS),
    }
    # In auto mode, the model itself would judge which commands are safe to run without asking.
    settings = {"env": variables, "disableAutoMode": "disable"}
    # The user's settings file wins over the environment, and only --settings wins over that file.
    file = folder / "dspark-claude.json"
    return Setup(["--settings", str(file), "--model", endpoint.model], files={file: _json(settings)})


def _codex(endpoint: Endpoint, folder: Path) -> Setup:
    provider = {
        "name": PROVIDER,
        "base_url": endpoint.url,
        "env_key": "DSPARK_AGENT_KEY",
        "wire_api": "responses",
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    settings = {
        "model": endpoint.model,
        "model_provider": PROVIDER,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - 2 * endpoint.reply_tokens,
        "web_search": "disabled",  # only OpenAI's servers can run that tool
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
    }
    overrides = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]
    return Setup([word for override in overrides for word in ("-c", override)], {"DSPARK_AGENT_KEY": endpoint.key})


def _opencode(endpoint: Endpoint, folder: Path) -> Setup:
    timeouts = {"timeout": False, "headerTimeout": TIMEOUT_MS, "chunkTimeout": TIMEOUT_MS}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": endpoint.url, "apiKey": endpoint.key, **timeouts},
        "models": {endpoint.model: {"limit": {"context": endpoint.context, "output": endpoint.reply_tokens}}},
    }
    model = f"{PROVIDER}/{endpoint.model}"
    # With no other provider enabled, an agent that names a hosted model cannot send the project there unnoticed.
    config = {"model": model, "small_model": model, "enabled_providers": [PROVIDER], "provider": {PROVIDER: provider}}
    return Setup(variables={"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _pi(endpoint: Endpoint, folder: Path) -> Setup:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": False,
        "input": ["text"],
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
        "contextWindow": endpoint.context,
        "maxTokens": endpoint.reply_tokens,
    }
    provider = {"baseUrl": endpoint.url, "apiKey": "$DSPARK_AGENT_KEY", "api": "openai-completions", "models": [model]}
    # pi reads providers from one file only, which is the user's. An extension adds one for a single run.
    file = folder / "dspark-pi.js"
    return Setup(
        ["--extension", str(file), "--provider", PROVIDER, "--model", endpoint.model],
        {"DSPARK_AGENT_KEY": endpoint.key},
        {file: f'export default (pi) => pi.registerProvider("{PROVIDER}", {_json(provider)});'},
    )


def _qwen(endpoint: Endpoint, folder: Path) -> Setup:
    # It keeps 33,000 tokens free in a larger window, so up to 61,000 it would summarize sooner than in one of 32,768.
    window = endpoint.context if endpoint.context > 61_000 else min(endpoint.context, 32_768)
    defaults = {
        "model": {"generationConfig": {"contextWindowSize": window}},
        # Each of these has the model read another long prompt in the background.
        "memory": {"enableManagedAutoMemory": False},
        "ui": {"enableFollowupSuggestions": False},
    }
    file = folder / "dspark-qwen.json"
    variables = {
        "OPENAI_API_KEY": endpoint.key,
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": str(file),
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "QWEN_CODE_API_TIMEOUT_MS": str(TIMEOUT_MS),
        "QWEN_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "QWEN_STREAM_MAX_LIFETIME_MS": str(TIMEOUT_MS),
    }
    arguments = ["--auth-type", "openai", "--openai-base-url", endpoint.url, "--model", endpoint.model]
    return Setup(arguments, variables, {file: _json(defaults)})


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 13_000, _claude, reserved_tokens=17_000),
    "codex": Agent("Codex", "@openai/codex", 6_000, _codex),
    "opencode": Agent("opencode", "opencode-ai", 8_000, _opencode),
    "pi": Agent("pi", "@earendil-works/pi-coding-agent", 1_500, _pi, reserved_tokens=16_384),
    "qwen": Agent("Qwen Code", "@qwen-code/qwen-code", 16_000, _qwen),
}
"""The keys are the names of the programs."""
