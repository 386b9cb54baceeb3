"""What --backend means. A named backend works or fails; auto takes the first GPU that works, or else the CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

from dspark.runtime.engine.gpu_build import require_buildable
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, WITHOUT_OUR_KERNELS, Backend
from dspark.runtime.host.gpus import best_device, find_devices
from dspark.runtime.launch.gpu import open_gpu
from dspark.runtime.launch.ranking import load_ranking
from dspark.runtime.models.store import portable_gguf
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import KvType, Launch
from dspark.runtime.server.memory import fit_in_memory

USING_CPU = "Using the CPU. --backend cpu goes there directly."
Result = TypeVar("Result")


def try_each_gpu(
    attempt: Callable[[Backend], Result],
    reporter: Reporter,
    order: Sequence[Backend] = GPU_BACKENDS,
    allows_software: bool = False,
) -> Iterator[Result | None]:
    """Tries each backend that has a device and comes before the CPU. One that fails gives a note, and None."""
    for backend in takewhile(lambda backend: backend != Backend.cpu, order):
        try:
            if any(allows_software or not device.is_software for device in find_devices(backend)):
                yield attempt(backend)
        except DsparkError as error:
            reporter.note(f"Not using {backend}. {error}")
            yield None


def choose_gpu(
    backend: Backend, attempt: Callable[[Backend], Result], reporter: Reporter, order: Sequence[Backend] = GPU_BACKENDS
) -> Result | None:
    """What `attempt` gives for the GPU that `backend` stands for. None means the CPU."""
    if backend != Backend.auto:
        return None if backend == Backend.cpu else attempt(backend)
    has_failed = False
    for result in try_each_gpu(attempt, reporter, order):
        if result:
            return result
        has_failed = True
    if has_failed:
        reporter.note(USING_CPU)
    return None


def check_backend(backend: Backend) -> None:
    """Finds what can be known before minutes of downloading and compiling."""
    if backend in GPU_BACKENDS:
        try:
            best_device(backend, allows_software=True)
            require_buildable(backend)
        except DsparkError as error:
            raise DsparkError(error.cause, f"{error.remedy}\nOr use --backend cpu.") from error


def place(launch: Launch, backend: Backend, reporter: Reporter, only_gpu: Backend | None = None) -> Launch:
    """Puts the launch where it fits in memory. auto follows the order that bench measured for the model, if it has."""
    ranking = launch.source and load_ranking(launch.source.key())
    order = [
        each
        for each in (ranking.backends if ranking else GPU_BACKENDS)
        if only_gpu in (None, each) or each == Backend.cpu
    ]
    placed = choose_gpu(backend, lambda gpu: on_gpu(launch, gpu, gpu == backend, reporter), reporter, order)
    return placed or on_cpu(launch, reporter)


def on_gpu(launch: Launch, backend: Backend, is_named: bool, reporter: Reporter) -> Launch:
    placed = replace(launch, gpu=open_gpu(backend, is_named, reporter), may_leave_gpu=not is_named)
    if backend in WITHOUT_OUR_KERNELS:
        draft = launch.draft and portable_gguf(launch.draft, reporter)
        placed = replace(placed, target=portable_gguf(launch.target, reporter), draft=draft)
    return _fitted(placed, reporter)


def on_cpu(launch: Launch, reporter: Reporter) -> Launch:
    return _fitted(replace(launch, gpu=None, may_leave_gpu=False), reporter)


def _fitted(launch: Launch, reporter: Reporter) -> Launch:
    placed = fit_in_memory(launch)
    if placed.auto_context and placed.context < placed.auto_context:
        cache = f"{placed.kv_type.upper()} cache"
        reporter.note(f"The free memory holds a context of {placed.context} tokens, with its {cache}.")
    elif placed.may_quantize_kv and placed.kv_type == KvType.q8_0:
        reporter.note(f"A context of {placed.context} tokens fits in memory only with a Q8_0 cache, so that is used.")
    return placed
