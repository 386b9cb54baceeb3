"""Every pre-tokenizer that llama.cpp knows cuts text as in stock, and takes a run of any length."""

import ast
import ctypes
import random
import re
import time

import gguf
import pytest
from engine_text import Vocabulary
from harness import ROOT, compile_library
from tokenizers.pre_tokenizers import ByteLevel

UNITS = [
    *"aaZZéÉǅ汉字あ가ㄅ  \t\r\n\n\x0b\x85\xa0\u3000.,!/<'(|-^`\\]_$。…1277²٣\u0301\u200d😀𐐀\0",
    *["'s", "'LL", "'re", "<sentinel:1>", "IMGIMGABZ"],
]
RUNS = ["a", "A", " ", "\n", "7", "-", "汉", "\u0301", "a ", "<s>a", "</dna>"]
C_STRING = r'"(?:[^"\\\n]|\\.)*"'


@pytest.fixture(scope="module")
def source(upstream):
    return (upstream / "src/llama-vocab.cpp").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def splitters(engine, upstream, tmp_path_factory):
    """The engine's, and stock's with std::regex."""
    folder, src = tmp_path_factory.mktemp("words"), upstream / "src"
    inputs = {
        "ours": [f"-L{engine}", f"-Wl,-rpath,{engine}", "-lllama"],
        "stock": [src / "unicode.cpp", src / "unicode-data.cpp"],
    }
    return [
        ctypes.CDLL(compile_library(folder / f"{name}.so", [ROOT / "tests/native/words.cpp", *more], [f"-I{src}"]))
        for name, more in inputs.items()
    ]


def word_lengths(splitter, pattern, text):
    data = text.encode()
    lengths = (ctypes.c_int * len(data))()
    return lengths[: splitter.word_lengths(pattern.encode(), data, len(data), lengths)]


def test_every_pattern_cuts_as_in_stock(source, splitters):
    code = re.sub(r"^\s*//.*", "", source, flags=re.MULTILINE)
    lists = re.findall(rf"regex_exprs = \{{((?:\s|,|//.*|{C_STRING})*)\}};", code)
    assert len(lists) == code.count("regex_exprs = {") > 30
    patterns = {ast.literal_eval(text) for each in lists for text in re.findall(rf"//.*|({C_STRING})", each) if text}

    rng, (ours, stock) = random.Random(0), splitters
    for pattern in sorted(patterns):
        for ending in (" ", "7", "a", " " * 600):
            text = "".join(rng.choice(UNITS) * rng.choice([1, 1, 1, 2, 3, 4, 7]) for _ in range(400)) + ending
            assert word_lengths(ours, pattern, text) == word_lengths(stock, pattern, text), pattern


def write_vocabulary(path, model, pre_tokenizer):
    tokens = ["<s>", *sorted(ByteLevel.alphabet()), "aa", "<dna>", "</dna>", "<oov>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges(["a a"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_takes_long_runs(vocabulary, name):
    """Stock overflows the stack on 25,000 letters. Time that grows with a run's square would be many seconds here."""
    text = "x".join(unit * (30_000 // len(unit)) for unit in RUNS)
    start = time.thread_time()
    assert vocabulary.tokenize(text), name
    assert time.thread_time() - start < 5, name


def test_no_pre_tokenizer_fails_on_a_long_run(source, text_library, tmp_path):
    found = re.findall(r'tokenizer_pre == "([^"]+)"\s*\) \{(?:\s|//.*)*pre_type = (\w+);', source)
    names = {kind: name for name, kind in found}
    assert set(names) == set(re.findall(r"\bpre_type = (\w+);", source))
    for model, name in [*(("gpt2", name) for name in names.values()), ("hybriddna", "qwen2"), ("whitespace", "gpt-2")]:
        path = write_vocabulary(tmp_path / f"{model}-{name}.gguf", model, name)
        assert_takes_long_runs(Vocabulary(text_library, path), name)


@pytest.mark.parametrize("name", ["llama-spm", "bert-bge", "nomic-bert-moe", "gemma-4"])
def test_no_other_kind_of_tokenizer_fails_on_a_long_run(text_library, upstream, name):
    assert_takes_long_runs(Vocabulary(text_library, upstream / "models" / f"ggml-vocab-{name}.gguf"), name)
