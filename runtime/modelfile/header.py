"""Reads a GGUF file's metadata and tensor list.

gguf's own reader rejects our tensor types, takes seconds over a vocabulary, and needs NumPy, which a warm start avoids.
"""

import functools
import mmap
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dspark.runtime.errors import DsparkError

FORMAT_VERSION = 1
"""The version of the types, layouts and `dspark.*` keys in the files that we write."""
SKETCH_FORMAT_VERSION = 2
"""Only a draft with a sketch has this version. Other files stay at 1, so that earlier releases read them."""
SKETCH, SKETCH_BASIS = SKETCH_TENSORS = "output.sketch", "output.sketch_basis"
AWQ_FILE_TYPES = ("w4", "portable", "exact")
"""The values of `--type` that take over an AWQ checkpoint's 4-bit codes."""
W4_TYPE_ID, W6_TYPE_ID = OUR_TYPE_IDS = 88, 89
FLOAT_TYPE_IDS = 0, 1, 30
"""F32, F16 and BF16."""
TARGET_KEY, PAIR_KEY = "dspark.target_name", "dspark.pair"
"""In the 4-bit form of a GGUF draft: whose head it has, and a hash of where the two files came from."""

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_VOCABULARY = tuple(f"tokenizer.ggml.{name}" for name in ("tokens", "merges", "scores", "token_type"))
_PARSE_ERRORS = (struct.error, KeyError, TypeError, OverflowError, ZeroDivisionError, RecursionError)
_OTHER_FORMATS = {
    rb"\Z": ("is empty", "Download or convert it again."),
    rb"version https://git-lfs": ("is a Git LFS pointer", "Run `git lfs pull` in its folder, or download it again."),
    rb"(?i)\s*<(!doctype|html)": ("is a web page", "Download the file itself, and not the page that shows it."),
    rb"lmgg|fmgg|tjgg": ("has llama.cpp's old GGML format", "Download a GGUF file of the model."),
    rb"PK\x03\x04|\x1f\x8b": (
        "is an archive, or PyTorch's weights",
        "Unpack an archive first. A checkpoint is passed as its folder, and needs safetensors weights.",
    ),
}
"""By their first bytes: what people are left with in place of a GGUF file."""


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    """Rows first, as in NumPy."""
    type_id: int
    offset: int
    """From the start of the file."""


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def model_field(self, name: str) -> Any:
        return self.fields.get(f"{self.fields.get('general.architecture')}.{name}")


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.at = 4

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        values = struct.unpack_from(layout, self.data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def string(self) -> str:
        (length,) = struct.unpack_from("<Q", self.data, self.at)
        self.at += 8 + length
        if self.at > len(self.data):
            raise struct.error
        return self.data[self.at - length : self.at].decode(errors="replace")

    def skip_array(self) -> range:
        """Gives a stand-in that has the array's length, in a sixth of the time that reading a vocabulary takes."""
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind != _STRING:
            self.at += count * struct.calcsize(_SCALARS[kind])
            return range(count)
        at, data, length_at = self.at, self.data, struct.Struct("<Q").unpack_from
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self.at = at
        return range(count)

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_SCALARS[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        return (
            list(self.numbers(_SCALARS[kind], count)) if kind in _SCALARS else [self.value(kind) for _ in range(count)]
        )


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_header(path: Path, brief: bool = False) -> Header:
    """With `brief`, a file of ours is read only up to its tokenizer, which comes last.

    Of another converter's vocabulary, a brief header has only the length. Do not change a brief one.
    """
    if not brief:
        return _read_header(path, brief)
    status = path.stat()
    return _brief_header(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(8)
def _brief_header(path: Path, *version: int) -> Header:
    """A start asks many times, and another converter's file is read to its end."""
    return _read_header(path, brief=True)


def _read_header(path: Path, brief: bool) -> Header:
    if not is_gguf(path):
        raise _not_gguf(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _parse(_Cursor(data), brief)
    except _PARSE_ERRORS as error:
        raise damaged(path) from error

    version = header.fields.get("dspark.format_version", 0)
    if version > SKETCH_FORMAT_VERSION:
        raise DsparkError(
            f"{path} has format version {version}, and this dspark reads up to {SKETCH_FORMAT_VERSION}.",
            "Upgrade dspark.",
        )
    return header


def damaged(path: Path) -> DsparkError:
    return DsparkError(f"{path} is cut short or damaged.", "Download or convert it again.")


def _not_gguf(path: Path) -> DsparkError:
    with path.open("rb") as file:
        start = file.read(64)
    for pattern, (what, remedy) in _OTHER_FORMATS.items():
        if re.match(pattern, start):
            return DsparkError(f"{path} is not a GGUF file: it {what}.", remedy)
    return DsparkError(f"{path} is not a GGUF file.", "Pass a GGUF file, or the folder of a checkpoint.")


def parse_start(data: bytes) -> Header:
    """The fields that lie whole within a file's first bytes."""
    cursor, fields = _Cursor(data), {}
    with suppress(*_PARSE_ERRORS):
        cursor.numbers("I")
        for _ in range(cursor.numbers("Q", 2)[1] if data.startswith(b"GGUF") else 0):
            key = cursor.string()
            fields[key] = cursor.value(cursor.numbers("I")[0])
    return Header(fields, {})


def read_stored_fields(path: Path) -> dict[str, bytes]:
    """Each field's type and value as they lie in a file that `read_header` accepts, for copying them exactly."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor, fields = _Cursor(data), {}
        cursor.numbers("I")
        for _ in range(cursor.numbers("Q", 2)[1]):
            key, start = cursor.string(), cursor.at
            cursor.value(cursor.numbers("I")[0])
            fields[key] = data[start : cursor.at]
    return fields


def _parse(cursor: _Cursor, brief: bool) -> Header:
    cursor.numbers("I")
    n_tensors, n_fields = cursor.numbers("Q", 2)
    fields: dict[str, Any] = {}
    for _ in range(n_fields):
        key = cursor.string()
        if brief and key.startswith("tokenizer.") and "dspark.vocabulary_sha256" in fields:
            return Header(fields, {})
        (kind,) = cursor.numbers("I")
        fields[key] = cursor.skip_array() if brief and kind == _ARRAY and key in _VOCABULARY else cursor.value(kind)

    listed = []
    for _ in range(n_tensors):
        name = cursor.string()
        shape = cursor.numbers("Q", cursor.numbers("I")[0])[::-1]
        listed.append((name, shape, cursor.numbers("I")[0], cursor.numbers("Q")[0]))
    start = cursor.at + -cursor.at % fields.get("general.alignment", 32)
    return Header(fields, {name: StoredTensor(shape, kind, start + offset) for name, shape, kind, offset in listed})
