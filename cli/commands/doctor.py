"""doctor."""

import platform
from collections.abc import Iterator
from typing import Annotated

import typer

from dspark.cli.tables import table
from dspark.runtime import paths
from dspark.runtime.console import printable
from dspark.runtime.engine.build import engine_folder, ready_made_engine, server_path
from dspark.runtime.engine.gpu_build import gpu_engine_folder, ready_made_module
from dspark.runtime.engine.gpu_toolchain import Tool, compiler_tool, tool_warning, tools_for
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import free_space, human_size
from dspark.runtime.host.backends import GPU_BACKENDS, WITHOUT_OUR_KERNELS, Backend, has_module
from dspark.runtime.host.cpu import processor_name, usable_cores
from dspark.runtime.host.gpus import INSTALL_DRIVER, find_devices
from dspark.runtime.launch.readiness import first_run_steps
from dspark.runtime.placement.ranking import all_rankings
from dspark.runtime.placement.verdicts import all_verdicts, forget_all
from dspark.runtime.server.memory import memory_budget
from dspark.runtime.settings.layers import default_model
from dspark.runtime.settings.run import run_settings

Rows = Iterator[list[str]]


def doctor(
    show_all: Annotated[bool, typer.Option("--all", help="Also list the backends that have no GPU here.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Make --backend auto try each GPU again.")] = False,
) -> None:
    """Say whether chat will work, then show devices, memory and toolchains. Builds nothing."""
    if forget:
        forget_all()
    print(printable(f"{_outlook()}\n"), flush=True)
    rows: list[list[str]] = []
    for section in (_computer(), _cpu(), *(_gpu(backend, show_all) for backend in GPU_BACKENDS), _choice()):
        try:
            rows.extend(section)  # keeps the rows that came before an error
        except DsparkError as error:
            rows.append(["  Problem", f"{error.cause} {error.remedy}"])
    print(printable(table(rows)))


def _outlook() -> str:
    try:
        model = default_model()
        steps = first_run_steps(run_settings(model))
    except DsparkError as error:
        return f"dspark chat will not work yet. {error}"
    return f"dspark chat will work, with {model}." + f" It must first {', and '.join(steps)}." * bool(steps)


def _computer() -> Rows:
    import psutil

    yield ["Computer"]
    yield ["  System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"]
    yield ["  Storage", f"{paths.home()}, {human_size(free_space(paths.home()))} free"]
    yield ["  Memory", f"{human_size(psutil.virtual_memory().total)}, {human_size(memory_budget())} available"]


def _tool(tool: Tool) -> list[str]:
    return [f"  {tool.name}", str(tool.path) if tool.path else f"missing: install {tool.install}"]


def _cpu() -> Rows:
    yield ["cpu"]
    yield ["  Device", f"{processor_name()}, {usable_cores().total} threads"]
    engine, compiler = ready_made_engine() or engine_folder(stock=False), compiler_tool()
    yield _tool(compiler)
    if not compiler.path:
        yield ["", "The CPU's engine does not need it: without one, dspark downloads Zig."]
    yield ["  Engine", str(engine) if server_path(engine).is_file() else "not built yet: dspark build --backend cpu"]


def _gpu(backend: Backend, show_all: bool) -> Rows:
    try:
        devices = find_devices(backend)
    except DsparkError:
        yield [backend]
        raise
    has_gpu = any(not device.is_software for device in devices)
    if not has_gpu and not (show_all and (backend != Backend.metal or platform.system() == "Darwin")):
        return
    yield [backend]
    for device in devices:
        kind = "a software rasteriser, which auto never uses" if device.is_software else device.kind
        yield ["  Device", f"{device.name}, {human_size(device.memory)}, {kind}"]
    if not has_gpu:
        yield ["  Device", f"no GPU. {INSTALL_DRIVER[backend]}"]
    if has_module(engine := gpu_engine_folder(backend), backend):
        yield ["  Engine", str(engine)]
    elif ready_made_module(backend):
        yield ["  Engine", "ready-made"]
    else:
        yield from map(_tool, tools_for(backend))
        yield ["  Engine", f"not built yet: dspark build --backend {backend}"]
    if not ready_made_module(backend) and (warning := tool_warning(backend)):
        yield ["  Warning", warning]
    if backend in WITHOUT_OUR_KERNELS:
        yield ["  Models", "run from a copy in the portable form"]


def _choice() -> Rows:
    rows = []
    for verdict in all_verdicts():
        found = verdict.objection() or f"Its numbers agree with the CPU's, at {verdict.speedup:.2f} times the speed."
        rows.append([f"  Tried {verdict.model}", f"{verdict.gpu.name}: {found.splitlines()[0]}"])
    rows += [[f"  Measured for {ranking.model}", ", then ".join(ranking.backends)] for ranking in all_rankings()]
    if rows:
        yield from [["--backend auto (dspark doctor --forget clears this)"], *rows]
