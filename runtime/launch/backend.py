"""Puts a launch on the backend that --backend names, or on the best one that works."""

from collections.abc import Sequence
from dataclasses import replace

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.gpu_build import require_buildable
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, WITHOUT_OUR_KERNELS, Backend
from dspark.runtime.host.gpus import best_device
from dspark.runtime.launch.gpu import gpus_worth_trying, note_passed_over, open_gpu
from dspark.runtime.launch.start import USING_CPU
from dspark.runtime.models.store import portable_gguf
from dspark.runtime.server.command import Launch
from dspark.runtime.server.memory import require_memory


def check_backend(backend: Backend) -> None:
    """What can be known before minutes of downloading and compiling."""
    if backend in GPU_BACKENDS:
        try:
            best_device(backend, allows_software=True)
            require_buildable(backend)
        except DsparkError as error:
            raise DsparkError(error.cause, f"{error.remedy}\nOr use --backend cpu.") from error


def on_gpu(launch: Launch, backend: Backend, is_named: bool) -> Launch:
    placed = replace(launch, gpu=open_gpu(backend, is_named, REPORTER), may_leave_gpu=not is_named)
    if backend in WITHOUT_OUR_KERNELS:
        placed = replace(
            placed, target=portable_gguf(launch.target), draft=launch.draft and portable_gguf(launch.draft)
        )
    require_memory(placed)
    return placed


def place(launch: Launch, backend: Backend, order: Sequence[Backend]) -> Launch:
    """`order` is for auto."""
    if backend in GPU_BACKENDS:
        return on_gpu(launch, backend, is_named=True)
    has_failed = False
    for candidate in gpus_worth_trying(order, REPORTER) if backend == Backend.auto else ():
        try:
            return on_gpu(launch, candidate, is_named=False)
        except DsparkError as error:
            note_passed_over(candidate, error, REPORTER)
            has_failed = True
    if has_failed:
        REPORTER.note(USING_CPU)
    require_memory(launch)
    return launch
