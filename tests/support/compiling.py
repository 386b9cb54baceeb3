"""Compiles the tests' own programs, and keeps each for as long as its source and its compiler stay the same."""

import hashlib
import os
import shutil
import subprocess
import time
from contextlib import suppress

from dspark.runtime import paths
from dspark.runtime.files import short_hash, whole_file

COMPILER = os.environ.get("CXX", "c++")
KEPT = paths.stored("test-engines") / "programs"
UNUSED_SECONDS = 14 * 24 * 3600


def output_of(command):
    result = subprocess.run(command, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:].decode(errors="replace")
    return result.stdout


def key_of(command):
    """The preprocessed text stands for the sources and their headers, which lie in another folder in every run."""
    text = output_of([*command, "-E", "-P", "-w", '-D__FILE__=""'])
    flags = [word for word in command if not word.startswith(("-I", "-include")) and not word.endswith((".cpp", ".cu"))]
    return short_hash(output_of([command[0], "--version"]), flags, hashlib.sha256(text).digest())


def forget_unused():
    for file in KEPT.iterdir():
        with suppress(FileNotFoundError):  # another worker was first
            if file.stat().st_mtime < time.time() - UNUSED_SECONDS:
                file.unlink()


def compile_program(output, command):
    """Leaves in `output` what the compiler's command would write there."""
    command = list(map(str, command))
    if (kept := KEPT / key_of(command)).exists():
        kept.touch()
        shutil.copy(kept, output)
        return output

    output_of([*command, "-o", output])
    KEPT.mkdir(exist_ok=True)
    forget_unused()
    with whole_file(kept) as partial:
        shutil.copy(output, partial)
    return output


def compile_library(output, sources, flags=()):
    return compile_program(output, [COMPILER, "-std=c++17", "-shared", "-fPIC", *flags, *sources])


def has_simde():
    probe, command = b"#include <simde/x86/avx512.h>\n", [COMPILER, "-E", "-x", "c++", "-"]
    return not subprocess.run(command, input=probe, capture_output=True, check=False).returncode
