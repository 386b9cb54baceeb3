"""From a model's name to a GGUF file in the store, and freeing it again."""
