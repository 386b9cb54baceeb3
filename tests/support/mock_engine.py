"""Stands in for llama-server where a test needs an exact reply, which no small model can be made to give.

`script.json` beside the program maps the last word of the last message to the steps of its reply. A step is text, or a
mapping with one of: thought, call (a tool's name and its arguments), wait (for a file of that name), error, die (a line
for the log), final (keys of the last chunk), progress (the prompt's tokens read, and in all). Each chat request is added
to `requests.jsonl`, with the server's arguments. A token is a word.
"""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path(sys.argv[0]).parent


class MockEngine:
    """The test's side."""

    def __init__(self, folder, monkeypatch):
        monkeypatch.setenv("DSPARK_ENGINE", str(folder))
        self.folder = folder
        folder.mkdir()
        (folder / "llama-server").write_text(f"#!{sys.executable} -S\n{Path(__file__).read_text()}")
        (folder / "llama-server").chmod(0o755)
        self.script()

    def script(self, **replies):
        (self.folder / "script.json").write_text(json.dumps(replies))

    def release(self, name):
        (self.folder / name).touch()

    @property
    def requests(self):
        return [json.loads(line) for line in (self.folder / "requests.jsonl").read_text().splitlines()]

    @property
    def last_contents(self):
        return [message["content"] for message in self.requests[-1]["messages"]]


def option(name):
    return int(sys.argv[sys.argv.index(name) + 1])


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def begin(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if body else b"")

    def send(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def do_GET(self):
        samplers = {"temperature": 1, "top_p": 0.95, "top_k": 0, "min_p": 0, "repeat_penalty": 1}
        defaults = {"params": samplers | {"presence_penalty": 0, "frequency_penalty": 0}}
        self.begin(200, {"chat_template": "enable_thinking", "default_generation_settings": defaults})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.begin(200, {"tokens": request["content"].split()})
        with (FOLDER / "requests.jsonl").open("a") as log:
            print(json.dumps(request | {"arguments": sys.argv}), file=log)
        size = sum(len(message["content"].split()) for message in request["messages"])
        if size >= option("--ctx-size"):
            sizes = {"n_prompt_tokens": size, "n_ctx": option("--ctx-size")}
            return self.begin(400, {"error": {"type": "exceed_context_size_error", **sizes}})

        self.begin(200)
        script, final, self.calls = json.loads((FOLDER / "script.json").read_text()), {}, 0
        for step in script.get(request["messages"][-1]["content"].split()[-1], ["Noted."]):
            final |= self.perform({"text": step} if isinstance(step, str) else step)
        timings = {"cache_n": 1, "prompt_n": size - 1, "prompt_ms": 250, "predicted_n": 7, "predicted_per_second": 9}
        choice = {"delta": {}, "finish_reason": final.pop("finish_reason", "tool_calls" if self.calls else "stop")}
        self.send({"choices": [choice], "timings": timings, **final})
        self.wfile.write(b"data: [DONE]\n\n")

    def perform(self, step):
        for key, field in (("text", "content"), ("thought", "reasoning_content")):
            text = step.get(key, "")
            for start in range(0, len(text), 3):
                self.send({"choices": [{"delta": {field: text[start : start + 3]}}]})
        if "call" in step:
            name, arguments = step["call"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            pieces = [{"function": {"arguments": part}} for part in (text[:3], text[3:])]
            for piece in ({"id": f"call{self.calls}", "function": {"name": name}}, *pieces):
                self.send({"choices": [{"delta": {"tool_calls": [piece | {"index": self.calls}]}}]})
            self.calls += 1
        if "progress" in step:
            self.send({"prompt_progress": dict(zip(("processed", "total"), step["progress"], strict=True), cache=0)})
        while "wait" in step and not (FOLDER / step["wait"]).exists():
            time.sleep(0.005)
        if "error" in step:
            self.send({"error": {"message": step["error"]}})
        if "die" in step:
            print(step["die"], flush=True)
            os._exit(3)
        return step.get("final", {})


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64  # a batch opens more connections at once than the default of 5
    server = ThreadingHTTPServer(("127.0.0.1", option("--port")), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
