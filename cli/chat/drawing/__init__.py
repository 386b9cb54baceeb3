"""Draws replies and progress on a terminal. Only a chat that has one imports this."""
