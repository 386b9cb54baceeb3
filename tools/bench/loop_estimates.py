"""Estimates the W4 product's inner loop on processors that are not at hand, with g++ and llvm-mca.

    python tools/bench/loop_estimates.py

It prints multiply-adds per cycle for 8 tokens. llvm-mca takes every load to hit the L1 cache, and sees no outer loop.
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
    "Neoverse V2 (i8mm)": (ARM, "armv8.2-a+dotprod+i8mm", "neoverse-v2"),
}
MULTIPLY_ADDS = {
    r"vp(maddubsw|dpbusd)\s.*%ymm": 32,
    r"vp(maddubsw|dpbusd)\s.*%zmm": 64,
    r"\t[su]+dot\t": 16,
    r"\t[su]+mmla\t": 32,
}
ITERATIONS = 100


def output_of(*command: str | Path, text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def multiply_adds(loop: str) -> int:
    return sum(count * len(re.findall(pattern, loop)) for pattern, count in MULTIPLY_ADDS.items())


def loops(function: str) -> Iterator[str]:
    for label in re.finditer(r"^(\.L\d+):$", function, re.MULTILINE):
        if jump := re.search(rf"^\t(j|c?b)\w*\t.*{re.escape(label[1])}$", function[label.end() :], re.MULTILINE):
            yield function[label.start() : label.end() + jump.end()]


def inner_loop(target: str, instruction_set: str) -> str:
    ggml = Path(__file__).parents[2] / "patches/overlay/ggml/src"
    flags = ["-std=c++17", "-O3", f"-march={instruction_set}", f"-I{ggml}", "-fno-asynchronous-unwind-tables"]
    assembly = output_of(f"{target}-g++", *flags, "-S", "-o-", ggml / "ggml-cpu/dspark/product.cpp")
    function = re.search(r"^\w+block_w4E5panelILi8E\w+:$.*?^\t\.size", assembly, re.MULTILINE | re.DOTALL)
    if not function:
        raise SystemExit("The assembly has no W4 panel of 8 tokens.")
    return min((loop for loop in loops(function[0]) if multiply_adds(loop)), key=len)


def per_cycle(loop: str, target: str, core: str) -> float:
    report = output_of("llvm-mca-19", f"-mtriple={target}", f"-mcpu={core}", f"-iterations={ITERATIONS}", text=loop)
    return multiply_adds(loop) * ITERATIONS / int(re.findall(r"Total Cycles: +(\d+)", report)[0])


if __name__ == "__main__":
    for name, (target, instruction_set, core) in PROCESSORS.items():
        print(f"{name:28}{per_cycle(inner_loop(target, instruction_set), target, core):7.1f}", flush=True)
