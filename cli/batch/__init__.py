"""The batch command: one prompt over many rows."""
