"""llama-server's command line, process, client and memory, and the Python bindings."""
