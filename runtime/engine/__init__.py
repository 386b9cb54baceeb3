"""llama.cpp with our patches: its source, its toolchains and its build."""
