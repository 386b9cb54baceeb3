"""What compiling each GPU backend needs: where it is, or how to get it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.engine.toolchain import INSTALL_COMPILER, system_compiler
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend

PREFIX_VARIABLES = ("CMAKE_PREFIX_PATH", "VULKAN_SDK", "CUDA_PATH", "ROCM_PATH", "CONDA_PREFIX")
SYSTEM_PREFIXES = ("/usr/local/cuda", "/opt/rocm", "/usr/local", "/usr", "/opt/homebrew")
OLDEST_VULKAN_HEADERS = 272
"""1.3.272 added the layer settings that llama.cpp uses. Debian 12 has 1.3.239."""
INTEGER_DOT = "GL_EXT_integer_dot_product"


@dataclass(frozen=True)
class Tool:
    name: str
    path: Path | None
    install: str
    cmake_variable: str | None = None


def _prefixes() -> list[Path]:
    named = [folder for name in PREFIX_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep) if folder]
    return [Path(folder).absolute() for folder in (*named, *SYSTEM_PREFIXES)]


def _files(*patterns: str) -> Iterator[Path]:
    return (path for prefix in _prefixes() for pattern in patterns for path in sorted(prefix.glob(pattern)))


def _file(*patterns: str) -> Path | None:
    return next(_files(*patterns), None)


def _program(name: str) -> Path | None:
    """A folder that a variable names wins over the PATH, which wins over the usual places."""
    folders = [str(prefix / "bin") for prefix in _prefixes()]
    folders.insert(-len(SYSTEM_PREFIXES), os.environ.get("PATH", ""))
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    return Path(found).absolute() if found else None


def _vulkan_headers() -> Path | None:
    for header in _files("include/vulkan/vulkan.hpp"):
        core = header.with_name("vulkan_core.h")
        version = re.search(rb"#define VK_HEADER_VERSION (\d+)", core.read_bytes()) if core.is_file() else None
        if version and int(version[1]) >= OLDEST_VULKAN_HEADERS:
            return header.parent.parent
    return None


def _vulkan_tools() -> list[Tool]:
    def package(debian: str, conda: str) -> str:
        if sys.platform == "linux":
            return f"{debian} (Debian 13, Ubuntu 24.04 or later), or conda-forge's {conda}"
        return "the Vulkan SDK"

    spirv = _file(*(f"{folder}/**/SPIRV-HeadersConfig.cmake" for folder in ("share/cmake", "lib*/cmake", "cmake")))
    loader = _file("lib*/libvulkan.so.1", "lib/*-linux-gnu/libvulkan.so.1", "lib/vulkan-1.lib", "lib/libvulkan.1.dylib")
    return [
        Tool("glslc", _program("glslc"), package("glslc", "shaderc"), "Vulkan_GLSLC_EXECUTABLE"),
        Tool(
            f"Vulkan headers 1.3.{OLDEST_VULKAN_HEADERS} or later",
            _vulkan_headers(),
            package("libvulkan-dev", "libvulkan-headers"),
            "Vulkan_INCLUDE_DIR",
        ),
        Tool("SPIR-V headers", spirv and spirv.parent, package("spirv-headers", "spirv-headers"), "SPIRV-Headers_DIR"),
        Tool("Vulkan loader", loader, package("libvulkan1", "libvulkan-loader"), "Vulkan_LIBRARY"),
    ]


def _cuda_tools() -> list[Tool]:
    toolkit = "nvidia-cuda-toolkit, NVIDIA's CUDA Toolkit, or conda-forge's"
    headers = [
        Tool(name, _file(f"include/{name}", f"targets/*/include/{name}"), f"{toolkit} {package}")
        for name, package in (("cublas_v2.h", "libcublas-dev"), ("nvml.h", "cuda-nvml-dev"))
    ]
    return [Tool("nvcc", _program("nvcc"), f"{toolkit} cuda-nvcc", "CMAKE_CUDA_COMPILER"), *headers]


def _hip_tools() -> list[Tool]:
    sdk = "rocm-hip-sdk 6.3 or later, from AMD's repository"
    libraries = [
        Tool(name, _file(f"lib*/cmake/{name}", f"lib/*-linux-gnu/cmake/{name}"), sdk, f"{name}_DIR")
        for name in ("hip", "hipblas", "rocblas")
    ]
    compiler = _file("llvm/bin/clang++", "lib/llvm/bin/clang++", "lib*/rocm/llvm/bin/clang++")
    return [Tool("ROCm's clang++", compiler, sdk, "CMAKE_HIP_COMPILER"), *libraries]


def compiler_tool() -> Tool:
    found = system_compiler()
    return Tool("C++ compiler", Path(found) if found else None, INSTALL_COMPILER)


def tools_for(backend: Backend) -> list[Tool]:
    """Besides a system compiler, for which Zig cannot stand in here."""
    finders = {Backend.vulkan: _vulkan_tools, Backend.cuda: _cuda_tools, Backend.hip: _hip_tools}
    return finders.get(backend, list)()


def tool_flags(backend: Backend) -> list[str]:
    """For CMake."""
    tools = tools_for(backend)
    flags = [f"-D{tool.cmake_variable}={tool.path.as_posix()}" for tool in tools if tool.cmake_variable and tool.path]
    return flags + architecture_flags(backend)


def architecture_flags(backend: Backend) -> list[str]:
    """Without them, the compiler asks the GPU."""
    variable = {Backend.cuda: "CUDAARCHS", Backend.hip: "GPU_TARGETS"}.get(backend, "")
    return [f"-DCMAKE_{backend.upper()}_ARCHITECTURES={chosen}"] if (chosen := os.environ.get(variable)) else []


def tool_warning(backend: Backend) -> str | None:
    """For tools that compile the backend, but make it slow. llama.cpp's build leaves those kernels out in silence."""
    if backend != Backend.vulkan or not (glslc := _program("glslc")):
        return None
    shader = f"#version 460\n#extension {INTEGER_DOT} : require\nvoid main() {{}}\n"
    command = [str(glslc), "-fshader-stage=compute", "--target-env=vulkan1.3", "-o", "-", "-"]
    result = subprocess.run(command, input=shader.encode(), capture_output=True, check=False)
    if f"extension not supported: {INTEGER_DOT}".encode() not in result.stderr:
        return None
    return (
        f"{glslc} cannot compile integer dot products, so the GPU gets kernels with several times the arithmetic. "
        "Install the current Vulkan SDK or conda-forge's shaderc, and name its folder in CMAKE_PREFIX_PATH."
    )


def require_tools(backend: Backend) -> None:
    if backend == Backend.metal and sys.platform != "darwin":
        raise DsparkError("The metal backend exists only on macOS.", "Use --backend auto.")
    if missing := [tool for tool in (compiler_tool(), *tools_for(backend)) if not tool.path]:
        raise DsparkError(
            f"Compiling the {backend} backend needs: {', '.join(tool.name for tool in missing)}.",
            "Install "
            + "; and ".join(dict.fromkeys(tool.install for tool in missing))
            + ". CMAKE_PREFIX_PATH names other folders to look in.",
        )
