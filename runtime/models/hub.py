"""Asks the Hub what a repository holds, once: the answers are stored, so that later runs work offline."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import whole_file
from dspark.runtime.lockfile import PinnedCheckpoint, PinnedFile

PIN_VERSION = 1
REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
NEEDED_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|chat_template\.jinja|model[\w.-]*\.safetensors(\.index\.json)?"
)
WAYS_ON = "Or pass a checkpoint folder that you got another way, or try the small model: dspark chat demo"


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turns a failed request into a message. The HTTP library's errors have no common base but Exception."""
    try:
        yield
    except DsparkError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # from the disk
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status is None:
            raise DsparkError(
                f"Cannot reach the Hub for {repo}: {str(error).partition(chr(10))[0] or type(error).__name__}",
                f"Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE; a download resumes where it stopped.\n{WAYS_ON}",
            ) from error
        raise DsparkError(
            f"The Hub refused {repo} (HTTP {status}).",
            f"Check the name, log in if it is gated (hf auth login), or set HF_ENDPOINT to a mirror.\n{WAYS_ON}",
        ) from error


def pin_repository(repo: str) -> PinnedCheckpoint:
    """A repository that models.lock does not list, at the revision that was current when it was first used."""
    record = _record(repo, "main")
    if pinned := _read(record):
        return pinned

    from huggingface_hub import HfApi

    with hub_errors(repo):
        info = HfApi().model_info(repo)
    names = [file.rfilename for file in info.siblings or [] if NEEDED_FILES.fullmatch(file.rfilename)]
    if not info.sha or "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
        raise DsparkError(
            f"{repo} holds no config.json with safetensors weights.",
            "Name a checkpoint repository. For a GGUF repository, download one file and pass its path.",
        )
    pinned = with_hashes(PinnedCheckpoint(repo, info.sha, None, dict.fromkeys(names, PinnedFile())))
    _write(record, pinned)
    return pinned


def unpin_repository(repo: str) -> None:
    """The next use takes the revision that is current then."""
    _record(repo, "main").unlink(missing_ok=True)


def with_all_files(pinned: PinnedCheckpoint) -> PinnedCheckpoint:
    """Adds what the Hub lists at the pinned revision. Asks once: the record of the Hub's hashes keeps the names too."""
    if known := _read(_record(pinned.repo, pinned.revision)):
        return replace(pinned, files=known.files | pinned.files)

    from huggingface_hub import HfApi

    with hub_errors(pinned.repo):
        listed = HfApi().model_info(pinned.repo, revision=pinned.revision).siblings or []
    files = {file.rfilename: PinnedFile() for file in listed if NEEDED_FILES.fullmatch(file.rfilename)}
    if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
        raise DsparkError(
            f"The Hub lists no config.json with safetensors weights in {pinned.repo} at {pinned.revision}.",
            f"Set HF_ENDPOINT to another mirror.\n{WAYS_ON}",
        )
    return with_hashes(replace(pinned, files=files | pinned.files))


def with_hashes(pinned: PinnedCheckpoint) -> PinnedCheckpoint:
    """Fills in the Hub's own size and hash for each file that has none."""
    missing = [name for name, file in pinned.files.items() if not (file.sha256 or file.git_sha1)]
    if not missing:
        return pinned

    record = _record(pinned.repo, pinned.revision)
    known = _read(record)
    if not known or any(name not in known.files for name in missing):
        known = replace(pinned, files={name: _ask_hash(pinned, name) for name in missing})
        _write(record, known)
    return replace(pinned, files=pinned.files | {name: known.files[name] for name in missing})


def _ask_hash(pinned: PinnedCheckpoint, name: str) -> PinnedFile:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with hub_errors(pinned.repo):
        metadata = get_hf_file_metadata(hf_hub_url(pinned.repo, name, revision=pinned.revision))
    etag = metadata.etag or ""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
        raise DsparkError(
            f"The Hub gave no hash for {name} of {pinned.repo}, so it cannot be checked.",
            f"Set HF_ENDPOINT to another mirror.\n{WAYS_ON}",
        )
    return PinnedFile(metadata.size, sha256=etag) if len(etag) == 64 else PinnedFile(metadata.size, git_sha1=etag)


def _record(repo: str, revision: str) -> Path:
    return paths.stored("pins") / f"{repo.replace('/', '--')}@{revision}.json"


def _read(record: Path) -> PinnedCheckpoint | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        data = json.loads(record.read_text(encoding="utf-8"))
        if data["version"] == PIN_VERSION:
            files = {name: PinnedFile(**file) for name, file in data["files"].items()}
            return PinnedCheckpoint(data["repo"], data["revision"], data["licence"], files)
    return None


def _write(record: Path, pinned: PinnedCheckpoint) -> None:
    with whole_file(record) as partial:
        partial.write_text(json.dumps({"version": PIN_VERSION} | asdict(pinned), indent=1), encoding="utf-8")
