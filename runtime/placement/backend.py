"""What --backend means. A named backend works or fails; auto takes the first GPU that has earned it, or the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from dspark.runtime.engine.gpu_build import build_for_gpu, is_compiled, require_buildable
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, WITHOUT_OUR_KERNELS, Backend, Gpu
from dspark.runtime.host.gpus import best_device, known_devices
from dspark.runtime.models.store import portable_gguf
from dspark.runtime.placement import gpu_trial
from dspark.runtime.placement.gpu import listed_gpu, open_gpu
from dspark.runtime.placement.ranking import load_ranking
from dspark.runtime.placement.verdicts import Verdict, is_news, load_verdict, save_verdict
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import KvType, Launch
from dspark.runtime.server.memory import crowding_warning, fit_in_memory, prefers_q8_0

USING_CPU = "Using the CPU. dspark doctor says more."
QUICK_TO_BUILD = (Backend.metal,)
"""Its shaders are compiled when it runs."""
Result = TypeVar("Result")


def choose_gpu(
    backend: Backend,
    attempt: Callable[[Backend], Result],
    reporter: Reporter,
    order: Sequence[Backend] = GPU_BACKENDS,
    says_once: bool = True,
) -> Result | None:
    """What `attempt` gives for the GPU that `backend` stands for. None means the CPU."""
    if backend != Backend.auto:
        return None if backend == Backend.cpu else attempt(backend)
    has_objected = False
    for gpu in takewhile(lambda each: each != Backend.cpu, order):
        try:
            if any(not device.is_software for device in known_devices(gpu)):
                return attempt(gpu)
        except DsparkError as error:
            reason = f"Not using {gpu}. {error}"
            if not says_once or is_news(reason):
                reporter.note(reason)
                has_objected = True
    if has_objected:
        reporter.note(USING_CPU)
    return None


def require_no_long_build(backend: Backend, stock: bool = False) -> None:
    require_buildable(backend, stock)
    if backend not in QUICK_TO_BUILD and not is_compiled(backend, stock):
        raise DsparkError(
            "There is a GPU, but its backend has not been compiled for this release, which takes a long time.",
            f"To do that: dspark build --backend {backend}{' --stock' * stock}",
        )


def built_gpu_engine(backend: Backend, stock: bool, reporter: Reporter) -> Path | None:
    """The folder of the engine that `backend` stands for. None means the CPU's."""

    def attempt(gpu: Backend) -> Path:
        if gpu != backend:
            require_no_long_build(gpu, stock)
        return build_for_gpu(gpu, stock, reporter, retries=gpu == backend)

    return choose_gpu(backend, attempt, reporter, says_once=False)


def check_backend(backend: Backend) -> None:
    """Finds what can be known before minutes of downloading and compiling."""
    if backend in GPU_BACKENDS:
        try:
            best_device(backend)
            require_buildable(backend)
        except DsparkError as error:
            raise DsparkError(error.cause, f"{error.remedy}\nOr use --backend cpu.") from error


def place(launch: Launch, backend: Backend, reporter: Reporter, only_gpu: Backend | None = None) -> Launch:
    """Puts the launch where it fits in memory. auto follows the order that bench measured for the model, if it has."""
    if backend in GPU_BACKENDS:
        return on_named_gpu(launch, backend, reporter)
    ranking = launch.source and load_ranking(launch.source.key())
    order = [
        each
        for each in (ranking.backends if ranking else GPU_BACKENDS)
        if only_gpu in (None, each) or each == Backend.cpu
    ]
    placed = choose_gpu(backend, lambda gpu: _on_proven_gpu(launch, gpu, bool(ranking), reporter), reporter, order)
    return _with_notes(placed, reporter) if placed else on_cpu(launch, reporter)


def on_named_gpu(launch: Launch, backend: Backend, reporter: Reporter) -> Launch:
    return _with_notes(_on_gpu(launch, open_gpu(backend, reporter), False, reporter), reporter)


def on_cpu(launch: Launch, reporter: Reporter) -> Launch:
    return _with_notes(fit_in_memory(replace(launch, gpu=None, may_leave_gpu=False)), reporter)


def _on_proven_gpu(launch: Launch, backend: Backend, is_ranked: bool, reporter: Reporter) -> Launch:
    """Each type of cache has its own kernels, so one that is chosen to fit in memory needs its own trial."""
    placed = _after_trial(launch, backend, is_ranked, reporter)
    if placed.kv_type == launch.kv_type:
        return placed
    return _after_trial(replace(launch, kv_type=placed.kv_type), backend, is_ranked, reporter)


def _after_trial(launch: Launch, backend: Backend, is_ranked: bool, reporter: Reporter) -> Launch:
    """A benchmark's order outweighs the trial's timing, but not its check of the numbers."""
    if not (verdict := load_verdict(launch, backend)):
        require_no_long_build(backend)
        verdict = _try_out(launch, backend, reporter)
        save_verdict(launch, verdict)
    if objection := verdict.fault if is_ranked else verdict.objection():
        raise DsparkError(f"{verdict.gpu.name}: {objection}", "To try it again: dspark doctor --forget")
    return _on_gpu(launch, verdict.gpu, True, reporter)


def _try_out(launch: Launch, backend: Backend, reporter: Reporter) -> Verdict:
    """Raises for what is not the GPU's fault, and so is not to be remembered."""
    device, engine = known_devices(backend)[0], build_for_gpu(backend, reporter=reporter, retries=False)
    gpu = Gpu(backend, engine, "", device.name, device.memory, device.is_discrete)
    _on_gpu(launch, gpu, True, reporter)  # what could never run there is refused at each start, so that must be quick
    try:
        gpu = listed_gpu(backend, engine, device)
    except DsparkError as error:
        return Verdict(launch.name, gpu, str(error))
    placed = replace(_on_gpu(launch, gpu, True, reporter), kv_type=launch.kv_type)

    cache = " with a Q8_0 cache" * (launch.kv_type == KvType.q8_0)
    reporter.note(f"Checking {launch.name}{cache} on {gpu.name} against the CPU, once.")
    expected = gpu_trial.sample(launch)
    try:
        found = gpu_trial.sample(placed)
    except DsparkError as error:
        return Verdict(launch.name, gpu, error.cause)
    if where := gpu_trial.disagreement(expected, found):
        return Verdict(launch.name, gpu, f"Its numbers for {launch.name} differ from the CPU's {where}.")
    return Verdict(launch.name, gpu, speedup=expected.seconds / found.seconds)


def _on_gpu(launch: Launch, gpu: Gpu, may_leave: bool, reporter: Reporter) -> Launch:
    placed = replace(launch, gpu=gpu, may_leave_gpu=may_leave)
    if gpu.backend in WITHOUT_OUR_KERNELS:
        draft = launch.draft and portable_gguf(launch.draft, reporter)
        placed = replace(placed, target=portable_gguf(launch.target, reporter), draft=draft)
    return fit_in_memory(placed)


def _with_notes(placed: Launch, reporter: Reporter) -> Launch:
    """Says what was given up to fit in memory."""
    if placed.auto_context and placed.context < placed.auto_context:
        cache = f"{placed.kv_type.upper()} cache"
        reporter.note(f"The free memory holds a context of {placed.context} tokens, with its {cache}.")
    elif placed.may_quantize_kv and placed.kv_type == KvType.q8_0 and not prefers_q8_0(placed):
        reporter.note(f"A context of {placed.context} tokens fits in memory only with a Q8_0 cache, so that is used.")
    if warning := crowding_warning(placed):
        reporter.note(warning)
    return placed
