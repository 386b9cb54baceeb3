"""Where packaged data and stored files are."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from dspark.runtime.errors import DsparkError

PACKAGE = Path(__file__).parent.parent
LOCK = PACKAGE / "models.lock"
PATCHES = PACKAGE / "patches"
ENGINE = PACKAGE / "engine"
"""Only in a platform wheel."""
DEMO_DRAFT = PACKAGE / "runtime" / "models" / "demo-draft"


def home() -> Path:
    chosen = os.environ.get("DSPARK_HOME")
    return (
        Path(os.path.expanduser(chosen)).absolute()
        if chosen
        else platformdirs.user_cache_path("dspark", appauthor=False)
    )


def stored(name: str) -> Path:
    """A folder under the home, made if missing."""
    folder = home() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DsparkError(
            f"Cannot create {folder}: {error.strerror}.", "Set DSPARK_HOME to a folder that you can write to."
        ) from error
    return folder


def writable(name: str) -> Path | None:
    """As `stored`, for what a command can do without. None on a read-only home."""
    with suppress(DsparkError):
        if os.access(folder := stored(name), os.W_OK):
            return folder
    return None
