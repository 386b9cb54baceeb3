"""The GPU under test: lavapipe from .ci/gpu-tools, or with --gpu a real one."""

import os
import shutil
from contextlib import contextmanager

import pytest
from harness import ROOT

from dspark.runtime.host.backends import Backend
from dspark.runtime.host.gpus import find_devices
from dspark.runtime.placement.gpu import open_gpu
from dspark.runtime.progress import SILENT

TOOLS = ROOT / ".gpu-tools"
NO_GPU = {
    "VK_DRIVER_FILES": os.devnull,
    "VK_ICD_FILENAMES": os.devnull,
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
}
"""For all other tests, where auto would take a developer's GPU."""


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing: see .ci/gpu-tools")


def hip_compiler():
    found = shutil.which("clang++-19")
    require(found and (TOOLS / "hip").is_dir(), "The HIP toolchain")
    return found


def lavapipe_environment():
    drivers = list(TOOLS.glob("lavapipe/share/vulkan/icd.d/*.json"))
    require(drivers, "lavapipe")
    return dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(drivers[0])) | {
        "GGML_VK_VISIBLE_DEVICES": "0",
        "CMAKE_PREFIX_PATH": os.pathsep.join(str(TOOLS / name) for name in ("shaderc", "lavapipe")),
    }


@contextmanager
def environment(variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        find_devices.cache_clear()
        yield
    find_devices.cache_clear()


@pytest.fixture(scope="session")
def gpu_environment(request):
    return {} if request.config.getoption("gpu") else lavapipe_environment()


@pytest.fixture(scope="session")
def built_gpu(request, engine, gpu_environment):
    with environment(gpu_environment):
        return open_gpu(Backend(request.config.getoption("gpu") or "vulkan"), reporter=SILENT)


@pytest.fixture(scope="module")
def gpu(built_gpu, gpu_environment):
    """Visible for the rest of the module."""
    with environment(gpu_environment):
        yield built_gpu
