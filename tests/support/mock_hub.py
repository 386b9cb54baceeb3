"""A Hub on loopback, with the faults of real mirrors."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import tiny

from dspark.runtime import paths

REVISION = "a" * 40


class Hub(ThreadingHTTPServer):
    """It also answers ModelScope's addresses, and acts as an HTTP proxy for itself."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}
        self.faults = []
        """What happens to the next downloads of weights: "cut", "unmarked cut", "stall", "whole" or a refusal."""
        self.listing_faults = []
        """Refusals: each a status, or a status and its headers."""
        self.is_silent = False
        self.corrupt = set()
        self.downloads = []
        """Each file and its first byte. A request for only the start of a file does not count."""
        self.requests = []
        self.released = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.released.set()
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, has_length=True):
        self.send_response(status)
        for name, value in {**({"Content-Length": len(body)} if has_length else {}), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def refuse(self, fault):
        status, headers = fault if isinstance(fault, tuple) else (fault, {})
        self.reply(status, headers=headers)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path.startswith("/api/") and not path.startswith("/api/models/"):
            return self.reply(404)  # huggingface_hub's telemetry
        hub.requests.append((self.path, self.headers))
        if hub.is_silent:
            return hub.released.wait(60)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+).*", path)
        repo, name = (
            (listing[1], None) if listing else re.fullmatch(r"(?:/models)?/(.+)/resolve/\w+/(.+)", path).groups()
        )
        if repo not in hub.repos:
            return self.reply(403)
        folder = hub.repos[repo]
        if listing and hub.listing_faults:
            return self.refuse(hub.listing_faults.pop(0))
        if listing:
            files = [{"rfilename": file.relative_to(folder).as_posix()} for file in folder.rglob("*.*")]
            return self.reply(200, json.dumps({"id": repo, "sha": REVISION, "siblings": files}).encode())

        data = (folder / name).read_bytes()
        is_large = name.endswith(".safetensors")
        digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        headers = {"ETag": f'"{digest.hexdigest()}"', "X-Repo-Commit": REVISION}
        if self.command == "HEAD":
            return self.reply(200, data, headers)

        if peek := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, data[: int(peek[1]) + 1], headers)
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        hub.downloads.append((name, start))
        fault = hub.faults.pop(0) if is_large and hub.faults else None
        if isinstance(fault, int | tuple):
            return self.refuse(fault)
        if name in hub.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        status, body = 200, data
        if start and fault != "whole":
            status, body = 206 if start < len(data) else 416, data[start:]
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if fault in ("cut", "stall"):
            headers["Content-Length"] = len(body)
        is_whole = fault in (None, "whole")
        self.reply(status, body if is_whole else body[: len(body) * 2 // 5], headers, has_length=is_whole)
        hub.released.wait(60 * (fault == "stall"))

    do_HEAD = do_GET


W4, BF16, DRAFT = "openbmb/MiniCPM5-2B-GPTQ", "openbmb/MiniCPM5-2B", "openbmb/MiniCPM5-2B-DSpark"


def relock(path, repos):
    """The packaged lock, with the sizes and hashes of these folders."""
    lines, folder = [], None
    for line in paths.LOCK.read_text(encoding="utf-8").splitlines():
        if repo := re.fullmatch(r'repo = "(.*)"', line):
            folder = repos.get(repo[1])
        elif folder and (pinned := re.match(r'"(.*)" = { size', line)):
            data = (folder / pinned[1]).read_bytes()
            line = f'"{pinned[1]}" = {{ size = {len(data)}, sha256 = "{hashlib.sha256(data).hexdigest()}" }}'
        lines.append(line)
    path.write_text("\n".join(lines), encoding="utf-8")


@pytest.fixture
def hub(small, tmp_path, monkeypatch):
    tiny.shard(tmp_path / "bf16", tiny.write_target(tmp_path / "bf16"), 1)
    with running_hub() as hub:
        hub.repos = {W4: small.awq, BF16: tmp_path / "bf16", DRAFT: small.dspark}
        relock(tmp_path / "models.lock", hub.repos)
        monkeypatch.setenv("DSPARK_LOCK", str(tmp_path / "models.lock"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "MODELSCOPE_ENDPOINT"):
            monkeypatch.delenv(name, raising=False)
        yield hub
