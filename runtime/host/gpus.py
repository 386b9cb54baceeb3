"""The GPUs that this computer's drivers report."""

import functools
import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass

from dspark.runtime.errors import DsparkError
from dspark.runtime.host import gpu_probe
from dspark.runtime.host.backends import Backend

PROBE_SECONDS = 20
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

    @property
    def is_software(self) -> bool:
        return self.kind == gpu_probe.SOFTWARE


@functools.cache
def find_devices(backend: Backend) -> tuple[Device, ...]:
    """The likeliest to be fastest comes first. Raises if the driver fails."""
    if backend == Backend.metal:
        if sys.platform == "darwin" and platform.machine() == "arm64":
            return (Device("Apple", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), gpu_probe.INTEGRATED),)
        return ()
    devices = [Device(*found) for found in _ask_driver(backend)]
    return tuple(sorted(devices, key=lambda device: (device.is_software, device.kind != gpu_probe.DISCRETE)))


def _ask_driver(backend: Backend) -> list[tuple[str, int, str]]:
    if not _has_driver_library(backend):
        return []
    command = [sys.executable, "-I", "-S", gpu_probe.__file__, backend]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS, check=True
        )
        return list(json.loads(result.stdout.partition(gpu_probe.MARK.encode())[2].splitlines()[0]))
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


def best_device(backend: Backend, allows_software: bool) -> Device:
    """A software rasteriser is slower than the CPU backend, so it counts only where it was also named to llama.cpp."""
    if not (devices := find_devices(backend)):
        raise DsparkError(f"There is no {backend} device.", INSTALL_DRIVER[backend])
    if devices[0].is_software and not (allows_software and os.environ.get("GGML_VK_VISIBLE_DEVICES")):
        raise DsparkError(
            f"The only {backend} device is a software rasteriser, {devices[0].name}.",
            f"{INSTALL_DRIVER[backend]}\nTo test on the rasteriser, set GGML_VK_VISIBLE_DEVICES=0.",
        )
    return devices[0]
