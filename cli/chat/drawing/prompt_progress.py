"""Shows how far the model has read a long prompt, and the time left."""

import math
import sys
import time
from contextlib import ExitStack

from dspark.runtime.console import LINE_SECONDS, REPORTER, is_screen
from dspark.runtime.server.client import PromptProgress


class PromptBar:
    """A bar on a terminal, and an occasional line in a log. It appears with the first update."""

    def __init__(self) -> None:
        self.progress: PromptProgress | None = None
        self.updated_at = self.logged_at = self.ends_at = 0.0
        self.display = ExitStack()

    def update(self, progress: PromptProgress) -> None:
        now, previous, self.progress = time.monotonic(), self.progress, progress
        if not previous:
            self.logged_at = now
            if is_screen(sys.stderr):
                self._start_drawing()
        elif progress.done > previous.done:
            # The latest batch predicts better than the average, because reading slows down as the context fills.
            seconds_per_token = (now - self.updated_at) / (progress.done - previous.done)
            self.ends_at = now + seconds_per_token * (progress.total - progress.done)
        else:
            return
        self.updated_at = now
        if not is_screen(sys.stderr) and now - self.logged_at > LINE_SECONDS:
            self.logged_at = now
            REPORTER.note(f"Reading the prompt: {self._status(progress)}")

    def close(self) -> None:
        self.display.close()

    def _status(self, progress: PromptProgress) -> str:
        minutes, seconds = divmod(max(1, math.ceil(self.ends_at - time.monotonic())), 60)
        return f"{progress.done} of {progress.total} tokens" + f", {minutes}:{seconds:02} left" * bool(self.ends_at)

    def _start_drawing(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        def row() -> Table:
            assert self.progress
            bar = ProgressBar(self.progress.total, self.progress.done, width=20)
            (grid := Table.grid(padding=(0, 1))).add_row("Reading the prompt", bar, self._status(self.progress))
            return grid

        live = Live(get_renderable=row, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self.display.enter_context(live).refresh()
