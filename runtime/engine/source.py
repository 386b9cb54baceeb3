"""The pinned llama.cpp source: download, verify, unpack, and add our files and patches."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space, sha256_of
from dspark.runtime.lockfile import EngineSource, load_lockfile
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.proxies import normalize_proxy_variables

WEB_APP = ("ui/apps/chat/src", "ui/apps/chat/tests", "ui/lib")
"""Its sources, which only npm reads. Their paths pass Windows' limit of 259 characters."""
NOT_COMPILED = ("benches", "docs", "examples", "media", "models", "tests", *WEB_APP)


def fetch_source(pin: EngineSource, reporter: Reporter = SILENT) -> Path:
    """Returns the verified source archive."""
    folder = paths.stored("sources")
    archive = folder / f"{pin.package}-{pin.version}.tar.gz"
    with exclusive(folder / "download.lock", reporter, "downloading llama.cpp"):
        if not archive.is_file() or sha256_of(archive) != pin.sha256:
            require_space(folder, pin.size, "llama.cpp's source", "set DSPARK_HOME to a folder on another disk")
            reporter.note(f"Downloading llama.cpp ({pin.package} {pin.version}).")
            _download(pin, archive)
    return archive


def _download(pin: EngineSource, archive: Path) -> None:
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        requirement, downloaded = Path(scratch, "requirement.txt"), Path(scratch, archive.name)
        requirement.write_text(f"{pin.package}=={pin.version} --hash=sha256:{pin.sha256}\n")
        command = [sys.executable, "-P", str(Path(__file__).with_name("pip_without_unpacking.py")), str(downloaded)]
        command += ["download", "--quiet", "--no-input", "--no-deps", "--disable-pip-version-check"]
        command += ["--no-binary", pin.package, "--requirement", str(requirement), "--dest", scratch]
        normalize_proxy_variables()
        environment = os.environ | {"TMPDIR": scratch}  # pip is stopped before it can tidy up
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)

        if result.returncode or not downloaded.is_file() or sha256_of(downloaded) != pin.sha256:
            last_lines = "\n".join(result.stderr.strip().splitlines()[-5:])
            raise DsparkError(
                f"pip could not download {pin.package} {pin.version} with its pinned hash:\n{last_lines}",
                f"Check the connection and pip's settings, or save that source archive as {archive}.\n"
                f"If another hash keeps arriving, the pin may be wrong. DSPARK_LOCK can name a corrected {paths.LOCK.name}.",
            )
        downloaded.replace(archive)


def unpack_source(archive: Path, pin: EngineSource, tree: Path, skipped: Sequence[str] = ()) -> None:
    """Writes the pristine source to `tree`, without the folders in `skipped`."""
    unpack(archive, {pin.folder: tree}, [f"{pin.folder}/{folder}" for folder in skipped])


def unpack(archive: Path, destinations: dict[str, Path], skipped: Sequence[str] = ()) -> None:
    """Writes the named files and folders, which lie under the archive's top folder.

    `extractall` would restore their old times, and so hide a changed file from Ninja.
    """
    import tarfile

    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name.partition("/")[2])
            # .git is a submodule pointer that leads nowhere, and would make Ninja run CMake for ever.
            if not member.isfile() or {".git", ".."} & set(name.parts) or any(map(name.is_relative_to, skipped)):
                continue
            for wanted, destination in destinations.items():
                if name.is_relative_to(wanted) and (content := tar.extractfile(member)):
                    (path := destination / name.relative_to(wanted)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content.read())


def overlay_files() -> list[Path]:
    return sorted(Path(folder, name) for folder, _, names in os.walk(paths.PATCHES / "overlay") for name in names)


def patch_series() -> list[Path]:
    return sorted((paths.PATCHES / "series").glob("*.patch"))


def patch_source(tree: Path) -> None:
    """Adds the overlay to a pristine tree, and applies the series. Needs no git."""
    import logging

    import patch_ng

    logging.getLogger("patch_ng").setLevel(logging.CRITICAL)
    for file in overlay_files():
        destination = tree / file.relative_to(paths.PATCHES / "overlay")
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, destination)
    for patch in patch_series():
        changes = patch_ng.fromfile(str(patch))
        if not changes or not changes.apply(root=str(tree)):
            raise DsparkError(
                f"The patch {patch.name} does not apply to the pinned llama.cpp source.",
                "Reinstall dspark. If you are moving the pin, see patches/README.md.",
            )


def update_tree(tree: Path, is_patched: bool, reporter: Reporter = SILENT) -> None:
    """Makes `tree` this release's source. Files that are the same keep their times, and so are not compiled again."""
    pin, fresh = load_lockfile().engine, tree.with_suffix(".partial")
    shutil.rmtree(fresh, ignore_errors=True)
    unpack_source(fetch_source(pin, reporter), pin, fresh, NOT_COMPILED)
    if is_patched:
        patch_source(fresh)

    wanted = {file.relative_to(fresh) for file in fresh.rglob("*") if file.is_file()}
    for file in tree.rglob("*"):
        if file.is_file() and file.relative_to(tree) not in wanted:
            file.unlink()
    for name in wanted:
        if not (tree / name).is_file() or (tree / name).read_bytes() != (fresh / name).read_bytes():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).replace(tree / name)
    shutil.rmtree(fresh)


def copy_licences(tree: Path, engine: Path) -> None:
    shutil.copytree(tree / "licenses", engine / "licenses", dirs_exist_ok=True)
    shutil.copyfile(tree / "LICENSE", engine / "LICENSE")
