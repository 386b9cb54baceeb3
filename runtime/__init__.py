"""Everything between a model's name and a running server."""
