"""The hosts that serve models, and how long a request to one is tried before it counts as failed."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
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
LONGEST_WAIT = 600
"""In seconds, in all, for a host that says when to come back. The Hub counts requests in windows of five minutes."""
REFUSALS = {
    "GatedRepo": ("The model is gated.", "Ask for access on its page, and log in (hf auth login)"),
    "RepoNotFound": ("It does not exist, or is private.", "Check the name, log in if it is private (hf auth login)"),
    "RevisionNotFound": ("It has no such branch, tag or commit.", "Check the revision"),
    "EntryNotFound": ("It lacks a file that is needed.", "Check the file's name"),
}
"""The cause and the advice for each X-Error-Code of the Hub."""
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

    failures, waited, furthest = 0, 0, progress()
    while True:
        try:
            return attempt()
        except Exception as error:
            if isinstance(error, DsparkError) or (isinstance(error, OSError) and error.errno):
                raise  # ours, or from the disk
            if progress() > furthest:
                failures, waited, furthest, host.has_delivered = 0, 0, progress(), True

            response = getattr(error, "response", None)
            status, headers = getattr(response, "status_code", None), getattr(response, "headers", {})
            is_silent = isinstance(error, TimeoutError | httpx2.TimeoutException)
            may_pass = is_silent or isinstance(error, httpx2.TransportError) or status in (408, 429, *range(500, 600))
            retries = len(PAUSES) if host.has_delivered else 0 if is_silent else FIRST_RETRIES
            reason = f"no answer for {timeout_seconds()} s" if is_silent else str(error).partition("\n")[0]
            failure = _failure(host, status, headers, reason.rstrip(".") or type(error).__name__)
            if may_pass and (asked := _asked_wait(headers)):
                if (waited := waited + asked) > LONGEST_WAIT:
                    raise HostFailed(f"{failure.cause} It asks for a wait of {asked} s.", failure.remedy) from error
                reporter.note(f"{failure.cause} Waiting {asked} s, as it asks.")
                time.sleep(asked)
                continue
            if not may_pass or failures >= retries:
                raise failure from error
            if is_silent or failures == 2:
                reporter.note(f"{failure.cause} Trying again.")
        time.sleep(PAUSES[failures])
        failures += 1


def _asked_wait(headers: Mapping[str, str]) -> int:
    """The seconds that Retry-After gives, as a number or a date, or else those until the Hub's rate limit lifts."""
    from email.utils import mktime_tz, parsedate_tz

    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    asked = headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        if moment := parsedate_tz(asked):
            now = parsedate_tz(headers.get("Date", ""))  # this computer's clock may be wrong
            return max(0, mktime_tz(moment) - (mktime_tz(now) if now else int(time.time())))
        return max(0, math.ceil(float(asked)))
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0


def _failure(host: Hub, status: int | None, headers: Mapping[str, str], reason: str) -> HostFailed:
    if status is None:
        return HostFailed(
            f"Cannot reach {host.name} for {host.repo}: {reason}.",
            "Check the connection, the proxy variables, HF_ENDPOINT and HF_HUB_OFFLINE. "
            f"A download resumes where it stopped.\n{WAYS_ON}",
        )
    cause = f"{host.name[0].upper()}{host.name[1:]} refused {host.repo} (HTTP {status})."
    if known := REFUSALS.get(headers.get("X-Error-Code", "")):
        cause, advice = f"{cause} {known[0]}", known[1]
    elif status in (408, 429) or status >= 500:
        advice = "Try again later"
    elif status == 407:
        advice = "Give the proxy's user name and password in HTTPS_PROXY"
    else:
        advice = "Check the name, log in if it is gated (hf auth login)"
    return HostFailed(cause, f"{advice}, or set HF_ENDPOINT to a mirror.\n{WAYS_ON}")
