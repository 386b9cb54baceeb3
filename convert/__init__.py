"""Checkpoints to GGUF, without PyTorch. Takes paths and never downloads."""
