"""The one error that users are meant to see."""


class DsparkError(Exception):
    """What went wrong, and what to do next."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause
        self.remedy = remedy
