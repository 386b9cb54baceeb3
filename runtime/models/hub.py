"""Asks the Hub what a repository holds, once: the answers are stored, so that later runs work offline."""

import glob
import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.lockfile import PinnedAdapter, PinnedCheckpoint, PinnedFile
from dspark.runtime.models.hub_names import HubName, choose_gguf
from dspark.runtime.models.local import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dspark.runtime.models.network import WAYS_ON, Hub, Result, await_answer, timeout_seconds, with_retries
from dspark.runtime.models.transfer import first_bytes
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.records import read_record, write_record

PIN_VERSION = 1
NEEDED_FILES = re.compile(
    r"((generation_|tokenizer_|adapter_)?config|tokenizer|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(modules|sentence_bert_config|\d+_Pooling/config)\.json"
    r"|(chat_template|additional_chat_templates/[\w-]+)\.jinja|model[\w.-]*\.safetensors(\.index\.json)?"
)
LONGEST_ADAPTER_CONFIG = 10_000_000


def pin_repository(name: HubName, reporter: Reporter = SILENT) -> PinnedCheckpoint:
    """A repository that models.lock does not list, at the revision that was current when it was first used."""
    is_plain = (name.revision, name.gguf) == ("main", None)
    record = _record(name.repo, "main" if is_plain else f"main+{short_hash(name.revision, name.gguf)}")
    if pinned := _read(record):
        return pinned

    commit, listed = _list_files(name.repo, name.revision, reporter)
    has_gguf = any(file.endswith(".gguf") for file in listed)
    if _has_checkpoint(listed) and not name.gguf:
        files = list(filter(NEEDED_FILES.fullmatch, listed))
    elif ADAPTER_CONFIG in listed and not name.gguf and (ADAPTER_WEIGHTS in listed or not has_gguf):
        _write(record, pinned := with_hashes(_adapter(name.repo, commit, listed, reporter), reporter))
        return pinned
    elif name.gguf or has_gguf:
        files = [choose_gguf(name, listed)]
    else:
        raise DsparkError(
            f"{name} holds no config.json with safetensors weights, and no GGUF file.", "Name another repository."
        )
    pinned = with_hashes(PinnedCheckpoint(name.repo, commit, None, dict.fromkeys(files, PinnedFile())), reporter)
    _write(record, pinned)
    return pinned


def _adapter(repo: str, commit: str, listed: list[str], reporter: Reporter) -> PinnedAdapter:
    from dspark.convert.adapters import named_base

    if ADAPTER_WEIGHTS not in listed:
        raise DsparkError(
            f"{repo} holds a PEFT adapter without {ADAPTER_WEIGHTS}, and .bin files are not read.",
            "Load the adapter with peft, save it again, and pass that folder.",
        )
    try:
        settings = dict(json.loads(first_bytes(Hub(repo, commit), ADAPTER_CONFIG, LONGEST_ADAPTER_CONFIG, reporter)))
    except (ValueError, TypeError) as error:
        raise DsparkError(f"{ADAPTER_CONFIG} of {repo} is not a JSON object.", "Name another repository.") from error
    files = dict.fromkeys([*filter(NEEDED_FILES.fullmatch, listed), ADAPTER_WEIGHTS], PinnedFile())
    base, revision = named_base(settings)
    return PinnedAdapter(repo, commit, None, files, base=base, base_revision=revision)


def unpin_repository(repo: str) -> None:
    """The next use takes the revision that is current then."""
    first = _record(repo, "main")
    for record in first.parent.glob(f"{glob.escape(first.stem)}*.json"):
        if _read(record):
            record.unlink(missing_ok=True)


def with_all_files(pinned: PinnedCheckpoint, reporter: Reporter = SILENT) -> PinnedCheckpoint:
    """Adds what the Hub lists at the pinned revision. Asks once: the record of the Hub's hashes keeps the names too."""
    if known := _read(_record(pinned.repo, pinned.revision)):
        return replace(pinned, files=known.files | pinned.files)

    _, listed = _list_files(pinned.repo, pinned.revision, reporter)
    if not _has_checkpoint(listed):
        raise DsparkError(
            f"The Hub lists no config.json with safetensors weights in {pinned.repo} at {pinned.revision}.",
            f"Set HF_ENDPOINT to another mirror.\n{WAYS_ON}",
        )
    files = dict.fromkeys(filter(NEEDED_FILES.fullmatch, listed), PinnedFile())
    return with_hashes(replace(pinned, files=files | pinned.files), reporter)


def with_hashes(pinned: PinnedCheckpoint, reporter: Reporter = SILENT) -> PinnedCheckpoint:
    """Fills in the Hub's own size and hash for each file that has none."""
    missing = [name for name, file in pinned.files.items() if not (file.sha256 or file.git_sha1)]
    if not missing:
        return pinned

    record = _record(pinned.repo, pinned.revision)
    known = earlier.files if (earlier := _read(record)) else {}
    if unknown := [name for name in missing if name not in known]:
        known |= {name: _ask_hash(pinned, name, reporter) for name in unknown}
        _write(record, replace(pinned, files=known))
    return replace(pinned, files=pinned.files | {name: known[name] for name in missing})


def _has_checkpoint(listed: list[str]) -> bool:
    return "config.json" in listed and any(re.fullmatch(r"model[\w.-]*\.safetensors", name) for name in listed)


def _ask(repo: str, request: Callable[[], Result], reporter: Reporter) -> Result:
    hub = Hub(repo)
    return with_retries(lambda: await_answer(request, hub, reporter), hub, reporter)


def _list_files(repo: str, revision: str, reporter: Reporter) -> tuple[str, list[str]]:
    """The commit that the revision stands for, and the names of its files."""
    from huggingface_hub import HfApi

    info = _ask(repo, lambda: HfApi().model_info(repo, revision=revision, timeout=timeout_seconds()), reporter)
    if not re.fullmatch(r"\w+", commit := info.sha or ""):
        raise DsparkError(f"The Hub gave no revision for {repo}.", f"Set HF_ENDPOINT to another mirror.\n{WAYS_ON}")
    # The names become paths in the cache.
    return commit, [file.rfilename for file in info.siblings or [] if not re.search(r"^/|\.\.[/\\]|:", file.rfilename)]


def _ask_hash(pinned: PinnedCheckpoint, name: str, reporter: Reporter) -> PinnedFile:
    from huggingface_hub import get_hf_file_metadata

    url = Hub(pinned.repo, pinned.revision).url(name)
    metadata = _ask(pinned.repo, lambda: get_hf_file_metadata(url, timeout=timeout_seconds()), reporter)
    etag = metadata.etag or ""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
        raise DsparkError(
            f"The Hub gave no hash for {name} of {pinned.repo}, so it cannot be checked.",
            f"Set HF_ENDPOINT to another mirror.\n{WAYS_ON}",
        )
    return PinnedFile(metadata.size, sha256=etag) if len(etag) == 64 else PinnedFile(metadata.size, git_sha1=etag)


def _record(repo: str, revision: str) -> Path:
    return paths.home() / "pins" / f"{repo.replace('/', '--')}@{revision}.json"


def _read(record: Path) -> PinnedCheckpoint | None:
    return read_record(record, PinnedAdapter, PIN_VERSION) or read_record(record, PinnedCheckpoint, PIN_VERSION)


def _write(record: Path, pinned: PinnedCheckpoint) -> None:
    write_record(paths.stored("pins") / record.name, pinned, PIN_VERSION)
