"""bench --compare-backends: a launch for each backend that works, and their order afterwards."""

from collections.abc import Sequence
from dataclasses import replace

from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.host.gpus import find_devices
from dspark.runtime.measure.summary import Report
from dspark.runtime.placement.backend import on_named_gpu
from dspark.runtime.placement.gpu_trial import GPU_SECONDS
from dspark.runtime.placement.ranking import Ranking, save_ranking
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server


def on_each_backend(on_cpu: Launch, reporter: Reporter) -> list[Launch]:
    launches = [on_cpu]
    for backend in GPU_BACKENDS:
        try:
            if find_devices(backend):
                launch = on_named_gpu(on_cpu, backend, reporter)
                with run_server(server_command(launch), start_seconds=GPU_SECONDS):
                    launches.append(launch)
        except DsparkError as error:
            reporter.note(f"Not using {backend}. {error}")
    if len(launches) == 1:
        reporter.note(f"{on_cpu.name} can run on the CPU alone. dspark doctor says what a GPU needs.")
    return [replace(launch, name=f"{launch.name} on {launch.backend}") for launch in launches]


def remember_order(launch: Launch, summaries: Sequence[Report], reporter: Reporter) -> None:
    """Saves the backends in order of speed. Their ratios are comparable, as each is to the benchmark's first column."""
    if not all(model["against_first_model"] for model in summaries[1:]):
        reporter.note(f"Too few replies of {launch.name} were timed to choose its backend. Give more --seconds.")
    elif len(summaries) > 1 and launch.source:
        ranked = sorted(summaries, key=lambda model: -_clear_speedup(model["against_first_model"]))
        save_ranking(launch.source.key(), Ranking(launch.name, [Backend(model["backend"]) for model in ranked]))
        reporter.note(f"{ranked[0]['backend']} ranks first for {launch.name}, and --backend auto will now prefer it.")


def _clear_speedup(ratio: Report | None) -> float:
    """A GPU that is not clearly faster comes after the CPU."""
    return 1 if not ratio else ratio["median"] if ratio["finding"] == "faster" else min(ratio["median"], 1)
