"""Speed and quality, measured and returned as data."""
