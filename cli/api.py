"""Where the first release kept the Python interface. `import dspark` has all of it."""

from dspark.runtime.api import DsparkError, load_llama

__all__ = ["DsparkError", "load_llama"]
