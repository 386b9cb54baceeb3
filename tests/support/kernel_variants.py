"""Compiles a program of the CPU kernels for each instruction set, and calls it through a pipe.

Those that this processor lacks run through SIMDe or QEMU.
"""

import os
import platform
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from compiling import COMPILER, compile_program, has_simde
from harness import ROOT

from dspark.runtime.host.limits import processor_features

GGML = ROOT / "patches/overlay/ggml/src"
KERNELS = GGML / "ggml-cpu/dspark"
INCLUDES = [f"-I{GGML}", f"-I{KERNELS}", f"-I{ROOT / 'tests/native'}"]
AVX2 = ["avx2", "fma", "f16c"]
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
FEATURES = {
    "plain": [],
    "avx2": AVX2,
    "avx-vnni": [*AVX2, "avx_vnni"],
    "avx512": AVX512,
    "avx512-vnni": [*AVX512, "avx512_vnni"],
    "neon-dotprod": ["asimddp"],
    "neon-i8mm": ["asimddp", "i8mm"],
    "avx2 on Haswell": AVX2,  # shows that nothing newer slipped in
}
SIMD_VARIANTS = list(FEATURES)[1:]
NEON = {"neon-dotprod": ("armv8.2-a+dotprod", "neoverse-n1"), "neon-i8mm": ("armv8.2-a+dotprod+i8mm", "max")}


def flags_for(features):
    return [f"-m{feature.replace('_', '')}" for feature in features]


def recipe(variant):
    """The command that compiles a variant, the one that runs it, and whether this machine can."""
    is_native = set(FEATURES[variant]) <= set(processor_features().split())
    if variant in NEON:
        architecture, processor = NEON[variant]
        flags = ["-O3", f"-march={architecture}"]
        if is_native or (platform.machine() == "arm64" and variant == "neon-dotprod"):
            return [COMPILER, *flags], [], True
        compiler, qemu = "aarch64-linux-gnu-g++", "qemu-aarch64"
        return [compiler, *flags, "-static"], [qemu, "-cpu", processor], shutil.which(compiler) and shutil.which(qemu)
    if variant == "avx2 on Haswell":
        if platform.machine() != "x86_64":
            pytest.skip("needs a compiler for x86")
        return [COMPILER, "-O3", *flags_for(AVX2)], ["qemu-x86_64", "-cpu", "Haswell"], shutil.which("qemu-x86_64")
    if is_native:
        return [COMPILER, "-O3", *flags_for(FEATURES[variant])], [], True
    emulated = [f"-DDSPARK_{part.upper()}" for part in ("avx512", "vnni") if part in variant]
    emulated.append('-DDSPARK_EMULATE="emulate.h"')
    return [COMPILER, "-O1", "-w", "-fno-strict-aliasing", *emulated], [], has_simde()


@contextmanager
def variants_of(sources, folder):
    """Gives a function that starts the program for a variant, once."""
    programs, runners = {}, {}

    def load(variant):
        if variant not in runners:
            compiler, emulator, is_possible = recipe(variant)
            if not is_possible and not os.environ.get("CI"):
                pytest.skip(f"{variant} needs such a processor, or the packages that .ci/run installs")
            if (key := tuple(compiler)) not in programs:
                programs[key] = compile_program(folder / variant, [*compiler, "-std=c++17", *INCLUDES, *sources])
            runner = subprocess.Popen([*emulator, programs[key]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            runners[variant] = stack.enter_context(runner)
            runner.variant = runner.stdout.readline().decode().strip()
            assert runner.variant == variant.split()[0]
        return runners[variant]

    with ExitStack() as stack:
        yield load


def call(runner, name, numbers, arrays, shape):
    runner.stdin.write(" ".join(map(str, (name, *numbers, ""))).encode())
    runner.stdin.writelines(b"%d %b" % (array.nbytes, array.tobytes()) for array in arrays)
    runner.stdin.flush()
    return np.frombuffer(runner.stdout.read(4 * np.prod(shape)), np.float32).reshape(shape)
