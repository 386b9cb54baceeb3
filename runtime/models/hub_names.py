"""The ways to name something on the Hub: `owner/name`, `hf.co/owner/name:TYPE`, or a page's address."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.parts import SPLIT_PART

HOST = r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://"
PLACE = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*?)(?:\.git)?"
    r"(?::(?P<type>[\w.-]+)|/(?:tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<file>.+))?)?",
    re.ASCII,
)
USUAL_TYPE = "Q4_K_M"


@dataclass(frozen=True)
class HubName:
    repo: str
    revision: str = "main"
    gguf: str | None = None
    """Chooses among GGUF files: a path in the repository, or a type such as Q4_K_M."""
    has_host: bool = False

    def __str__(self) -> str:
        return f"{self.repo}:{self.gguf}" if self.gguf else self.repo


def parse_hub_name(argument: str) -> HubName | None:
    mirror = re.escape(os.environ.get("HF_ENDPOINT", "").rstrip("/"))
    host = re.match(f"{HOST}|{mirror}/" if mirror else HOST, argument, re.IGNORECASE)
    if not host and not re.match("https?://", argument, re.IGNORECASE):
        found = PLACE.fullmatch(argument)
        is_name = found and not found["revision"] and not found["repo"].endswith(".gguf")
        return HubName(found["repo"], gguf=_type(found)) if found and is_name else None

    found = host and PLACE.fullmatch(re.split("[?#]", argument[host.end() :])[0].rstrip("/"))
    if not found or found["repo"].startswith(("datasets/", "spaces/")):
        raise DsparkError(
            f"{argument} is not the address of a model on the Hugging Face Hub.",
            "Use hf.co/owner/name. For a model from elsewhere, download it and pass its folder or GGUF file.",
        )
    file = unquote(found["file"] or "")
    if file and not file.endswith(".gguf"):
        raise DsparkError(
            f"{argument} is a part of a repository, and not a GGUF file.",
            f"Name the whole of it: hf.co/{found['repo']}",
        )
    return HubName(found["repo"], unquote(found["revision"] or "main"), file or _type(found), has_host=True)


def _type(found: re.Match[str]) -> str | None:
    return None if found["type"] == "latest" else found["type"]


def matching_files(wanted: str, files: Iterable[str]) -> list[str]:
    """The file of that path, or else those whose names end with that type."""
    ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    return [wanted] if wanted in files else list(filter(ending.search, files))


def choose_gguf(name: HubName, listed: list[str]) -> str:
    files = [file for file in listed if file.endswith(".gguf") and "mmproj" not in file.lower()]
    chosen = files if len(files) == 1 and not name.gguf else matching_files(name.gguf or USUAL_TYPE, files)
    if any(map(SPLIT_PART.search, chosen)):
        raise DsparkError(
            f"{name} is split into several files, and dspark downloads only single ones.",
            "Download the parts into one folder, and pass the path of the first.",
        )
    if len(chosen) != 1:
        raise DsparkError(
            f"{name.repo} has {len(chosen) or 'no'} GGUF files that match {name.gguf or USUAL_TYPE}.",
            f"Name one as {name.repo}:TYPE or {name.repo}:FILE. It has: {', '.join(files) or 'none'}.",
        )
    return chosen[0]
