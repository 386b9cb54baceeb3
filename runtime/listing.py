"""Completes a lock entry whose revision is known but whose files are not."""

from dataclasses import replace

from dspark.runtime import hub
from dspark.runtime.errors import DsparkError
from dspark.runtime.lock import PinnedCheckpoint, PinnedFile


def with_all_files(pinned: PinnedCheckpoint) -> PinnedCheckpoint:
    """Adds what the Hub lists at the pinned revision. Asks once: the record of the Hub's hashes keeps the names too."""
    if known := hub._read(hub._record(pinned.repo, pinned.revision)):
        return replace(pinned, files=known.files | pinned.files)

    from huggingface_hub import HfApi

    with hub.hub_errors(pinned.repo):
        listed = HfApi().model_info(pinned.repo, revision=pinned.revision).siblings or []
    files = {file.rfilename: PinnedFile() for file in listed if hub.NEEDED_FILES.fullmatch(file.rfilename)}
    if "config.json" not in files or not any(name.endswith(".safetensors") for name in files):
        raise DsparkError(
            f"The Hub lists no config.json with safetensors weights in {pinned.repo} at {pinned.revision}.",
            f"Set HF_ENDPOINT to another mirror.\n{hub.WAYS_ON}",
        )
    return hub.with_hashes(replace(pinned, files=files | pinned.files))
