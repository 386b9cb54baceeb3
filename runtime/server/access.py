"""Who may use a server: its address, API key and allowed origins."""

import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text

ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:\d+)?")
KEY_REMEDY = "Give it a key with --api-key-file or DSPARK_API_KEY."


def api_key(file: str | Path | None) -> str | None:
    if file is not None:
        key = read_text(Path(file)).strip()
    elif not (key := os.environ.get("DSPARK_API_KEY", "").strip()):
        return None
    # llama-server reads its keys as one row of CSV.
    if not key or not key.isascii() or not key.isprintable() or set(key) & set(' ,"'):
        raise DsparkError(
            f"{file or 'DSPARK_API_KEY'} does not hold a usable API key.",
            "Give one key, in ASCII, with no space, comma or quote.",
        )
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_key_beyond_loopback(host: str, key: str | None) -> None:
    if not key and not _is_loopback(host):
        raise DsparkError(f"--host {host} would let anyone on the network use the server.", KEY_REMEDY)


def allowed_origins(given: Sequence[str], key: str | None) -> tuple[str, ...]:
    """Spelt as browsers send them."""
    if "*" in given:
        if not key:
            raise DsparkError("--allow-origin '*' would let every web page that you open use the server.", KEY_REMEDY)
        return ("*",)
    origins = []
    for text in given:
        origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.strip().lower().removesuffix("/"))
        if not ORIGIN.fullmatch(origin):
            raise DsparkError(
                f"--allow-origin {text} is not an origin.",
                "Give a scheme and a host with no path, such as http://localhost:3000. Repeat the option for more.",
            )
        origins.append(origin)
    return tuple(origins)
