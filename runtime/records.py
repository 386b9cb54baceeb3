"""Small JSON files that dspark writes for itself. Each holds a dataclass's fields and a version."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from dspark.runtime.files import whole_file

Record = TypeVar("Record")


def read_record(path: Path, kind: type[Record], version: int) -> Record | None:
    """None if the file is missing, damaged or of another version."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(path.read_bytes())
        import msgspec  # only now, so that a start which finds no record does not pay for it

        with suppress(msgspec.ValidationError):
            if fields["version"] == version:
                return msgspec.convert(fields, kind, dec_hook=lambda kind, text: kind(text))  # the hook makes paths
    return None


def write_record(path: Path, record: object, version: int, mode: int = 0o666) -> None:
    import msgspec

    fields = {"version": version} | msgspec.to_builtins(record, enc_hook=str)
    with whole_file(path) as partial:
        partial.touch(mode)
        partial.write_text(json.dumps(fields, indent=1) + "\n", encoding="utf-8")
