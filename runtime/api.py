"""What Python programs may import. The package `dspark` exports it."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError, did_you_mean
from dspark.runtime.launch.serving import prepare_serving
from dspark.runtime.launch.start import start
from dspark.runtime.models.resolve import DEFAULT_MODEL, find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.server.bindings import import_bindings, open_llama
from dspark.runtime.server.process import LOOPBACK, Server
from dspark.runtime.settings.layers import default_model, model_of, settings_or_defaults
from dspark.runtime.settings.run import run_settings
from dspark.runtime.settings.table import RUN_SETTINGS, SERVE_SETTINGS

if TYPE_CHECKING:
    from llama_cpp import Llama  # type: ignore[import-not-found, unused-ignore]

__all__ = ["DsparkError", "Server", "load_llama", "serve"]

Model = str | os.PathLike[str]


def _name(model: Model) -> str:
    """Path("./demo") has lost its dot, and must still mean the folder."""
    return model if isinstance(model, str) else os.path.abspath(os.path.expanduser(model))


@contextmanager
def serve(
    *models: Model, engine_arguments: Sequence[str] = (), ui: bool | None = None, **options: Any
) -> Iterator[Server]:
    """Runs a server with the models and their drafts until the block ends. Its `url` suits any OpenAI client.

    It listens on a free loopback port, unless `host` and `port` say otherwise. Other options that are not given come
    from the variables and the settings file. Whatever is missing is fetched, converted and built first, with progress
    on standard error. Raises `DsparkError`.
    """
    known = RUN_SETTINGS | SERVE_SETTINGS
    if unknown := [name for name in options if name not in known]:
        raise DsparkError(
            f"serve has no option {unknown[0]}.", f"{did_you_mean(unknown[0], known)}It has: {', '.join(known)}."
        )
    given = {name: known[name].parse(value, name) for name, value in options.items() if value is not None}
    given |= {name: _name(options[name]) for name in given if known[name].names_model}

    names = list(dict.fromkeys(map(_name, models))) or [default_model()]
    runs = [run_settings(name, **{key: given[key] for key in RUN_SETTINGS if key in given}) for name in names]
    own = settings_or_defaults(names[0], SERVE_SETTINGS, **{"host": LOOPBACK, "port": 0} | given)

    launches, address = prepare_serving(runs, REPORTER, extra=list(map(str, engine_arguments)), ui=ui, **own)
    with (
        tempfile.TemporaryDirectory() as scratch,
        start(launches, REPORTER, address, Path(scratch, "engine.log")) as (_, server),
    ):
        yield server


def load_llama(model: Model = DEFAULT_MODEL, **settings: Any) -> "Llama":
    """Returns a `llama_cpp.Llama` on dspark's engine, which reads every type of ours. It decodes without a draft.

    `model` is a pinned name, a Hub repository, a checkpoint folder or a GGUF file. Whatever is missing is fetched,
    converted and built first, with progress on standard error. `settings` go to `Llama`. Raises `DsparkError`.
    """
    found = find_model(model_of(_name(model)))
    bindings = import_bindings(REPORTER)  # a clash with another llama_cpp shows before a long download
    known = list(inspect.signature(bindings.Llama).parameters)
    for name in settings:
        if name not in known:
            warnings.warn(
                f"Llama has no setting {name}, so it is ignored. {did_you_mean(name, known)}".strip(), stacklevel=2
            )
    return open_llama(stored_gguf(found.source, target=found.target, reporter=REPORTER), REPORTER, **settings)
