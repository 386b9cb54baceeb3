"""The GPUs that this computer's drivers report."""

import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from dspark.runtime import paths
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import short_hash
from dspark.runtime.host import gpu_probe
from dspark.runtime.host.backends import Backend
from dspark.runtime.records import read_record, write_record

PROBE_SECONDS = 20
FOLDER, VERSION = "gpus", 1
DRIVER_VARIABLES = ("VK_", "GGML_VK_", "MESA_", "CUDA_", "HIP_", "HSA_", "ROCR_", "LD_LIBRARY_PATH")
DRIVER_PATHS = (
    "/etc/ld.so.cache",
    "/etc/vulkan/icd.d",
    "/usr/share/vulkan/icd.d",
    "/dev/dri",
    "/dev/dxg",
    "/dev/nvidiactl",
    "%SystemRoot%/System32/DriverStore/FileRepository",
)
"""One of them changes when a driver is installed, and on Linux when a GPU is plugged in or the system starts."""
INSTALL_DRIVER = {
    Backend.vulkan: "Install your GPU's driver; on Debian or Ubuntu: sudo apt install libvulkan1 mesa-vulkan-drivers",
    Backend.cuda: "With an NVIDIA GPU, install its driver; on Debian: sudo apt install nvidia-driver",
    Backend.hip: "With an AMD GPU on Linux, install ROCm 6.3 or later: rocm-hip-runtime, from AMD's repository.",
    Backend.metal: "It needs a Mac with Apple silicon.",
}


@dataclass(frozen=True)
class Device:
    name: str
    memory: int
    kind: str
    driver: int = 0

    @property
    def is_software(self) -> bool:
        return self.kind == gpu_probe.SOFTWARE

    @property
    def is_discrete(self) -> bool:
        return self.kind == gpu_probe.DISCRETE


@dataclass(frozen=True)
class Survey:
    """A driver's answer, kept for as long as the drivers stay the same."""

    drivers: str
    devices: tuple[Device, ...] = ()
    failure: tuple[str, str] | None = None


def known_devices(backend: Backend) -> tuple[Device, ...]:
    """As `find_devices`, without asking a driver that has been asked before."""
    if backend == Backend.metal:
        return find_devices(backend)
    path, drivers = paths.home() / FOLDER / f"devices-{backend}.json", _driver_state()
    if not (survey := read_record(path, Survey, VERSION)) or survey.drivers != drivers:
        if not _has_driver_library(backend):
            return ()
        try:
            survey = Survey(drivers, find_devices(backend))
        except DsparkError as error:
            survey = Survey(drivers, failure=(error.cause, error.remedy))
        if paths.writable(FOLDER):
            write_record(path, survey, VERSION)
    if survey.failure:
        raise DsparkError(*survey.failure)
    return survey.devices


def forget_devices() -> None:
    for path in list((paths.home() / FOLDER).glob("devices-*.json")):
        if read_record(path, Survey, VERSION):
            path.unlink()


def _driver_state() -> str:
    files = [os.path.expandvars(path) for path in DRIVER_PATHS]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(DRIVER_VARIABLES))
    return short_hash([os.path.exists(file) and os.stat(file).st_mtime_ns for file in files], variables)


@functools.cache
def find_devices(backend: Backend) -> tuple[Device, ...]:
    """The likeliest to be fastest comes first. Raises if the driver fails."""
    if backend == Backend.metal:
        if sys.platform == "darwin" and platform.machine() == "arm64":
            memory, system = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), platform.release()
            return (Device("Apple", memory, gpu_probe.INTEGRATED, int(system.replace(".", ""))),)
        return ()
    devices = [Device(*found) for found in _ask_driver(backend)]
    return tuple(sorted(devices, key=lambda device: (device.is_software, not device.is_discrete)))


def driver_output(command: Sequence[str], seconds: float) -> str:
    """What a program prints that loads a GPU's driver. Raises a SubprocessError if it fails or takes too long."""
    # A driver may leave a helper running. That would hold a pipe open, and on Windows no timeout ends the wait for one.
    with tempfile.TemporaryFile() as output:
        subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL, timeout=seconds, check=True
        )
        output.seek(0)
        return output.read().decode(errors="replace")


def _ask_driver(backend: Backend) -> list[tuple[str, int, str, int]]:
    if not _has_driver_library(backend):
        return []
    command = [sys.executable, "-I", "-S", gpu_probe.__file__, backend]
    try:
        return list(json.loads(driver_output(command, PROBE_SECONDS).partition(gpu_probe.MARK)[2].splitlines()[0]))
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        how = "did not answer" if isinstance(error, subprocess.TimeoutExpired) else "crashed"
        raise DsparkError(
            f"The {backend} driver {how} when asked for its devices.", "Update or reinstall it."
        ) from error


def _has_driver_library(backend: Backend) -> bool:
    """Saves a process at most starts. Loading HIP's library would take longer than that process does."""
    if backend == Backend.hip:
        return os.path.exists("/dev/kfd") or os.path.exists("/dev/dxg")
    return gpu_probe.load(backend) is not None


def best_device(backend: Backend) -> Device:
    """A software rasteriser is slower than the CPU backend, so it counts only where it was also named to llama.cpp."""
    if not (devices := find_devices(backend)):
        raise DsparkError(f"There is no {backend} device.", INSTALL_DRIVER[backend])
    if devices[0].is_software and not os.environ.get("GGML_VK_VISIBLE_DEVICES"):
        raise DsparkError(
            f"The only {backend} device is a software rasteriser, {devices[0].name}.",
            f"{INSTALL_DRIVER[backend]}\nTo test on the rasteriser, set GGML_VK_VISIBLE_DEVICES=0.",
        )
    return devices[0]
