"""Starting a server again on the CPU, when a GPU that auto chose does not come up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from dspark.runtime.engine.build import build
from dspark.runtime.errors import DsparkError
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import Launch
from dspark.runtime.server.memory import require_memory
from dspark.runtime.server.private import our_server, private
from dspark.runtime.server.process import Server

USING_CPU = "Using the CPU. --backend cpu goes there directly."


def _on_cpu(launches: Sequence[Launch], error: DsparkError, reporter: Reporter) -> list[Launch]:
    if not (chosen := next((launch.gpu for launch in launches if launch.may_leave_gpu), None)):
        raise error
    reporter.note(f"The engine did not start on {chosen.name}. {error.cause}\n{USING_CPU}")
    moved = [replace(launch, gpu=None, may_leave_gpu=False) for launch in launches]
    for launch in moved:
        require_memory(launch)
    return moved


@contextmanager
def started(
    launches: Sequence[Launch], start: Callable[[Sequence[Launch]], AbstractContextManager[Server]], reporter: Reporter
) -> Iterator[Server]:
    with ExitStack() as stack:
        try:
            engine = stack.enter_context(start(launches))
        except DsparkError as error:
            engine = stack.enter_context(start(_on_cpu(launches, error, reporter)))
        yield engine


def try_start(launch: Launch) -> None:
    with private(our_server(build(), launch)):
        pass


def proven(launch: Launch, reporter: Reporter) -> Launch:
    """For a command that starts many servers, and must know beforehand where they run."""
    if launch.may_leave_gpu:
        try:
            try_start(launch)
        except DsparkError as error:
            return _on_cpu([launch], error, reporter)[0]
    return launch
