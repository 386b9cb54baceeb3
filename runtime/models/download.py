"""Downloads a pinned checkpoint into the Hub cache, and verifies it.

`hf_hub_download` discards a partial file when its process ends, and names a file before any hash is checked.
"""

import glob
import hashlib
import os
import shutil
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, human_size, require_space, sha256_of, write_error
from dspark.runtime.lockfile import PinnedCheckpoint, PinnedFile
from dspark.runtime.models.download_records import Download
from dspark.runtime.models.hub import with_hashes
from dspark.runtime.models.network import MODELSCOPE, HostFailed, Hub, ModelScope, hosts_for
from dspark.runtime.models.transfer import size_so_far, transfer
from dspark.runtime.progress import SILENT, Reporter

_hashes: dict[tuple[object, ...], str] = {}
"""Remembers each file's hash, since one command may open a checkpoint of gigabytes several times."""


def fetch(pinned: PinnedCheckpoint, reporter: Reporter = SILENT) -> Path:
    """Returns the folder that holds every pinned file, verified. Needs the network only for what is missing."""
    pinned = with_hashes(pinned, reporter)
    download = _download_of(pinned)
    if not _unverified(pinned, download.folder, reporter):
        return download.folder

    try:
        download.lock.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(download.lock, reporter, f"downloading {pinned.repo}"):
            missing = _unverified(pinned, download.folder, SILENT)
            missing = [name for name in missing if not _take_from_cache(download, name, pinned.files[name])]
            if missing:
                _download_all(pinned, download, missing, reporter)
    except OSError as error:
        raise write_error(download.root, error) from error
    return download.folder


def is_cached(pinned: PinnedCheckpoint) -> bool:
    """Whether `fetch` is likely to need no download. Goes by sizes alone."""
    download = _download_of(pinned)
    return all(_cached_copies(download, name, pin) for name, pin in with_hashes(pinned).files.items())


def _download_of(pinned: PinnedCheckpoint) -> Download:
    from huggingface_hub import constants

    return Download(Path(constants.HF_HUB_CACHE), pinned.repo, pinned.revision)


def _hash_like(pin: PinnedFile, path: Path) -> str:
    """The file's hash, of the kind that the pin has."""
    status = path.stat()
    identity = (path, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns, bool(pin.sha256))
    if identity not in _hashes:
        _hashes[identity] = sha256_of(path) if pin.sha256 else _git_sha1_of(path)
    return _hashes[identity]


def _git_sha1_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(b"blob %d\0" % path.stat().st_size)).hexdigest()


def _has_size(path: Path, pin: PinnedFile) -> bool:
    return path.is_file() and pin.size in (None, path.stat().st_size)


def _matches(path: Path, pin: PinnedFile) -> bool:
    return _has_size(path, pin) and _hash_like(pin, path) == (pin.sha256 or pin.git_sha1)


def _unverified(pinned: PinnedCheckpoint, folder: Path, reporter: Reporter) -> list[str]:
    present = {name: size_so_far(folder / name) for name in pinned.files}
    if not any(present.values()):
        return list(present)

    unverified, done = [], 0
    with reporter.task(f"Checking {pinned.repo}", sum(present.values())) as update:
        for name, size in present.items():
            if not _matches(folder / name, pinned.files[name]):
                unverified.append(name)
            update(done := done + size)
    return unverified


def _cached_copies(download: Download, name: str, pin: PinnedFile) -> list[Path]:
    """Files of the right size in the Hub cache, under any revision. huggingface_hub names a blob after its hash."""
    blob = download.root / "blobs" / str(pin.sha256 or pin.git_sha1)
    return [path for path in (blob, *download.root.glob(f"snapshots/*/{glob.escape(name)}")) if _has_size(path, pin)]


def _take_from_cache(download: Download, name: str, pin: PinnedFile) -> bool:
    copy = next((path for path in _cached_copies(download, name, pin) if _matches(path, pin)), None)
    if copy:
        partial = download.partial(name)
        partial.parent.mkdir(exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            os.link(copy.resolve(), partial)  # takes no space, and outlives the other revision
        except OSError:
            shutil.copyfile(copy, partial)
        download.finish(name)
    return bool(copy)


def _download_all(pinned: PinnedCheckpoint, download: Download, names: list[str], reporter: Reporter) -> None:
    needed = sum((pinned.files[name].size or 0) - size_so_far(download.partial(name)) for name in names)
    require_space(download.cache, needed, f"Downloading {pinned.repo}", "set HF_HOME to a folder on another disk")
    licence = f", {pinned.licence}" if pinned.licence else ""
    reporter.note(f"Downloading {pinned.repo} ({human_size(needed)}{licence}).")
    download.note()

    # Small files come first, so that a wrong one shows before gigabytes have moved.
    waiting = sorted(names, key=lambda name: pinned.files[name].size or 0)
    hosts = hosts_for(pinned)
    while waiting:
        try:
            _download_one(hosts[0], pinned, waiting[0], download.partial(waiting[0]), reporter)
            download.finish(waiting.pop(0))
        except HostFailed as error:
            failed = hosts.pop(0)
            if not hosts:
                raise DsparkError(error.cause, error.remedy + _modelscope_hint(pinned, failed)) from error
            reporter.note(f"{error.cause} Trying {hosts[0].name}, with the same hashes.")


def _modelscope_hint(pinned: PinnedCheckpoint, failed: Hub) -> str:
    if not pinned.modelscope_repo or isinstance(failed, ModelScope):
        return ""
    return f"\nModelScope has this model too. To use it when the Hub fails, set MODELSCOPE_ENDPOINT={MODELSCOPE}"


def _download_one(host: Hub, pinned: PinnedCheckpoint, name: str, partial: Path, reporter: Reporter) -> None:
    pin = pinned.files[name]
    partial.parent.mkdir(parents=True, exist_ok=True)
    is_resumed = size_so_far(partial) > 0
    transfer(host, name, partial, pin.size, reporter)
    if is_resumed and not _matches(partial, pin):
        partial.unlink()  # what an earlier run left may itself be the damage
        transfer(host, name, partial, pin.size, reporter)
    if not _matches(partial, pin):
        error = _mismatch(host, pinned, name, partial)
        partial.unlink()
        raise error


def _mismatch(host: Hub, pinned: PinnedCheckpoint, name: str, arrived: Path) -> DsparkError:
    pin, size = pinned.files[name], size_so_far(arrived)
    is_cut_off = pin.size is not None and size > pin.size
    found = f"more than {pin.size} bytes" if is_cut_off else f"{size} bytes, hash {_hash_like(pin, arrived)}"
    by_hand = (
        f"modelscope download --model {host.repo} --local_dir FOLDER"
        if isinstance(host, ModelScope)
        else f"hf download {pinned.repo} --revision {pinned.revision} --local-dir FOLDER"
    )
    return DsparkError(
        f"{name} of {pinned.repo} arrived with another size or hash than the pinned one, and was discarded.\n"
        f"Pinned: {pin.size} bytes, hash {pin.sha256 or pin.git_sha1}\nFrom {host.name}: {found}",
        "Try again, or set HF_ENDPOINT to another mirror. If the same bytes arrive, the pin may be wrong.\n"
        f"If you trust the source, get the files unchecked and pass the folder or GGUF file: {by_hand}\n"
        f"For a model that {paths.LOCK} pins, you can also correct a copy of that file, and name it in DSPARK_LOCK.",
    )
