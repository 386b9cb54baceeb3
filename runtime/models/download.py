"""Downloads a pinned checkpoint into the Hub cache, and verifies it.

`hf_hub_download` discards a partial file when its process ends, and names a file before any hash is checked. So this
uses the library's transfer (`http_get`) and does those two things itself.
"""

import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, human_size, require_space, sha256_of, write_error
from dspark.runtime.lockfile import PinnedCheckpoint, PinnedFile
from dspark.runtime.models.download_records import Download
from dspark.runtime.models.hub import WAYS_ON, hub_errors, with_hashes
from dspark.runtime.progress import SILENT, Reporter, Update

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def fetch(pinned: PinnedCheckpoint, reporter: Reporter = SILENT) -> Path:
    """Returns the folder that holds every pinned file, verified. Needs the network only for what is missing."""
    from huggingface_hub import constants

    pinned = with_hashes(pinned)
    download = Download(Path(constants.HF_HUB_CACHE), pinned.repo, pinned.revision)
    folder = download.folder

    if not _unverified(pinned, folder, reporter):
        return folder

    try:
        download.lock.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(download.lock, reporter, f"downloading {pinned.repo}"):
            missing = _unverified(pinned, folder, SILENT)
            needed = sum((pinned.files[name].size or 0) - _size(download.partial(name)) for name in missing)
            other_way = "set HF_HOME to a folder on another disk"
            require_space(download.cache, needed, f"Downloading {pinned.repo}", other_way)
            licence = f", {pinned.licence}" if pinned.licence else ""
            if missing:
                reporter.note(f"Downloading {pinned.repo} ({human_size(needed)}{licence}).")
                download.note()
            for name in missing:
                _download(pinned, name, download.partial(name), reporter)
                folder.mkdir(parents=True, exist_ok=True)
                download.note(finished=name)
                download.partial(name).replace(folder / name)
    except OSError as error:
        raise write_error(download.root, error) from error
    return folder


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _matches(path: Path, pin: PinnedFile) -> bool:
    if not path.is_file() or pin.size not in (None, _size(path)):
        return False
    if pin.sha256:
        return sha256_of(path) == pin.sha256
    with path.open("rb") as file:
        blob_header = b"blob %d\0" % _size(path)
        return hashlib.file_digest(file, lambda: hashlib.sha1(blob_header)).hexdigest() == pin.git_sha1


def _unverified(pinned: PinnedCheckpoint, folder: Path, reporter: Reporter) -> list[str]:
    present = {name: _size(folder / name) for name in pinned.files}
    if not any(present.values()):
        return list(present)

    unverified, done = [], 0
    with reporter.task(f"Checking {pinned.repo}", sum(present.values())) as update:
        for name, size in present.items():
            if not _matches(folder / name, pinned.files[name]):
                unverified.append(name)
            update(done := done + size)
    return unverified


class _ReportedFile(io.BufferedWriter):
    def __init__(self, path: Path, update: Update) -> None:
        super().__init__(io.FileIO(path, "ab"))
        self._update = update

    def write(self, data: "ReadableBuffer", /) -> int:
        written = super().write(data)
        self._update(self.tell())
        return written


def _download(pinned: PinnedCheckpoint, name: str, partial: Path, reporter: Reporter) -> None:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers, disable_progress_bars  # type: ignore[attr-defined]

    pin = pinned.files[name]
    partial.parent.mkdir(parents=True, exist_ok=True)
    disable_progress_bars("huggingface_hub.http_get")

    # What an earlier run left may itself be the damage, so a resumed download gets a second try from the start.
    for resume_size in dict.fromkeys([_size(partial) if _size(partial) <= (pin.size or 0) else 0, 0]):
        with reporter.task(name, pin.size or 0) as update, _ReportedFile(partial, update) as file:
            file.truncate(resume_size)
            file.seek(resume_size)
            if resume_size != pin.size:
                with hub_errors(pinned.repo):
                    url = hf_hub_url(pinned.repo, name, revision=pinned.revision)
                    http_get(url, cast(io.BytesIO, file), resume_size=resume_size, headers=build_hf_headers())
        if _matches(partial, pin):
            return
    partial.unlink()
    raise DsparkError(
        f"{name} of {pinned.repo} arrived with another size or hash than the pinned one, and was discarded.",
        f"Try again, or set HF_ENDPOINT to another mirror.\n{WAYS_ON}",
    )
