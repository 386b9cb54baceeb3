"""What Python programs may import. It is here because finding a model by name needs every other package."""

import os
from typing import TYPE_CHECKING, Any

from dspark.runtime.console import REPORTER
from dspark.runtime.errors import DsparkError
from dspark.runtime.models.resolve import DEFAULT_MODEL, find_model
from dspark.runtime.models.store import stored_gguf
from dspark.runtime.server.bindings import import_bindings, open_llama

if TYPE_CHECKING:
    from llama_cpp import Llama  # type: ignore[import-not-found, unused-ignore]

__all__ = ["DsparkError", "load_llama"]


def load_llama(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> "Llama":
    """Returns a `llama_cpp.Llama` on dspark's engine, which reads every type of ours. It decodes without a draft.

    `model` is a pinned name, a Hub repository, a checkpoint folder or a GGUF file. Whatever is missing is fetched,
    converted and built first, with progress on standard error. `settings` go to `Llama`. Raises `DsparkError`.
    """
    # Path("./demo") has lost its dot, and must still mean the folder.
    found = find_model(model if isinstance(model, str) else os.path.abspath(os.path.expanduser(model)))
    import_bindings(REPORTER)  # a clash with another llama_cpp shows before a long download
    return open_llama(stored_gguf(found.source, target=found.target, reporter=REPORTER), REPORTER, **settings)
