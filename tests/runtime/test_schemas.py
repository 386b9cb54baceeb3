import json

import pytest

from dspark.runtime.errors import DsparkError
from dspark.runtime.schemas import load_schema

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("saved", [SCHEMA, {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}])
def test_a_schema_is_read_however_it_was_saved(tmp_path, saved, encoding):
    (tmp_path / "a.json").write_text(json.dumps(saved, indent=1), encoding=encoding, newline="\r\n")
    assert load_schema(tmp_path / "a.json") == SCHEMA


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read the schema"),
        ('{"type": "object",}', "not JSON.*line 1"),
        ('{"type": "number", "maximum": Infinity}', "Infinity is not a JSON value"),
        ('{"name": "Ada"}', "not a JSON Schema"),
        ("[]", "not a JSON Schema"),
    ],
)
def test_what_is_no_schema_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(DsparkError, match=message):
        load_schema(tmp_path / "a.json")
