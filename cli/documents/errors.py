"""What the readers of all formats refuse."""

from pathlib import Path

from dspark.runtime.errors import DsparkError

UNPACKED_BYTES = 32_000_000
"""The most that a document may unpack to. It is far more than any context holds."""


class EmptyDocument(DsparkError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is empty.", "Save some text in it, or leave it out.")


class DocumentTooLarge(DsparkError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} holds or unpacks to more than {UNPACKED_BYTES // 10**6} MB, which is the limit for a document.",
            "Save the part that you need as a file of its own.",
        )


class EncryptedDocument(DsparkError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is encrypted with a password.", "Open it, and save a copy that has no password.")
