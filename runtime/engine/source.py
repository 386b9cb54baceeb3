"""The pinned llama.cpp source: download, verify, unpack, and add our files and patches."""

import logging
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import exclusive, require_space, sha256_of
from dspark.runtime.lockfile import EngineSource, load_lockfile
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.proxies import normalize_proxy_variables

NOT_COMPILED = ("benches", "docs", "examples", "media", "models", "tests")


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
        # Given the hash, pip checks the archive before it runs any of it to read its metadata.
        requirement = Path(scratch, "requirement.txt")
        requirement.write_text(f"{pin.package}=={pin.version} --hash=sha256:{pin.sha256}\n")
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-input", "--no-deps"]
        command += ["--no-binary", pin.package, "--requirement", str(requirement), "--dest", scratch]
        normalize_proxy_variables()
        environment = os.environ | {"SKBUILD_WHEEL_CMAKE": "false", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)

        downloaded = next(Path(scratch).glob("*.tar.gz"), None)
        if result.returncode or not downloaded or sha256_of(downloaded) != pin.sha256:
            last_lines = "\n".join(result.stderr.strip().splitlines()[-5:])
            raise DsparkError(
                f"pip could not download {pin.package} {pin.version} with its pinned hash:\n{last_lines}",
                f"Check the connection and pip's settings, or save that source archive as {archive}.",
            )
        downloaded.replace(archive)


def unpack_source(archive: Path, pin: EngineSource, tree: Path) -> None:
    """Writes the pristine source to `tree`."""
    unpack(archive, {pin.folder: tree})


def unpack(archive: Path, destinations: dict[str, Path]) -> None:
    """Writes the named files and folders, which lie under the archive's top folder.

    `extractall` would restore their old times, and so hide a changed file from Ninja.
    """
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name.partition("/")[2])
            # .git is a submodule pointer that leads nowhere, and would make Ninja run CMake for ever.
            if not member.isfile() or {".git", ".."} & set(name.parts):
                continue
            for wanted, destination in destinations.items():
                if name.is_relative_to(wanted) and (content := tar.extractfile(member)):
                    (path := destination / name.relative_to(wanted)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content.read())


def overlay_files() -> list[Path]:
    return sorted(path for path in (paths.PATCHES / "overlay").rglob("*") if path.is_file())


def patch_series() -> list[Path]:
    return sorted((paths.PATCHES / "series").glob("*.patch"))


def patch_source(tree: Path) -> None:
    """Adds the overlay to a pristine tree, and applies the series. Needs no git."""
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
    unpack_source(fetch_source(pin, reporter), pin, fresh)
    if is_patched:
        patch_source(fresh)
    for folder in NOT_COMPILED:
        shutil.rmtree(fresh / folder, ignore_errors=True)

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
