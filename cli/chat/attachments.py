"""Text files that the user adds to a message.

A file becomes part of the message's text: its name, then its contents in a Markdown code fence. The fence is longer
than any in the file, so the files can be told from the question again, and a saved chat needs nothing but the text.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.errors import DsparkError
from dspark.runtime.text import read_text

MAX_CHARACTERS_PER_TOKEN = 64
"""Far above the average of any real text. It only keeps a huge or endless input from filling the memory."""
FENCED_FILE = re.compile(r"File: ([^\n]+)\n(`{3,})\n(.*?)\n\2\n\n", re.DOTALL)


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str

    def fenced(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return f"File: {self.name}\n{fence}\n{self.text}\n{fence}\n\n"


def read_attachment(name: str, context: int) -> Attachment:
    path, limit = Path(os.path.expanduser(name)), context * MAX_CHARACTERS_PER_TOKEN
    if path.is_dir():
        raise DsparkError(f"{name} is a folder.", "Name the files in it that the model should read.")
    if not path.exists():
        raise DsparkError(f"There is no file at {name}.", "Check the path.")
    try:
        text = read_text(path, limit + 1)
    except DsparkError as error:
        remedy = "Chat reads no images, PDFs or Word documents. Save the text as a plain file, in UTF-8."
        raise DsparkError(error.cause, remedy) from error
    if len(text) > limit:
        raise DsparkError(
            f"{name} is too large: it has over {limit} characters, more than a context of {context} tokens can hold.",
            "Add a part of it.",
        )
    if not text.strip():
        raise DsparkError(f"{name} is empty.", "Save the file first, or leave it out.")
    return Attachment(name.replace("\n", " "), text.rstrip().lstrip("\n"))


def join_message(attachments: Sequence[Attachment], question: str) -> str:
    """The files come first, so that different questions about them start with the same tokens, which are cached."""
    return "".join(attachment.fenced() for attachment in attachments) + question


def split_message(content: str) -> tuple[list[Attachment], str]:
    """The reverse of `join_message`."""
    attachments, end = [], 0
    while found := FENCED_FILE.match(content, end):
        attachments.append(Attachment(found[1], found[3]))
        end = found.end()
    return attachments, content[end:]
