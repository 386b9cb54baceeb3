"""Feeds seeded, mutated inputs to the parsers that we wrote, under AddressSanitizer. For Linux, with GCC or Clang."""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dspark.runtime.console import REPORTER
from dspark.runtime.engine.build import build
from dspark.runtime.engine.source import fetch_source, patch_source, unpack_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.lockfile import load_lockfile
from dspark.runtime.modelfile.header import read_header

ROOT = Path(__file__).parents[2]
INCLUDES = ["src", ".", "include", "ggml/include", "common", "vendor", "tools/server", "tools/mtmd"]
TEXT = "It's  12345 <|im_start|>user\r\n\n 汉字 <|im_end|><|endoftext|>é\u0301 😀'LL\t<|im_"
ARGUMENTS = r'{"a": [1, -2.5e3, {"b": null}], "text": "x\"\\\u00e9\ud83d\ude00 汉", "c": {"d": [true]}}'
CALL = (
    '<think>Hm.</think>Now: <function name="f"><param name="text"><![CDATA[a</param>汉]]></param>\n'
    """<param name="list">[1, {'a': None}, "b\\n"]</param><param name="either">1e3</param></function> Done."""
)
GRAMMAR = r"""root ::= (item "," | <[5-9,11]> | !<|im_end|> "汉"){1,3} [^\x00-\u4e00a-]? # note
item ::= [a-z]+ | "(" item* ")" | . "\U0001F600\n" |
"""
PATTERN = r"^(?=.*\d)(?!ab)(?<n>[^\W_a-c-]|\x41|\u{1F600}){2,5}?(?:\.\p{L}+|\s*汉\b)?\ud83d\ude00[\]\S]$"
SCHEMA = {
    "type": ["object", "null"],
    "properties": {
        "a": {"pattern": r"^\d+$", "maxLength": 4, "anyOf": [{"type": "string"}, False]},
        "b": {"allOf": [{"$ref": "#/$defs/c"}, {"pattern": "x", "minLength": 1}]},
        "d": {"prefixItems": [True, {"$ref": "#"}], "items": False},
        "e": {"patternProperties": {"^k": {"type": "integer", "minimum": -5, "maximum": 99}}},
        "f": {"enum": ["1", "b", 2], "pattern": r"\d"},
    },
    "required": ["a"],
    "additionalProperties": {"type": "array", "items": {"const": 1}, "minItems": 1},
    "$defs": {"c": {"type": "string", "pattern": "[a-z]+"}},
}


def mutated(rng: random.Random, seed: bytes) -> bytes:
    """Mostly by whole words and characters, which gets further into a parser than random bytes do."""
    parts = re.findall(rb"</?\w+>?|\w+|[\xc0-\xff][\x80-\xbf]*|.", seed, re.DOTALL)
    for _ in range(rng.choice([1, 1, 2, 4, 8])):
        start, other = rng.randint(0, len(parts)), rng.randint(0, len(parts))
        copied = parts[other : other + rng.choice([1, 1, 3, 12])]
        new = rng.choice([[], [], copied, copied, copied * 40, [rng.randbytes(1)], [b"%d" % 2 ** rng.randrange(70)]])
        parts[start : start + rng.choice([0, 0, 1, 1, 3, len(parts)])] = new
    return b"".join(parts)


def mutated_schema(rng: random.Random) -> bytes:
    def places(value: Any) -> list[tuple[Any, Any]]:
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    schema = json.loads(json.dumps(SCHEMA))
    for _ in range(rng.randint(1, 3)):
        (holder, key), (source, source_key) = rng.choices(places(schema), k=2)
        if isinstance(holder, dict) and isinstance(source_key, str) and rng.random() < 0.7:
            key = source_key
        holder[key] = json.loads(json.dumps(source[source_key]))
    return json.dumps(schema).encode()


def mutations_of(text: str) -> Callable[[random.Random], bytes]:
    return lambda rng: mutated(rng, text.encode())


def damaged_header(rng: random.Random) -> bytes:
    data = bytearray((ROOT / "tests/formats/target-v1.gguf").read_bytes())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([100, 2000, 20000])))
        data[at : at + 1] = rng.choice([rng.randbytes(1), bytes([rng.randrange(14)]), b"\xff"])
    return bytes(data[: rng.choice([None, None, None, rng.randrange(len(data))])])


TARGETS: dict[str, Callable[[random.Random], bytes]] = {
    "splitter": mutations_of(TEXT),
    "message": mutations_of(TEXT + ARGUMENTS),
    "call": mutations_of(CALL),
    "arguments": mutations_of(ARGUMENTS),
    "prompt-file": lambda rng: rng.randbytes(rng.randrange(7)),
    "grammar": mutations_of(GRAMMAR),
    "schema": mutated_schema,
    "pattern": mutations_of(PATTERN),
    "header": damaged_header,
}


def compile_program(work: Path) -> list[str | Path]:
    """The rest of the engine is linked as it is, which saves a whole build."""
    engine, pin, source = build(reporter=REPORTER).resolve(), load_lockfile().engine, work / "source"
    unpack_source(fetch_source(pin, REPORTER), pin, source)
    patch_source(source)
    REPORTER.note("Compiling the parsers with AddressSanitizer.")
    flags = ["-std=c++17", "-g1", "-fsanitize=address", "-D_GLIBCXX_ASSERTIONS", "-DXXH_INLINE_ALL"]
    includes = [f"-I{source / folder}" for folder in INCLUDES]
    linked = ("llama-server-impl", "llama-common", "llama", "ggml-base")
    libraries = [f"-L{engine}", f"-Wl,-rpath,{engine}", *(f"-l{name}" for name in linked)]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run(
        [compiler, *flags, *includes, ROOT / "tools/check/fuzz.cpp", *libraries, "-o", work / "fuzz"], check=True
    )
    return [work / "fuzz", source / "models/ggml-vocab-qwen2.gguf"]


def run_native(program: list[str | Path], target: str, inputs: list[bytes], work: Path) -> tuple[list[bool], bool]:
    """Whether each input that passed was accepted, and whether all went well."""
    stream = b"".join(b"%d\n%s" % (len(data), data) for data in inputs)
    done = subprocess.run([program[0], target, program[1]], input=stream, stdout=subprocess.PIPE, cwd=work, check=False)
    return [mark == ord("1") for mark in done.stdout], done.returncode == 0


def run_header(inputs: list[bytes], work: Path) -> tuple[list[bool], bool]:
    """This parser is Python's, so its only way to fail is an exception that users would see as a traceback."""
    accepted = []
    for data in inputs:
        (path := work / "model.gguf").write_bytes(data)
        try:
            read_header(path)
            accepted.append(True)
        except DsparkError:
            accepted.append(False)
        except Exception as error:  # noqa: BLE001
            print(repr(error))
            return accepted, False
    return accepted, True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inputs", type=int, default=2000, help="for each parser")
    parser.add_argument("--only", choices=TARGETS, action="append", help="a parser; the default is all")
    arguments = parser.parse_args()

    failed = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        program = [] if arguments.only == ["header"] else compile_program(work)
        for target in arguments.only or TARGETS:
            rng = random.Random(f"{arguments.seed} {target}")
            inputs = [TARGETS[target](rng) for _ in range(arguments.inputs)]
            accepted, is_clean = (
                run_header(inputs, work) if target == "header" else run_native(program, target, inputs, work)
            )
            print(f"{target}: {len(accepted)} of {len(inputs)} passed, {sum(accepted)} of them accepted", flush=True)
            if not is_clean:
                failed.append(target)
                print("It failed on", repr(inputs[len(accepted)])[:2000] if inputs[len(accepted) :] else "its way out")
    raise SystemExit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
