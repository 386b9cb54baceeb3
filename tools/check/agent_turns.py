"""Counts the tokens that the server reads in a real coding agent's turns, over those that are new.

Each agent runs in tmux, with the settings of `dspark launch`, a scratch HOME and no telemetry, and has the conversation
of agent_script.py. A proxy on loopback gives the server each scripted reply as the start of its own, so the reply is
cached, parsed and streamed as if the model had written it. New is what follows the last reply in a prompt.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from agent_check import CASES, DSPARK, Failed, scratch_environment
from agent_model import END, write_model
from agent_script import FILES, TOOLS, UNASKED, Reply, conversation, first_answers

from dspark.runtime.agents.setups import AGENTS, Endpoint
from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build

GOAL = 1.1
CONTEXT = 65536
PATIENCE_SECONDS = 180
QUIET_SECONDS = 4
"""A user reads the answer for this long, while the agent sends what it sends in the background."""
REPLY_START = "<|im_start|>assistant\n<think>\n"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Turn(NamedTuple):
    read: int
    new: int


def with_reply(path: str, body: dict[str, Any], reply: Reply) -> dict[str, Any]:
    """The request with a last message from the assistant, which the server continues and sends back whole."""
    said = {"role": "assistant", "content": reply.written()}
    if "/responses" in path:
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": reply.thinking}]}
        return body | {"input": [*body["input"], thought, said]}
    blocks = [{"type": "thinking", "thinking": reply.thinking}, {"type": "text", "text": reply.written()}]
    return body | {"messages": [*body["messages"], said | {"content": blocks}]}


class Recorder:
    """Stands between an agent and the server. A request is a turn if it has tools and holds what the script awaits."""

    def __init__(self, root: str, prompts: Path, kept: Path | None) -> None:
        self.root, self.prompts, self.kept = root, prompts, kept
        self.turns: list[Turn] = []
        self.aside: list[int] = []
        self.replies: list[Reply] = []
        self.awaited = ""
        self.last_request = time.monotonic()
        self.lock = threading.Lock()

    def post(self, path: str, body: dict[str, Any]) -> tuple[int, str, bytes]:
        try:
            response = OPENER.open(self.root + path, json.dumps(body).encode())
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers["Content-Type"], response.read()

    def tokens(self, text: str) -> list[int]:
        return list(json.loads(self.post("/tokenize", {"content": text})[2])["tokens"])

    def answer(self, path: str, body: dict[str, Any]) -> tuple[int, str, bytes]:
        if "tokens" in path or not ("messages" in body or "input" in body):
            return self.post(path, body)
        with self.lock:
            is_turn = bool(self.replies and body.get("tools")) and self.awaited in json.dumps(body)
            wants_json = '"json_schema"' in json.dumps([body.get(key) for key in ("output_config", "text")])
            aside = Reply("This is quick.", '{"title": "A small shop"}' if wants_json else "A small shop")
            reply = self.replies[0] if is_turn else aside
            steering = {"echo": True, "logit_bias": [[self.tokens(END)[0], 1000]]}
            status, kind, data = self.post(path, with_reply(path, body, reply) | steering)
            if status != 200:
                print(f"{path} was refused: {data.decode()}", file=sys.stderr)
                return status, kind, data
            self._count(body, data.decode(), is_turn)
            if is_turn:
                self.awaited = (
                    re.findall(r'"(?:id":"|call_id":"call_)(\w{32})"', data.decode())[-1] if reply.calls else ""
                )
                self.replies.pop(0)
            self.last_request = time.monotonic()
        return status, kind, data

    def _count(self, body: dict[str, Any], response: str, is_turn: bool) -> None:
        prompt = max(self.prompts.iterdir()).read_text(encoding="utf-8")
        if prompt.startswith("["):
            prompt = json.loads(self.post("/detokenize", {"tokens": json.loads(prompt)})[2])["content"]
        asked, _, written = prompt.rpartition(REPLY_START)
        read = int(re.findall(r'"prompt_n":(\d+)', response)[-1]) - len(self.tokens(written))
        if is_turn:
            last_end = asked.find(END, asked.rindex(REPLY_START)) if self.turns else 0
            self.turns.append(Turn(read, len(self.tokens(asked[last_end:] + REPLY_START))))
        else:
            self.aside.append(read)
        if self.kept:
            name = f"{len(self.turns) + len(self.aside):02}-{'turn' if is_turn else 'aside'}"
            (self.kept / f"{name}.txt").write_text(prompt, encoding="utf-8")
            (self.kept / f"{name}.json").write_text(json.dumps(body, indent=1), encoding="utf-8")

    @contextmanager
    def listening(self) -> Iterator[str]:
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                status, kind, data = answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                with suppress(ConnectionError):  # an agent drops a background request once the user types
                    self.send_response(status)
                    self.send_header("Content-Type", kind)
                    self.send_header("Content-Length", str(len(data)))
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_: Any) -> None:
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()


def converse(recorder: Recorder, script: dict[str, list[Reply]], tmux: Callable[..., str]) -> None:
    def wait(is_done: Callable[[], bool], step: Callable[[], object] = lambda: None) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                raise Failed(f"it stopped after {len(recorder.turns)} turns, and shows:\n{tmux('capture-pane', '-p')}")
            step()
            time.sleep(1)

    def ask(question: str) -> None:
        # An agent that is still starting drops keys.
        wait(lambda: len(tmux("capture-pane", "-p").split()) > 10)
        wait(lambda: question in tmux("capture-pane", "-p"), lambda: tmux("send-keys", "C-u", question))
        n_turns = len(recorder.turns)
        wait(lambda: len(recorder.turns) > n_turns, lambda: tmux("send-keys", "Enter"))

    for question, replies in script.items():
        recorder.awaited, recorder.replies = question, list(replies)
        ask(question)
        wait(lambda: not recorder.replies and time.monotonic() > recorder.last_request + QUIET_SECONDS)


def record(agent: str, scratch: Path, engine: Path, template: bytes, kept: Path | None) -> Recorder:
    home, project, model, prompts = (scratch / name for name in ("home", "project", "scripted", "prompts"))
    files = [(project / name, text) for name, text in FILES.items()]
    files += [(home / CASES[agent].config_file, CASES[agent].config)]
    for file, text in files + [(home / name, text) for name, text in first_answers(agent, project).items()]:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as opened:
            opened.write(text)
    write_model(model, "no_tool", "no_parameter", "no_value", template)
    environment = scratch_environment(home, engine)

    def run(*command: str | Path) -> str:
        done = subprocess.run(command, capture_output=True, text=True, cwd=project, env=environment, check=False)
        if done.returncode:
            raise Failed(f"{command} ended with {done.returncode}:\n{done.stderr[-3000:]}")
        return done.stdout

    def tmux(*arguments: str) -> str:
        return run("tmux", "-S", scratch / "tmux", *arguments)

    run("git", "init")
    serve = ["serve", str(model), "--detach", "--port", "0", "--ctx", str(CONTEXT)]
    root = re.findall(r"http://[\d.:]+", run(*DSPARK, *serve, "--", "--log-prompts-dir", prompts))[0]
    recorder = Recorder(root, prompts, kept)
    try:
        with recorder.listening() as proxy:
            setup = AGENTS[agent].setup(Endpoint(proxy, "none", model.name, CONTEXT), scratch)
            for file, text in setup.files.items():
                file.write_text(text, encoding="utf-8")
            environment |= setup.variables
            tmux("new-session", "-d", "-x", "160", "-y", "50", agent, *setup.arguments, *UNASKED.get(agent, []))
            try:
                converse(recorder, conversation(TOOLS[agent], project), tmux)
            finally:
                tmux("kill-server")
    finally:
        run(*DSPARK, "stop")
    return recorder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("template", type=Path, help="MiniCPM5-2B's chat_template.jinja")
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=f"Default: {' '.join(TOOLS)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Write each request and its prompt there.")
    options = parser.parse_args()
    agents = options.agents or list(TOOLS)
    if unknown := [agent for agent in agents if agent not in TOOLS]:
        parser.error(f"not an agent: {', '.join(unknown)}. Choose from {', '.join(TOOLS)}.")
    if missing := [program for program in ("tmux", "git", *agents) if not shutil.which(program)]:
        parser.error(f"not installed: {', '.join(missing)}. dspark launch AGENT says how to install an agent.")
    if not options.template.is_file():
        parser.error(f"{options.template} is not a file.")

    engine, has_failed = build(reporter=REPORTER), False
    print("Agent     Turns    Read     New  Ratio  Other requests, and what they read")
    for agent in agents:
        if kept := options.keep and options.keep / agent:
            kept.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            try:
                recorder = record(agent, Path(scratch).resolve(), engine, options.template.read_bytes(), kept)
            except Failed as error:
                print(f"{agent}: FAILED; {error}", flush=True)
                has_failed = True
                continue
        later = recorder.turns[1:]
        read, new = map(sum, zip(*later, strict=True))
        print(f"{agent:9} {len(later):5} {read:7} {new:7} {read / new:6.2f}  {recorder.aside}")
        print(f"  read/new in each turn: {' '.join(f'{turn.read}/{turn.new}' for turn in recorder.turns)}", flush=True)
        has_failed |= read > GOAL * new
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
