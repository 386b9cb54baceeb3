"""What a GGUF file holds beside its weights: the tokenizer, the chat templates and the sampling."""
