"""A Hub on loopback, with the faults of real mirrors."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

from dspark.runtime import paths

REVISION = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}
        self.faults = []
        """What happens to the next downloads of weights: "cut", "stall" or "whole"."""
        self.corrupt = set()
        self.downloads = []
        self.released = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+).*", self.path)
        repo, name = (listing[1], None) if listing else re.fullmatch(r"/(.+)/resolve/\w+/(.+)", self.path).groups()
        if repo not in hub.repos:
            return self.reply(403)
        if listing:
            files = [{"rfilename": file.name} for file in hub.repos[repo].iterdir()]
            return self.reply(200, json.dumps({"id": repo, "sha": REVISION, "siblings": files}).encode())

        data = (hub.repos[repo] / name).read_bytes()
        is_large = name.endswith(".safetensors")
        digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        headers = {"ETag": f'"{digest.hexdigest()}"', "X-Repo-Commit": REVISION}
        if self.command == "HEAD":
            return self.reply(200, data, headers)

        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        hub.downloads.append((name, start))
        fault = hub.faults.pop(0) if is_large and hub.faults else None
        if name in hub.corrupt:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if fault in ("cut", "stall"):
            self.reply(200, data[: len(data) * 2 // 5], headers, len(data))
            return hub.released.wait(60 * (fault == "stall"))
        if start and fault != "whole":
            return self.reply(
                206, data[start:], headers | {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            )
        return self.reply(200, data, headers)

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
    with Hub() as hub:
        hub.repos = {W4: small.awq, BF16: tmp_path / "bf16", DRAFT: small.dspark}
        relock(tmp_path / "models.lock", hub.repos)
        monkeypatch.setenv("DSPARK_LOCK", str(tmp_path / "models.lock"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.released.set()
        hub.shutdown()
