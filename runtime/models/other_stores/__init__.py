"""The models that Ollama and LM Studio have stored. Their folders are only ever read."""
