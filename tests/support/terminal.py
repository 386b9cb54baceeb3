"""dspark in a pseudo-terminal, whose screen and scrollback are those that a user would see."""

import os
import re

import pexpect
import pyte
from harness import DSPARK, wait_for

CTRL_C, CTRL_D, CTRL_R, UP, LEFT, ALT_ENTER = "\x03", "\x04", "\x12", "\x1b[A", "\x1b[D", "\x1b\r"


class Screen(pyte.Screen):
    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrolled_away = []

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrolled_away.append(self.row(0))
        super().index()

    def row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()

    @property
    def rows(self):
        return [*self.scrolled_away, *map(self.row, range(self.lines))]

    def first_cell(self, text):
        y = next(y for y in range(self.lines) if text in self.row(y))
        return self.buffer[y][self.row(y).index(text)]


class Terminal:
    def __init__(self, *arguments, size=(24, 80), command=DSPARK, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.process = pexpect.spawn(
            command[0],
            [*command[1:], *map(str, arguments)],
            env=environment | {"TERM": "xterm-256color"} | variables,
            dimensions=size,
            encoding="utf-8",
        )
        self.process.delaybeforesend = None
        self.screen = Screen(*reversed(size))
        self.screen.write_process_input = self.process.send  # answers a request for the cursor's position
        self.stream = pyte.Stream(self.screen)
        self.raw = ""

    @property
    def text(self):
        return "\n".join(self.screen.rows).rstrip()

    def _read(self):
        """False at the end of the output."""
        try:
            data = self.process.read_nonblocking(65536, 0.02)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self.stream.feed(data)
        return True

    def until(self, condition):
        def met():
            is_open = self._read()
            assert is_open or condition(), "the command ended"
            return condition()

        try:
            return wait_for(met)
        except AssertionError as error:
            raise AssertionError(f"{error}, showing:\n{self.text}") from error

    def expect(self, pattern):
        return self.until(lambda: re.search(pattern, self.text, re.DOTALL))

    def at_prompt(self):
        self.expect(r"(\A|\n)>>>\Z")
        return self

    def type(self, keys):
        self.process.send(keys)

    def enter(self, keys, last_key="\r"):
        """Returns what is shown from this prompt to the next."""
        start = self.text.rindex(">>>")
        self.type(keys + last_key)
        self.until(lambda: self.text[start + 3 :].endswith("\n>>>"))
        return self.text[start:].removesuffix(">>>").rstrip()

    def exit_code(self):
        wait_for(lambda: not self._read())
        self.process.wait()
        assert "Traceback" not in self.raw, self.text
        return self.process.exitstatus

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.close(force=True)
