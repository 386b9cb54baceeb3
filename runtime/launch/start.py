"""Takes launches to a running server, and to the CPU if a GPU that auto chose does not come up."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.placement import gpu_trial
from dspark.runtime.placement.backend import USING_CPU, on_cpu
from dspark.runtime.placement.verdicts import forget_verdict
from dspark.runtime.progress import SILENT, Reporter
from dspark.runtime.server.command import Launch, router_command, server_command
from dspark.runtime.server.memory import count_fitting_together, memory_needed
from dspark.runtime.server.process import Address, ServerProcess, run_server


def command_for(launches: Sequence[Launch]) -> list[str]:
    if len(launches) == 1:
        return server_command(launches[0])
    return router_command(launches, count_fitting_together(launches))


@contextmanager
def start(
    launches: Sequence[Launch],
    reporter: Reporter = SILENT,
    address: Address | None = None,
    log: Path | None = None,
    outlives: bool = False,
) -> Iterator[tuple[Sequence[Launch], ServerProcess]]:
    """One server for these models, and the launches as it runs them. The other arguments are `run_server`'s."""
    command, on_trust = command_for(launches), [launch for launch in launches if launch.may_leave_gpu]
    deadline = gpu_trial.GPU_SECONDS if on_trust else None
    with ExitStack() as stack:
        try:
            with ExitStack() as attempt:
                server = attempt.enter_context(
                    run_server(command, address, log, outlives=outlives, start_seconds=deadline)
                )
                if on_trust and len(launches) > 1:  # a router loads a model only when a request names it
                    largest = max(on_trust, key=memory_needed)
                    replace(server.client, model=largest.alias, timeout=deadline).call("/props")
                stack.push(attempt.pop_all())
        except DsparkError as error:
            launches = _leave_gpu(launches, error, reporter)
            server = stack.enter_context(run_server(command_for(launches), address, log, outlives=outlives))
        yield launches, server


def settle_backend(launch: Launch, reporter: Reporter) -> Launch:
    """Tries a GPU that auto chose, for a command that starts many servers and must know beforehand where they run."""
    if launch.may_leave_gpu:
        try:
            with run_server(server_command(launch), start_seconds=gpu_trial.GPU_SECONDS):
                pass
        except DsparkError as error:
            return _leave_gpu([launch], error, reporter)[0]
    return launch


def _leave_gpu(launches: Sequence[Launch], error: DsparkError, reporter: Reporter) -> list[Launch]:
    if not (chosen := next((launch.gpu for launch in launches if launch.may_leave_gpu), None)):
        raise error
    reporter.note(f"The engine did not start on {chosen.name}. {error.cause}\n{USING_CPU}")
    for launch in launches:
        if launch.may_leave_gpu:
            forget_verdict(launch)
    return [on_cpu(launch, reporter) for launch in launches]
