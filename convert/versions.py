"""Raise a version when a checkpoint would convert to a better file. Stored files of a lower one are converted again."""

VERSION_KEY = "dspark.converter_version"
"""A file without it has version 1."""
TARGET_VERSION = 2
DRAFT_VERSION = 2


def converter_version(is_draft: bool) -> int:
    return DRAFT_VERSION if is_draft else TARGET_VERSION
