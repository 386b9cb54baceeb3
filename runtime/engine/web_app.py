"""llama.cpp's chat app for the browser, built from the pinned source, its lock file and our patches with the user's Node.js."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from dspark.runtime import paths
from dspark.runtime.engine.source import fetch_source, unpack_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space, short_hash
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.progress import SILENT, Reporter

APP_SOURCE = Path("ui", "apps", "chat")
APP_PATCHES = paths.PATCHES / "app"
INSTALL = ("ci", "--include=dev", "--legacy-peer-deps", "--no-audit", "--no-fund")
"""Without --legacy-peer-deps, npm 10 refuses the lock file for lacking optional peers, which npm 11 left out."""
OLDEST_NODE = (22, 17)
"""The most that a package in the app's lock file asks for."""
WORK_BYTES = 1_500_000_000
FOLDER_IN_WHEEL = "ui"


def _complete(folder: Path) -> Path | None:
    return folder if (folder / "index.html").is_file() else None


def ready_made_app() -> Path | None:
    """The one in a platform wheel."""
    return _complete(paths.ENGINE / FOLDER_IN_WHEEL)


def app_folder() -> Path:
    changes = [file.read_bytes() for file in (*_our_files("*.ts"), *_our_files("*.patch"))]
    return paths.home() / "engines" / f"ui-{short_hash(load_lockfile().engine.sha256, changes)}"


def _our_files(pattern: str) -> list[Path]:
    return sorted(APP_PATCHES.glob(pattern))


def build_app(reporter: Reporter = SILENT) -> Path:
    """Returns the folder of the app's files, and builds them if need be."""
    folder = app_folder()
    if found := ready_made_app() or _complete(folder):
        return found
    npm = _find_npm()
    work, log = paths.stored("engines") / f"{folder.name}.work", folder.with_suffix(".log")
    with exclusive(folder.with_suffix(".lock"), reporter, "building the chat app"):
        if _complete(folder):
            return folder
        require_space(work, WORK_BYTES, "Building the chat app", "set DSPARK_HOME to a folder on another disk")
        pin = load_lockfile().engine
        archive = fetch_source(pin, reporter)
        reporter.note(f"Building the chat app, once; this takes some minutes. Log: {log}")
        log.write_bytes(b"")
        try:
            unpack_source(archive, pin, _of_any_length(work))
            _patch(work)
            _run_npm(npm, INSTALL, work, log)
            _run_npm(npm, ["run", "build"], work, log)
            # sw.js is a worker that removes itself. Under this name, it replaces the one of an earlier release.
            shutil.copyfile(work / "dist" / "sw.js", work / "dist" / "service-worker.js")
            shutil.copyfile(work / "LICENSE", work / "dist" / "LICENSE")
            shutil.rmtree(folder, ignore_errors=True)
            (work / "dist").replace(folder)
        finally:
            shutil.rmtree(_of_any_length(work), ignore_errors=True)
    return folder


def _patch(work: Path) -> None:
    import logging

    import patch_ng

    logging.getLogger("patch_ng").setLevel(logging.CRITICAL)
    for file in _our_files("*.ts"):
        shutil.copyfile(file, work / APP_SOURCE / "src" / "lib" / file.name)
    for patch in _our_files("*.patch"):
        changes = patch_ng.fromfile(str(patch))
        if not changes or not changes.apply(root=str(work)):
            raise DsparkError(
                f"The patch {patch.name} does not apply to the pinned chat app.",
                "Reinstall dspark. If you are moving the pin, see patches/app/README.md.",
            )


def _of_any_length(folder: Path) -> Path:
    """The app's paths pass Windows' limit of 259 characters, which this spelling lifts. Node.js uses it by itself."""
    if os.name != "nt":
        return folder
    name = os.path.abspath(folder)
    return Path(rf"\\?\UNC{name[1:]}" if name.startswith(r"\\") else rf"\\?\{name}")


def _find_npm() -> str:
    wanted = f"Node.js {'.'.join(map(str, OLDEST_NODE))} or newer"
    remedy = f"Install {wanted} from https://nodejs.org, or serve without --ui."
    node, npm = shutil.which("node"), shutil.which("npm")
    if not node or not npm:
        raise DsparkError(
            f"Building the chat app needs Node.js, and {'npm' if node else 'node'} is not on PATH.", remedy
        )
    version = subprocess.run([node, "--version"], capture_output=True, text=True, check=False).stdout.strip()
    if tuple(int(part) for part in version.removeprefix("v").split(".")[:2] if part.isdigit()) < OLDEST_NODE:
        raise DsparkError(f"Building the chat app needs {wanted}, and {node} is {version or 'broken'}.", remedy)
    return npm


def _run_npm(npm: str, arguments: Sequence[str], work: Path, log: Path) -> None:
    environment = os.environ | {"LLAMA_UI_OUT_DIR": str(work / "dist"), "NO_COLOR": "1"}
    with log.open("ab") as output:
        result = subprocess.run(
            [npm, *arguments],
            cwd=work / APP_SOURCE,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            check=False,
        )
    if result.returncode:
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        errors = [line.strip()[:300] for line in lines if "error" in line.lower()]
        raise DsparkError(
            "\n".join([f"The chat app did not build: npm {arguments[0]} failed.", *errors[:3]]),
            f"The log is {log}. Check the connection and npm's settings, or serve without --ui.",
        )
