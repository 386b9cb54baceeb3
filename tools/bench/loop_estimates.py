"""Estimates the W4 product's inner loop on processors that are not at hand, with g++ and llvm-mca.

    python tools/bench/loop_estimates.py

It prints multiply-adds per cycle for 1 token, for 8 and for a prompt. llvm-mca takes every load to hit the L1 cache,
and sees no outer loop.
Needs an x86 machine with Debian's llvm-19 and g++-aarch64-linux-gnu.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
# The target, g++'s name for the instruction set, and llvm-mca's for the core.
PROCESSORS = {
    "Zen 3 (AVX2)": (X86, "znver3", "znver3"),
    "Alder Lake (AVX-VNNI)": (X86, "alderlake", "alderlake"),
    "Skylake Xeon (AVX-512)": (X86, "skylake-avx512", "skylake-avx512"),
    "Zen 4 (AVX-512 VNNI)": (X86, "icelake-client", "znver4"),
    "Neoverse N1 (dot products)": (ARM, "armv8.2-a+dotprod", "neoverse-n1"),
    "Neoverse V2 (dot products)": (ARM, "armv8.2-a+dotprod", "neoverse-v2"),
    "Neoverse V2 (i8mm)": (ARM, "armv8.2-a+dotprod+i8mm", "neoverse-v2"),
}
MULTIPLY_ADDS = {
    r"vp(maddubsw|dpbusd)\s.*%ymm": 32,
    r"vp(maddubsw|dpbusd)\s.*%zmm": 64,
    r"\t[su]+dot\t": 16,
    r"\t[su]+mmla\t": 32,
}
ITERATIONS = 20
# Only W4's loops, which compile in a second. A kernel that does not unpack reads a prompt 8 tokens at a time.
SOURCE = """
#include "product/kernel.h"
using namespace dspark::lanes;
auto one = w4_kernel::stream_panel<1>, eight = w4_kernel::stream_panel<8>;
#ifndef DSPARK_RUNS_IN_LANES
auto prompt = w4_kernel::add_slice;
#endif
"""
FUNCTIONS = {"1 token": "stream_panelILi1E", "8 tokens": "stream_panelILi8E", "prompt": "add_slice"}


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def multiply_adds(loop: str) -> int:
    return sum(count * len(re.findall(pattern, loop)) for pattern, count in MULTIPLY_ADDS.items())


def loops(function: str) -> Iterator[str]:
    for label in re.finditer(r"^(\.L\d+):$", function, re.MULTILINE):
        if jump := re.search(rf"^\t(j|c?b)\w*\t.*{re.escape(label[1])}$", function[label.end() :], re.MULTILINE):
            yield function[label.start() : label.end() + jump.end()]


def assembly_for(target: str, instruction_set: str) -> str:
    ggml = Path(__file__).parents[2] / "patches/overlay/ggml/src"
    flags = ["-std=c++17", "-O3", f"-march={instruction_set}", "-fno-asynchronous-unwind-tables"]
    includes = [f"-I{ggml}", f"-I{ggml / 'ggml-cpu/dspark'}"]
    assembly = output_of(f"{target}-g++", *flags, *includes, "-S", "-o-", "-xc++", "-", text=SOURCE)
    return re.sub(r"(\tprfm\t.*), -?\d+\]", r"\1]", assembly)  # LLVM refuses the unaligned offsets that GCC writes


def inner_loop(assembly: str, name: str) -> str | None:
    function = re.search(rf"^\w+{name}\w+:$.*?^\t\.size", assembly, re.MULTILINE | re.DOTALL)
    return function and min((loop for loop in loops(function[0]) if multiply_adds(loop)), key=len)


def per_cycle(loop: str, target: str, core: str) -> float:
    report = output_of("llvm-mca-19", f"-mtriple={target}", f"-mcpu={core}", f"-iterations={ITERATIONS}", text=loop)
    return multiply_adds(loop) * ITERATIONS / int(re.findall(r"Total Cycles: +(\d+)", report)[0])


if __name__ == "__main__":
    print(" " * 28 + "".join(f"{title:>10}" for title in FUNCTIONS))
    for processor, (target, instruction_set, core) in PROCESSORS.items():
        assembly = assembly_for(target, instruction_set)
        found = (inner_loop(assembly, name) for name in FUNCTIONS.values())
        rates = (f"{per_cycle(loop, target, core):10.1f}" for loop in found if loop)
        print(f"{processor:28}" + "".join(rates), flush=True)
