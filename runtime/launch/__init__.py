"""From settings to a `Launch`, and from that to a running server."""
