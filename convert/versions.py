"""Raise a version when a checkpoint would convert to a better file. Stored files of a lower one are converted again."""

VERSION_KEY = "dspark.converter_version"
"""A file without it has version 1."""
TARGET_VERSION = 2
DRAFT_VERSION = 2
PORTABLE_LEAD = 1
"""How far the versions of `portable` files are ahead of those two."""


def converter_version(is_draft: bool, file_type: str | None) -> int:
    return (DRAFT_VERSION if is_draft else TARGET_VERSION) + PORTABLE_LEAD * (file_type == "portable")
