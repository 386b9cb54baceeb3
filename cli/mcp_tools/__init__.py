"""Lets a chat use the tools of MCP servers."""
