"""Gets a GPU ready: its engine built and loaded, and the device found in the engine's list."""

import re
import subprocess
from pathlib import Path

from dspark.runtime.engine.build import server_path
from dspark.runtime.engine.gpu_build import build_for_gpu
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend, Gpu
from dspark.runtime.host.gpus import Device, best_device, driver_output, find_devices
from dspark.runtime.placement import gpu_trial
from dspark.runtime.progress import Reporter

DEVICE_PREFIXES = {Backend.vulkan: "Vulkan", Backend.cuda: "CUDA", Backend.hip: "ROCm", Backend.metal: "MTL"}


def open_gpu(backend: Backend, reporter: Reporter) -> Gpu:
    """Builds a backend that the user has named, and finds its best device."""
    device = best_device(backend)
    return listed_gpu(backend, build_for_gpu(backend, reporter=reporter), device)


def listed_gpu(backend: Backend, engine: Path, device: Device) -> Gpu:
    command = [str(server_path(engine)), "--list-devices"]
    try:
        output = driver_output(command, gpu_trial.GPU_SECONDS)
    except subprocess.SubprocessError:
        output = ""
    pattern = rf"^ +({DEVICE_PREFIXES[backend]}\d+): (.*) \(\d+ MiB, (\d+) MiB free\)"
    listed = re.findall(pattern, output, re.MULTILINE)
    # A variable may have hidden the best device from the engine, which must not then be left with a rasteriser.
    for known in (known for known in find_devices(backend) if known.is_software <= device.is_software):
        for label, name, free in listed:
            if known.name in name:
                return Gpu(backend, engine, label, name, int(free) << 20, known.is_discrete)
    raise DsparkError(
        f"The {backend} backend did not load, or cannot use {device.name}.",
        f"Update the GPU's driver. This may say more: {' '.join(command)}",
    )
