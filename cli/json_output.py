"""--json, for the commands that describe something."""

import json
import os

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on standard output.")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=os.fspath), flush=True)
