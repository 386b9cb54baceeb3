"""The launch command, which runs a coding agent against a local model."""
