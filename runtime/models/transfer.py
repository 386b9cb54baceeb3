"""Brings one file from a host, carrying on from what is already there.

huggingface_hub's own transfer loses up to 10 MB whenever a link drops, and is silent for a minute when a host is.
"""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from dspark.runtime.models.network import Hub, await_answer, timeout_seconds, with_retries
from dspark.runtime.progress import Reporter, Update

if TYPE_CHECKING:
    import httpx2


def size_so_far(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def transfer(host: Hub, name: str, partial: Path, size: int | None, reporter: Reporter) -> None:
    """Returns once the host has no more to send, or has sent more than `size`. The caller checks what came."""
    with reporter.task(name, size or 0) as update:
        with_retries(
            lambda: _append(host, name, partial, size, update, reporter), host, reporter, lambda: size_so_far(partial)
        )
    host.has_delivered = True


def first_bytes(host: Hub, name: str, count: int, reporter: Reporter) -> bytes:
    """Fewer if the file is shorter. A host that ignores the range is cut off."""

    def read() -> bytes:
        data = bytearray()
        with closing(_ask(host, name, f"0-{count - 1}", reporter)) as response:
            response.raise_for_status()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= count:
                    break
        return bytes(data[:count])

    return with_retries(read, host, reporter)


def _ask(host: Hub, name: str, span: str | None, reporter: Reporter) -> "httpx2.Response":
    from huggingface_hub import get_session

    def send() -> "httpx2.Response":
        # Making the Hub's headers can itself ask the Hub, so it belongs within the time limit.
        headers = host.headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
        client = get_session()
        return client.send(
            client.build_request("GET", host.url(name), headers=headers, timeout=timeout_seconds()), stream=True
        )

    return await_answer(send, host, reporter)


def _append(host: Hub, name: str, partial: Path, size: int | None, update: Update, reporter: Reporter) -> None:
    import httpx2

    start = size_so_far(partial)
    if partial.exists() and start == size:
        return

    with closing(_ask(host, name, f"{start}-" if start else None, reporter)) as response:
        if start and response.status_code == httpx2.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        # A host may ignore the range, and send the whole file.
        with partial.open("ab" if response.status_code == httpx2.codes.PARTIAL_CONTENT else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                update(file.tell())
                if size is not None and file.tell() > size:
                    return
    # A reply without a length ends in the same way whether it is whole or cut, and a range may be served in part.
    may_have_more = "Content-Length" not in response.headers or response.status_code == httpx2.codes.PARTIAL_CONTENT
    if may_have_more and start < size_so_far(partial) < (size or 0):
        raise httpx2.ReadError("the reply ended early")
