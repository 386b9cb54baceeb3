"""Ollama's store: manifests/HOST/OWNER/NAME/TAG lists a model's layers, and blobs/ holds each under its hash."""

import json
import os
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text

DEFAULT_HOST, DEFAULT_OWNER, DEFAULT_TAG = "registry.ollama.ai", "library", "latest"
SERVICE_FOLDERS = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
SERVICE_SETTINGS = Path("/etc/systemd/system")


def store_folders() -> list[Path]:
    """OLLAMA_MODELS names the only one. Without it: the app's choice, the Linux service's, and the usual places."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        folders = [chosen]
    else:
        folders = [*_chosen_in_app(), *_chosen_for_service(), "~/.ollama/models", *SERVICE_FOLDERS]
    return [Path(os.path.expanduser(folder)).absolute() for folder in folders]


def _chosen_in_app() -> list[str]:
    database = platformdirs.user_data_path("Ollama", appauthor=False) / "db.sqlite"
    if not os.path.isfile(database):
        return []
    import sqlite3

    # Even a reader would create the write-ahead log, unless it takes the file for one that cannot change.
    mode = "mode=ro" if os.path.exists(f"{database}-wal") else "immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{database.as_uri()}?{mode}", uri=True)) as connection:
        return [str(folder) for (folder,) in connection.execute("SELECT models FROM settings") if folder]
    return []


def _chosen_for_service() -> list[str]:
    found: list[tuple[str, str]] = []
    for unit in (SERVICE_SETTINGS / "ollama.service", *sorted(SERVICE_SETTINGS.glob("ollama.service.d/*.conf"))):
        with suppress(OSError, DsparkError):
            lines = "\n".join(re.findall(r"(?m)^\s*Environment\s*=(.*)", read_text(unit)))
            found += re.findall(r'(?:"OLLAMA_MODELS=|\bOLLAMA_MODELS=")([^"]+)"|\bOLLAMA_MODELS=(\S+)', lines)
    return [quoted or bare for quoted, bare in found[-1:]]


@dataclass(frozen=True)
class OllamaModel:
    manifest: Path

    @property
    def full_name(self) -> str:
        host, owner, name, tag = self.manifest.parts[-4:]
        return f"{host}/{owner}/{name}:{tag}"

    @property
    def name(self) -> str:
        """As short as Ollama takes it."""
        short = self.full_name.removeprefix(f"{DEFAULT_HOST}/").removeprefix(f"{DEFAULT_OWNER}/")
        return short.removesuffix(f":{DEFAULT_TAG}")

    def layers(self) -> dict[str, list[Path]]:
        """The files by their kind, such as model, system or params."""
        layers: dict[str, list[Path]] = {}
        try:
            for layer in json.loads(self.manifest.read_bytes()).get("layers") or []:
                blob = self.manifest.parents[4] / "blobs" / re.sub(r"\W", "-", layer["digest"])
                layers.setdefault(layer["mediaType"].rpartition(".")[2], []).append(blob)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"{self.manifest} cannot be read ({error})") from error
        return layers

    def file(self) -> Path:
        layers = self.layers()
        if "adapter" in layers:
            raise DsparkError(
                f"Ollama's {self.name} has an ADAPTER, which dspark does not apply to a GGUF file.",
                "Pass the folder that peft saved the adapter in, and dspark merges it into its base.",
            )
        if len(files := layers.get("model", [])) != 1:
            raise DsparkError(
                f"Ollama's {self.name} is not one GGUF file: it runs in the cloud, or is stored in another form.",
                "Choose another model. dspark list shows those that can run.",
            )
        if not os.path.isfile(files[0]):
            raise self._damaged(f"{files[0]} is missing")
        return files[0]

    def system_prompt(self) -> str | None:
        return self._text("system")

    def parameters(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text("params") or "{}"))
        except (ValueError, TypeError) as error:
            raise self._damaged("its parameters are not a JSON object") from error

    def _text(self, kind: str) -> str | None:
        try:
            return next((file.read_bytes().decode(errors="replace") for file in self.layers().get(kind, [])), None)
        except OSError as error:
            raise self._damaged(f"{error.filename} cannot be read ({error.strerror})") from error

    def _damaged(self, how: str) -> DsparkError:
        return DsparkError(f"Ollama's {self.name} is damaged: {how}.", f"Get it again: ollama pull {self.name}")


def ollama_models() -> list[OllamaModel]:
    """Of two with one name, the earlier folder's."""
    found: dict[str, OllamaModel] = {}
    for folder in store_folders():
        with suppress(OSError):
            for model in map(OllamaModel, sorted(folder.glob("manifests/*/*/*/[!.]*"))):
                found.setdefault(model.name.lower(), model)
    return list(found.values())


def find_in_ollama(name: str) -> OllamaModel | None:
    tagged = name if ":" in name.rpartition("/")[2] else f"{name}:{DEFAULT_TAG}"
    full_name = "/".join([*(DEFAULT_HOST, DEFAULT_OWNER)[: max(2 - name.count("/"), 0)], tagged]).lower()
    return next((model for model in ollama_models() if model.full_name.lower() == full_name), None)
