"""The command line, which parses and prints."""
