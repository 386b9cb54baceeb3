"""The fastest, simplest way to run MiniCPM5-2B on a laptop."""

from typing import TYPE_CHECKING

__all__ = ["DsparkError", "Server", "__version__", "load_llama", "serve"]
__version__ = "0.1.0"

if TYPE_CHECKING:
    from dspark.runtime.api import DsparkError, Server, load_llama, serve
else:

    def __getattr__(name):
        """Imports the interface on first use, so that the command does not pay for it."""
        if name not in __all__:
            raise AttributeError(f"module 'dspark' has no attribute '{name}'")
        from dspark.runtime import api

        return getattr(api, name)
