"""This computer: its processor, memory and GPUs."""
