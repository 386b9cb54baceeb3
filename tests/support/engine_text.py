"""The engine's tokenizer, grammars and schemas, called without a server."""

import ctypes
import json
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import pytest
from harness import ROOT, compile_library

SIGNATURES = {
    "last_message": (c_char_p,),
    "load_vocabulary": (c_void_p, c_char_p),
    "convert_schema": (c_bool, c_char_p),
    "new_sampler": (c_void_p, c_void_p, c_char_p, c_bool),
    "keep_allowed": (c_int, c_void_p, c_void_p, c_size_t),
    "accept_token": (c_bool, c_void_p, c_int),
    "llama_sampler_free": (None, c_void_p),
    "llama_tokenize": (c_int, c_void_p, c_char_p, c_int, c_void_p, c_int, c_bool, c_bool),
    "llama_token_to_piece": (c_int, c_void_p, c_int, c_void_p, c_int, c_int, c_bool),
    "llama_vocab_eos": (c_int, c_void_p),
    "llama_vocab_is_eog": (c_bool, c_void_p, c_int),
    "llama_vocab_n_tokens": (c_int, c_void_p),
}


class RefusalError(Exception):
    pass


@pytest.fixture(scope="session")
def text_library(engine, patched, tmp_path_factory):
    includes = [f"-I{patched / folder}" for folder in ("include", "ggml/include", "common")]
    inputs = [ROOT / "tests/native/text.cpp", f"-L{engine}", f"-Wl,-rpath,{engine}", "-lllama-common", "-lllama"]
    library = ctypes.CDLL(compile_library(tmp_path_factory.mktemp("native") / "text.so", inputs, includes))
    for name, (result, *arguments) in SIGNATURES.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    return library


class Vocabulary:
    def __init__(self, library, path):
        self.library, self.handle = library, library.load_vocabulary(bytes(path))
        assert self.handle
        self.size, self.end = library.llama_vocab_n_tokens(self.handle), library.llama_vocab_eos(self.handle)

    def _check(self, is_done):
        if not is_done:
            raise RefusalError(self.library.last_message().decode(errors="replace"))

    def tokenize(self, text, parse_special=True):
        data = text.encode()
        tokens = np.empty(len(data) + 1, np.int32)  # some put a space first
        count = self.library.llama_tokenize(
            self.handle, data, len(data), tokens.ctypes.data, len(tokens), False, parse_special
        )
        assert count >= 0
        return tokens[:count].tolist()

    def piece(self, token):
        buffer = ctypes.create_string_buffer(256)
        length = self.library.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, True)
        return buffer.raw[:length]

    def grammar_of(self, schema):
        self._check(self.library.convert_schema(json.dumps(schema).encode()))
        return self.library.last_message().decode()

    @contextmanager
    def sampler(self, grammar, is_stock=False):
        self._check(sampler := self.library.new_sampler(self.handle, grammar.encode(), is_stock))
        try:
            yield sampler
        finally:
            self.library.llama_sampler_free(sampler)

    def allowed(self, sampler, among=None):
        tokens = np.arange(self.size, dtype=np.int32) if among is None else np.array(among, np.int32)
        self._check((count := self.library.keep_allowed(sampler, tokens.ctypes.data, len(tokens))) >= 0)
        return tokens[:count].tolist()

    def accept(self, sampler, token):
        self._check(self.library.accept_token(sampler, token))

    def admits(self, grammar, text):
        """Whether the grammar lets the model write the text, and then stop."""
        with self.sampler(grammar) as sampler:
            for token in [*self.tokenize(text), self.end]:
                if not self.allowed(sampler, [token]):
                    return False
                self.accept(sampler, token)
        return True

    def allows(self, schema, value):
        return self.admits(self.grammar_of(schema), json.dumps(value, ensure_ascii=False))

    def random_reply(self, grammar, rng):
        """It ends strings, and itself, more readily than by chance."""
        text, quote = b"", self.tokenize('"')[0]
        with self.sampler(grammar) as sampler:
            while self.end not in (allowed := self.allowed(sampler)):
                token = quote if quote in allowed and rng.random() < 0.3 else rng.choice(allowed)
                self.accept(sampler, token)
                text += self.piece(token)
        return text.decode()
