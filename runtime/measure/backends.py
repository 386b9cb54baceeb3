"""bench --compare-backends: a launch for each backend that works, and their order afterwards."""

from collections.abc import Sequence
from dataclasses import replace

from dspark.runtime.host.backends import Backend
from dspark.runtime.launch.backend import on_gpu, try_each_gpu
from dspark.runtime.launch.ranking import Ranking, save_ranking
from dspark.runtime.measure.summary import Report
from dspark.runtime.progress import Reporter
from dspark.runtime.server.command import Launch, server_command
from dspark.runtime.server.process import run_server


def on_each_backend(on_cpu: Launch, reporter: Reporter) -> list[Launch]:
    def attempt(backend: Backend) -> Launch:
        launch = on_gpu(on_cpu, backend, True, reporter)
        with run_server(server_command(launch)):
            return launch

    launches = [on_cpu, *filter(None, try_each_gpu(attempt, reporter, allows_software=True))]
    if len(launches) == 1:
        reporter.note(f"{on_cpu.name} can run on the CPU alone. dspark doctor says what a GPU needs.")
    return [replace(launch, name=f"{launch.name} on {launch.backend}") for launch in launches]


def remember_order(launch: Launch, summaries: Sequence[Report], reporter: Reporter) -> None:
    """Saves the backends in order of speed. Their ratios are comparable, as each is to the benchmark's first column."""
    if len(summaries) > 1 and launch.source:
        ranked = sorted(summaries, key=lambda model: -(model["against_first_model"] or {"median": 1})["median"])
        save_ranking(launch.source.key(), Ranking(launch.name, [Backend(model["backend"]) for model in ranked]))
        reporter.note(f"{ranked[0]['backend']} was fastest for {launch.name}, and --backend auto will now prefer it.")
