"""bench --compare-backends: a launch for each backend that works, and their order afterwards."""

from collections.abc import Sequence
from dataclasses import replace

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import GPU_BACKENDS, Backend
from dspark.runtime.host.gpus import find_devices
from dspark.runtime.launch.backend import on_gpu
from dspark.runtime.launch.gpu import note_passed_over
from dspark.runtime.launch.ranking import Ranking, save_ranking
from dspark.runtime.launch.start import try_start
from dspark.runtime.measure.summary import Report
from dspark.runtime.server.command import Launch


def on_each_backend(on_cpu: Launch) -> list[Launch]:
    launches = [on_cpu]
    for backend in GPU_BACKENDS:
        try:
            if find_devices(backend):
                launch = on_gpu(on_cpu, backend, is_named=True)
                try_start(launch)
                launches.append(launch)
        except DsparkError as error:
            note_passed_over(backend, error, REPORTER)
    if len(launches) == 1:
        REPORTER.note(f"{on_cpu.name} can run on the CPU alone. dspark doctor says what a GPU needs.")
    return [replace(launch, name=f"{launch.name} on {launch.backend}") for launch in launches]


def remember_order(name: str, model_key: str, summaries: Sequence[Report]) -> None:
    """Each ratio is to the benchmark's first column, so they compare."""
    if len(summaries) > 1:
        ranked = sorted(summaries, key=lambda model: -(model["against_first_model"] or {"median": 1})["median"])
        save_ranking(model_key, Ranking(name, [Backend(model["backend"]) for model in ranked]))
        REPORTER.note(f"{ranked[0]['backend']} was fastest for {name}, and --backend auto will now prefer it.")
