"""What a GGUF file's header says about a model."""
