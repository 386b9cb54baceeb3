"""The hosts that serve models, and how long a request to one is tried before it counts as failed."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import PinnedCheckpoint
from dspark.runtime.progress import Reporter
from dspark.runtime.proxies import normalize_proxy_variables

MODELSCOPE = "https://modelscope.cn"
SILENCE_SECONDS = 10
PAUSES = (0, 0.5, 1, 2, 4, 8, 8, 8, 8)
"""The seconds to wait between attempts that bring nothing new."""
FIRST_RETRIES = 4
"""A host that has sent nothing yet gets this many retries. Any other gets one for each of PAUSES."""
WAYS_ON = "Or pass a checkpoint folder that you got another way, or try the small model: dspark chat demo"

Result = TypeVar("Result")


class HostFailed(DsparkError):
    """Another host may do better."""


@dataclass
class Hub:
    repo: str
    revision: str = "main"
    has_delivered: bool = False
    name = "the Hub"

    def url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, file, revision=self.revision)

    def headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        return build_hf_headers()


class ModelScope(Hub):
    """It has other revisions than the Hub, so only the pinned hashes say that a file is the same."""

    name = "ModelScope"

    def url(self, file: str) -> str:
        endpoint = os.environ.get("MODELSCOPE_ENDPOINT") or MODELSCOPE
        return f"{endpoint.rstrip('/')}/models/{self.repo}/resolve/master/{quote(file)}"

    def headers(self) -> dict[str, str]:
        return {}  # the user's token is for the Hub alone


def hosts_for(pinned: PinnedCheckpoint) -> list[Hub]:
    """The hosts to try, in order. A user who has set HF_ENDPOINT gets ModelScope only by asking for it."""
    from huggingface_hub import constants

    hosts = [Hub(pinned.repo, pinned.revision)]
    may_leave = os.environ.get("MODELSCOPE_ENDPOINT") or not os.environ.get("HF_ENDPOINT")
    if pinned.modelscope_repo and may_leave and not constants.is_offline_mode():
        hosts.append(ModelScope(pinned.modelscope_repo))
    return hosts


def timeout_seconds() -> int:
    from huggingface_hub import constants

    return constants.HF_HUB_DOWNLOAD_TIMEOUT


def await_answer(request: Callable[[], Result], host: Hub, reporter: Reporter) -> Result:
    """Limits the whole wait. A socket's own timeout leaves out the name lookup, and starts again for each address."""
    answer: Future[Result] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:  # noqa: BLE001 (the waiting thread raises it)
            answer.set_exception(error)

    normalize_proxy_variables()
    threading.Thread(target=ask, daemon=True).start()  # a pool's thread would hold up the exit
    left = timeout_seconds()
    if left > SILENCE_SECONDS and not wait([answer], SILENCE_SECONDS).done:
        left -= SILENCE_SECONDS
        reporter.note(f"No answer from {host.name} for {SILENCE_SECONDS} s. Waiting {left} s more.")
    return answer.result(left)


def with_retries(
    attempt: Callable[[], Result], host: Hub, reporter: Reporter, progress: Callable[[], int] = lambda: 0
) -> Result:
    """Goes on for as long as attempts raise `progress`. The HTTP libraries' errors have no base but Exception."""
    import httpx2

    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except Exception as error:
            if isinstance(error, DsparkError) or (isinstance(error, OSError) and error.errno):
                raise  # ours, or from the disk
            if progress() > furthest:
                failures, furthest, host.has_delivered = 0, progress(), True

            status = getattr(getattr(error, "response", None), "status_code", None)
            is_silent = isinstance(error, TimeoutError | httpx2.TimeoutException)
            may_pass = is_silent or isinstance(error, httpx2.TransportError) or status in (408, 429, *range(500, 600))
            retries = len(PAUSES) if host.has_delivered else 0 if is_silent else FIRST_RETRIES
            reason = f"no answer for {timeout_seconds()} s" if is_silent else str(error).partition("\n")[0]
            failure = _failure(host, status, reason.rstrip(".") or type(error).__name__)
            if not may_pass or failures >= retries:
                raise failure from error
            if is_silent or failures == 2:
                reporter.note(f"{failure.cause} Trying again.")
        time.sleep(PAUSES[failures])
        failures += 1


def _failure(host: Hub, status: int | None, reason: str) -> HostFailed:
    if status is None:
        return HostFailed(
            f"Cannot reach {host.name} for {host.repo}: {reason}.",
            "Check the connection, the proxy variables, HF_ENDPOINT and HF_HUB_OFFLINE. "
            f"A download resumes where it stopped.\n{WAYS_ON}",
        )
    advice = (
        "Try again later" if status == 429 or status >= 500 else "Check the name, log in if it is gated (hf auth login)"
    )
    return HostFailed(
        f"{host.name[0].upper()}{host.name[1:]} refused {host.repo} (HTTP {status}).",
        f"{advice}, or set HF_ENDPOINT to a mirror.\n{WAYS_ON}",
    )
