"""doctor."""

import platform
import shutil
from collections.abc import Iterator

from dspark.cli.tables import table
from dspark.runtime import paths
from dspark.runtime.console import printable
from dspark.runtime.engine.build import engine_folder, ready_made_engine, server_path
from dspark.runtime.engine.gpu_build import gpu_engine_folder, require_buildable
from dspark.runtime.engine.gpu_toolchain import Tool, compiler_tool, tools_for
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import human_size
from dspark.runtime.host.backends import GPU_BACKENDS, WITHOUT_OUR_KERNELS, Backend, has_module
from dspark.runtime.host.cpu import default_threads, processor_name
from dspark.runtime.host.gpus import INSTALL_DRIVER, find_devices
from dspark.runtime.launch.backend import try_each_gpu
from dspark.runtime.launch.ranking import all_rankings
from dspark.runtime.progress import SILENT
from dspark.runtime.server.memory import memory_budget

Rows = Iterator[list[str]]


def doctor() -> None:
    """Show devices, memory and toolchains, and what to install for each missing piece. Builds nothing."""
    rows = [*_computer(), *_cpu()]
    for backend in GPU_BACKENDS:
        if backend != Backend.metal or platform.system() == "Darwin":
            rows += _gpu(backend)
    rows += _choice()
    print(printable(table(rows)))


def _computer() -> Rows:
    import psutil

    home = paths.home()
    disk = shutil.disk_usage(next(path for path in (home, *home.parents) if path.exists()))
    yield ["Computer"]
    yield ["  System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    yield ["  Memory", f"{human_size(psutil.virtual_memory().total)}, {human_size(memory_budget())} available"]
    yield ["  Storage", f"{home}, {human_size(disk.free)} free"]


def _tool(tool: Tool) -> list[str]:
    return [f"  {tool.name}", str(tool.path) if tool.path else f"missing: install {tool.install}"]


def _cpu() -> Rows:
    engine, compiler = ready_made_engine() or engine_folder(stock=False), compiler_tool()
    yield ["cpu"]
    yield ["  Device", f"{processor_name()}, {default_threads()} threads"]
    yield _tool(compiler)
    if not compiler.path:
        yield ["", "Only GPU backends need it: the CPU's engine can be built with Zig, which is downloaded."]
    yield ["  Engine", str(engine) if server_path(engine).is_file() else "not built yet: dspark build --backend cpu"]


def _gpu(backend: Backend) -> Rows:
    yield [backend]
    try:
        devices = find_devices(backend)
        for device in devices:
            kind = "a software rasteriser, which auto never uses" if device.is_software else device.kind
            yield ["  Device", f"{device.name}, {human_size(device.memory)}, {kind}"]
        if all(device.is_software for device in devices):
            yield ["  Device", f"no GPU. {INSTALL_DRIVER[backend]}"]
    except DsparkError as error:
        yield ["  Device", f"{error.cause} {error.remedy}"]
    yield from map(_tool, tools_for(backend))
    if has_module(engine := gpu_engine_folder(backend), backend):
        yield ["  Engine", str(engine)]
    elif _is_buildable(backend):
        yield ["  Engine", f"not built yet: dspark build --backend {backend}"]
    if backend in WITHOUT_OUR_KERNELS:
        yield ["  Models", "run from a copy in the portable form"]


def _is_buildable(backend: Backend) -> bool:
    try:
        require_buildable(backend)
    except DsparkError:
        return False
    return True


def _choice() -> Rows:
    order = [*filter(None, try_each_gpu(lambda gpu: gpu if _is_buildable(gpu) else None, SILENT)), Backend.cpu]
    yield ["--backend auto"]
    yield ["  Tries", ", then ".join(order)]
    for ranking in all_rankings():
        yield [f"  Measured for {ranking.model}", ", then ".join(ranking.backends)]
