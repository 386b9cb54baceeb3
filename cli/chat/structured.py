"""Answers that are JSON. Standard output gets a whole one, or nothing."""

import re

from dspark.runtime.errors import DsparkError
from dspark.runtime.schemas import parse_json


def print_json(answer: str) -> None:
    try:
        parse_json(answer)
    except ValueError as error:
        raise DsparkError(f"The reply is not JSON: {error}.", "Ask again, or reword the message.") from error
    # JSON lets a string hold these control characters as they are, and a terminal would obey them.
    print(re.sub(r"[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", answer.strip()), flush=True)
