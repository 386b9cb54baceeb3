"""Whether a model runs on the CPU or on a GPU, and the trials and records behind that choice."""
