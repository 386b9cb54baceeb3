"""Compiles the tests' own programs, and keeps each for as long as its source and its compiler stay the same."""

import os
import shutil
import subprocess

from keeping import kept

COMPILER = os.environ.get("CXX", "c++")


def output_of(command):
    result = subprocess.run(command, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr[-3000:].decode(errors="replace")
    return result.stdout


def compile_program(output, command):
    """Leaves in `output` what the compiler's command would write there."""
    command = list(map(str, command))
    # The preprocessed text stands for the sources and their headers, which may lie in another folder in every run.
    text = output_of([*command, "-E", "-P", "-w", '-D__FILE__=""'])
    flags = [word for word in command if not word.startswith("-I") and not word.endswith((".cpp", ".cu"))]
    version = output_of([command[0], "--version"])
    folder = kept(lambda folder: output_of([*command, "-o", folder / "output"]), version, flags, text)
    shutil.copy(folder / "output", output)
    return output


def compile_library(output, sources, flags=()):
    return compile_program(output, [COMPILER, "-std=c++17", "-shared", "-fPIC", *flags, *sources])


def has_simde():
    probe, command = b"#include <simde/x86/avx512.h>\n", [COMPILER, "-E", "-x", "c++", "-"]
    return not subprocess.run(command, input=probe, capture_output=True, check=False).returncode
