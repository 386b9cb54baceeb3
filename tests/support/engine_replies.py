"""The engine's grammar, parser and check of a chat reply, called without a server."""

import ctypes
import json

import pytest
from engine_text import RefusalError
from harness import ROOT, compile_library


class Replies:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def _call(self, name, **request):
        function = getattr(self.library, name)
        function.restype = ctypes.c_char_p
        answer = json.loads(function(json.dumps(request).encode()))
        if "error" in answer:
            raise RefusalError(answer["error"])
        return answer

    def errors(self, schema, values):
        """For each value, why it would fail as a reply, or None."""
        return self._call("check_texts", json_schema=schema, texts=list(map(json.dumps, values)))["errors"]

    def read(self, template, tools, pieces, **request):
        messages = [{"role": "user", "content": "Go"}]
        return self._call("read_pieces", template=template, tools=tools, messages=messages, pieces=pieces, **request)


@pytest.fixture(scope="session")
def replies(engine, patched, tmp_path_factory):
    includes = [f"-I{patched / folder}" for folder in ("include", "ggml/include", "common")]
    inputs = [ROOT / "tests/native/replies.cpp", f"-L{engine}", f"-Wl,-rpath,{engine}", "-lllama-common"]
    return Replies(compile_library(tmp_path_factory.mktemp("native") / "replies.so", inputs, includes))
