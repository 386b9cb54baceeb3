"""Downloads, the engine build, and running llama-server."""
