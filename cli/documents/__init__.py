"""Finds the files that a user names, and turns each into text for a model."""
