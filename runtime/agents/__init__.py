"""Coding agents: how each is pointed at a server, and how it is run."""
