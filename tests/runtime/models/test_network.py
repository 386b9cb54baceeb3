"""Downloads over bad links and through proxies. Every host and proxy is a mock on loopback."""

import hashlib
import os
import shutil
import socket
import socketserver
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import dspark, refusal
from mock_hub import DRAFT, running_hub

from dspark.runtime.engine.source import fetch_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.models import network
from dspark.runtime.progress import SILENT

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    fetch_source(load_lockfile().engine)  # dspark fetch wants it, and the mocks do not serve it
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def modelscope(hub, small, monkeypatch):
    with running_hub() as mirror:
        mirror.repos = {"OpenBMB/MiniCPM5-2B-DSpark": small.dspark}
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", mirror.url)
        yield mirror


def fetch_draft(small):
    """Returns what the command said."""
    result = dspark("fetch", DRAFT)
    assert Path(result.stdout.strip(), WEIGHTS).read_bytes() == (small.dspark / WEIGHTS).read_bytes()
    return result.stderr


def test_passing_errors_are_tried_again(hub, small):
    hub.faults = [503, 429, 500]
    assert "(HTTP 500). Trying again" in fetch_draft(small)
    hub.repos["someone/small"], hub.listing_faults = small.awq, [502]
    dspark("fetch", "someone/small")
    assert hub.listing_faults == []


def test_a_download_and_a_listing_wait_as_the_host_asks(hub, small):
    hub.faults = [(429, {"Retry-After": 1})]
    assert "(HTTP 429). Waiting 1 s, as it asks" in fetch_draft(small)
    hub.repos["someone/small"], hub.listing_faults = small.awq, [(503, {"Retry-After": 1})]
    assert "(HTTP 503). Waiting 1 s, as it asks" in dspark("fetch", "someone/small").stderr


def refuse_with(status, headers, n_times):
    """Returns the pauses that were taken before the request succeeded."""
    pauses = []

    def attempt():
        if len(pauses) < n_times:
            error = RuntimeError()
            error.response = SimpleNamespace(status_code=status, headers=headers)
            raise error

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network.time, "sleep", pauses.append)
        network.with_retries(attempt, network.Hub("owner/name"), SILENT)
    return pauses


@pytest.mark.parametrize(
    ("headers", "pauses"),
    [
        ({"Retry-After": "12"}, [12] * 20),
        ({"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}, [30]),
        ({"RateLimit": '"resolvers";r=0;t=55'}, [55]),
        ({"RateLimit": '"resolvers";r=9;t=55'}, [0, 0.5]),
        *(({"Retry-After": text}, [0, 0.5]) for text in ("soon", "-5", "nan", "inf", "Sun, 06 Nov 1994 08:50:07 GMT")),
    ],
)
def test_the_pause_is_the_hosts_where_it_names_one(headers, pauses):
    assert refuse_with(429, headers, len(pauses)) == pauses


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (429, {"Retry-After": "86400"}, "asks for a wait of 86400 s"),
        (429, {"Retry-After": "100"}, "asks for a wait of 100 s"),
        (401, {"X-Error-Code": "GatedRepo", "Retry-After": "1"}, "The model is gated"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no such branch"),
    ],
)
def test_a_refusal_that_waiting_will_not_end_names_its_cause(status, headers, message):
    with pytest.raises(DsparkError, match=message):
        refuse_with(status, headers, 20)


@pytest.mark.parametrize("cut", ["cut", "unmarked cut"])
def test_a_link_that_keeps_dropping_loses_nothing(hub, small, cut):
    hub.faults = [cut] * (n_cuts := len(network.PAUSES) + 3)
    fetch_draft(small)
    starts = [start for name, start in hub.downloads if name == WEIGHTS]
    assert len(starts) == n_cuts + 1
    assert starts == sorted(set(starts))


def test_a_stalled_download_goes_on(hub, small, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3")
    hub.faults = ["stall"]
    assert "no answer for 3 s. Trying again" in fetch_draft(small)
    assert hub.downloads[-1][1] > 0


def test_attempts_that_bring_nothing_come_to_an_end(monkeypatch):
    def fail():
        error = RuntimeError()
        error.response = SimpleNamespace(status_code=503)
        raise error

    monkeypatch.setattr(network.time, "sleep", (pauses := []).append)
    with pytest.raises(DsparkError, match=r"HTTP 503\)\.\nTry again later"):
        network.with_retries(fail, network.Hub("owner/name", has_delivered=True), SILENT)
    assert tuple(pauses) == network.PAUSES


@pytest.mark.parametrize("model", [DRAFT, "someone/unpinned"])
def test_a_silent_host_is_named_after_one_wait(hub, monkeypatch, model):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "2")
    hub.is_silent = True
    message = refusal("fetch", model)
    assert f"Cannot reach the Hub for {model}: no answer for 2 s" in message
    assert ("set MODELSCOPE_ENDPOINT=" in message) == (model == DRAFT)
    assert len(hub.requests) <= 1


def test_a_long_timeout_does_not_hide_a_silent_host(monkeypatch):
    monkeypatch.setattr(network, "SILENCE_SECONDS", 0.01)
    noted = threading.Event()
    reporter = SimpleNamespace(note=lambda text: "No answer from the Hub" in text and noted.set())
    assert network.await_answer(lambda: noted.wait(5), network.Hub("owner/name"), reporter)


@pytest.mark.parametrize("failure", ["silent", "refuses", "gives up halfway"])
def test_modelscope_takes_over(hub, modelscope, small, monkeypatch, failure):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    if failure == "silent":
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "3")
    hub.is_silent, hub.faults = failure == "silent", ["cut", 403] if failure == "gives up halfway" else [403]
    assert "Trying ModelScope, with the same hashes" in fetch_draft(small)
    assert modelscope.requests[-1][0] == f"/models/OpenBMB/MiniCPM5-2B-DSpark/resolve/master/{WEIGHTS}"
    assert (modelscope.downloads[-1][1] > 0) == (failure == "gives up halfway")
    assert hub.requests[0][1]["Authorization"] == "Bearer hf_made_up"
    assert not any(headers["Authorization"] for _, headers in modelscope.requests)


def test_modelscope_is_held_to_the_same_hashes(hub, modelscope, tmp_path):
    hub.repos, modelscope.corrupt = {}, {"config.json"}
    assert "From ModelScope:" in refusal("fetch", DRAFT)
    assert modelscope.downloads == [("config.json", 0)]
    assert not list((tmp_path / "hf").rglob("*config.json*"))


@pytest.mark.parametrize(
    ("model", "variables", "n_hosts"),
    [("minicpm5-2b-w4", {}, 2), ("minicpm5-2b-w4", {"HF_ENDPOINT": "http://127.0.0.1"}, 1), ("smollm2-135m", {}, 1)],
)
def test_when_modelscope_is_the_second_host(monkeypatch, model, variables, n_hosts):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert len(network.hosts_for(load_lockfile().checkpoints[model])) == n_hosts


@pytest.mark.parametrize("place", ["blob", "snapshot"])
def test_a_file_cached_under_another_revision_is_taken(hub, small, tmp_path, place):
    root, data = tmp_path / "hf/hub/models--openbmb--MiniCPM5-2B-DSpark", (small.dspark / WEIGHTS).read_bytes()
    theirs = root / (f"blobs/{hashlib.sha256(data).hexdigest()}" if place == "blob" else f"snapshots/other/{WEIGHTS}")
    theirs.parent.mkdir(parents=True)
    theirs.write_bytes(data)
    (root / "snapshots/stale").mkdir(parents=True)
    (root / "snapshots/stale/config.json").write_bytes(bytes((small.dspark / "config.json").stat().st_size))

    fetch_draft(small)
    assert hub.downloads == [("config.json", 0)]
    dspark("rm", DRAFT)
    assert theirs.read_bytes() == data


@pytest.mark.parametrize("scheme", ["socks", "socks4", "socks5"])
def test_an_http_proxy_wins_over_a_socks_one(hub, small, monkeypatch, scheme):
    monkeypatch.delenv("NO_PROXY")
    for name, value in (("http", hub.url), ("https", hub.url), ("all", hub.url.replace("http", scheme))):
        monkeypatch.setenv(f"{name}_proxy", value)
    fetch_draft(small)
    assert all(path.startswith(hub.url) for path, _ in hub.requests)  # as only a proxy is asked


class SocksHandler(socketserver.StreamRequestHandler):
    """SOCKS 5 without a password. It connects every client to the mock Hub."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        is_name = self.rfile.read(4)[3] == 3
        self.rfile.read((self.rfile.read(1)[0] if is_name else 4) + 2)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        self.server.n_clients += 1
        with socket.create_connection(self.server.hub_address) as upstream, upstream.makefile("rb") as reply:
            while (line := self.rfile.readline()).strip():
                upstream.sendall(line)
            upstream.sendall(b"\r\n")
            shutil.copyfileobj(reply, self.wfile)


@pytest.mark.parametrize("scheme", ["socks", "socks5"])
def test_a_socks_proxy_alone_carries_the_download(hub, small, monkeypatch, scheme):
    monkeypatch.delenv("NO_PROXY")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SocksHandler) as proxy:
        proxy.hub_address, proxy.n_clients = hub.server_address, 0
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            fetch_draft(small)
        finally:
            proxy.shutdown()
    assert proxy.n_clients >= len(hub.requests) == 2
