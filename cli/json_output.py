"""--json, for the commands that describe something."""

import json
import os
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=os.fspath), flush=True)
