"""Compiles our shaders and stock's Q4_0 product for AMD's chips, through RADV's null device. These figures are not speeds.

    python tools/bench/gpu_static.py

Needs .ci/gpu-tools and Debian 12's mesa-vulkan-drivers; VK_ICD_FILENAMES names another copy of RADV. It exits with 1 if a
shader of ours spills, or if our W4 product for 8 tokens takes more instructions per weight than stock's.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dspark.runtime.engine.source import update_tree
from dspark.runtime.errors import DsparkError

TOOLS = Path(__file__).parents[2] / ".gpu-tools"
DRIVER = "/usr/share/vulkan/icd.d/radeon_icd.x86_64.json"
CHIPS = {"rembrandt": 1, "gfx1100": 4}
"""RDNA 2 and 3, with the rows that ggml-vulkan.cpp gives a workgroup of stock's product for 8 tokens there."""
W4, W6, Q8_0, F16 = 0, 1, 4, 5
"""As in shapes.inc."""
STOCK_MACROS = (
    *("DATA_A_Q4_0=1", "USE_SUBGROUP_ADD_NO_SHMEM=1", "FLOAT_TYPEV2=vec2"),
    *(f"{name}_TYPE=float" for name in ("D", "FLOAT", "ACC")),
)
OURS, STOCK = "matvec W4, 8 tokens", "stock Q4_0, 8 tokens"


@dataclass(frozen=True)
class Shader:
    name: str
    code: bytes
    constants: tuple[int, ...] = ()
    tokens: int = 0
    """Of a product, which is what has figures per weight."""


def output_of(*command: object, given: bytes = b"", **variables: str) -> bytes:
    words = list(map(str, command))
    result = subprocess.run(words, input=given, capture_output=True, env=os.environ | variables, check=False)
    if result.returncode:
        raise DsparkError(f"{words[0]} failed.", result.stderr.decode(errors="replace")[-2000:])
    return result.stdout


def spirv(source: Path, *macros: str) -> bytes:
    flags = ["-fshader-stage=compute", "--target-env=vulkan1.2", "-O", *(f"-D{macro}" for macro in macros)]
    return output_of(TOOLS / "shaderc/bin/glslc", *flags, source, "-o", "-")


def our_shaders(ggml: Path) -> Iterator[Shader]:
    def code(kernel: str) -> bytes:
        return spirv(ggml / "dspark-gpu/kernel.comp", f"KERNEL_{kernel}", "INTEGER_DOT")

    matvec, attend = code("matvec"), code("attend")
    yield Shader("matvec W4, 1 token", matvec, (W4, 1), 1)
    yield Shader(OURS, matvec, (W4, 8), 8)
    yield Shader("matvec W6, 8 tokens", matvec, (W6, 8), 8)
    for name, cache in (("F16", F16), ("Q8_0", Q8_0)):
        for count in (1, 8):
            yield Shader(f"attend {name}, {8 * count} queries", attend, (cache, count))
    for index, source in enumerate(("given", "a norm", "a weighted norm", "a SwiGLU")):  # as in shapes.inc
        yield Shader(f"quantize {source}", code("quantize"), (index,))
    for kernel in ("matmul", "expand", "rows", "merge", "candidates", "pick"):
        yield Shader(kernel, code(kernel))


def innermost_loops(assembly: str) -> Iterator[list[str]]:
    """The instructions from a label to a branch back to it."""
    lines, last_end = assembly.splitlines(), 0
    for end, line in enumerate(lines):
        if (branch := re.match(r"\ts_c?branch\w* (BB\d+)", line)) and (start := lines.index(f"{branch[1]}:")) < end:
            if start > last_end:
                yield [each.split()[0] for each in lines[start : end + 1] if each.startswith("\t")]
            last_end = end


def per_weight(assembly: str, tokens: int) -> tuple[float, float]:
    """Instructions and loads in the main loop. A dot product takes four weights of one token."""
    loop = max(innermost_loops(assembly), key=lambda names: sum("dot4" in name for name in names))
    weights = 4 * sum("dot4" in name for name in loop) / tokens
    return len(loop) / weights, sum(bool(re.match("(buffer|global)_load", name)) for name in loop) / weights


def meets_goals(reporter: Path, driver: str, chip: str, shaders: list[Shader]) -> bool:
    print(f"\n{chip:28}Registers  Spills  Waves per SIMD  Instructions and loads per weight")
    instructions, spills = {}, {}
    for shader in shaders:
        variables = {"VK_ICD_FILENAMES": driver, "VK_DRIVER_FILES": driver, "RADV_FORCE_FAMILY": chip}
        report = output_of(reporter, *shader.constants, given=shader.code, **variables).decode()
        figures = {name: int(value) for name, value in re.findall(r"^([\w -]+) = (\d+)$", report, re.MULTILINE)}
        spills[shader.name] = figures["Spilled SGPRs"] + figures["Spilled VGPRs"] + figures["Scratch size"]
        row = f"{shader.name:28}{figures['VGPRs']:9}{spills[shader.name]:8}{figures['Subgroups per SIMD']:16}"
        if shader.tokens:
            instructions[shader.name], loads = per_weight(report, shader.tokens)
            row += f"{instructions[shader.name]:14.2f}{loads:10.2f}"
        print(row, flush=True)
    has_spills = any(count for name, count in spills.items() if not name.startswith("stock"))
    return not has_spills and instructions[OURS] <= instructions[STOCK]


def main() -> int:
    if not Path(driver := os.environ.get("VK_ICD_FILENAMES", DRIVER)).is_file():
        raise DsparkError(f"There is no driver at {driver}.", "Install mesa-vulkan-drivers.")
    if not (TOOLS / "shaderc").is_dir():
        raise DsparkError("glslc and the Vulkan headers are missing.", "Run .ci/gpu-tools.")
    with tempfile.TemporaryDirectory() as scratch:
        reporter, source = Path(scratch, "shader_report"), Path(__file__).with_name("shader_report.cpp")
        output_of("c++", "-std=c++17", f"-I{TOOLS}/lavapipe/include", source, "-l:libvulkan.so.1", "-o", reporter)
        update_tree(tree := Path(scratch, "source"), is_patched=True)
        ours = list(our_shaders(tree / "ggml/src"))
        stock = spirv(tree / "ggml/src/ggml-vulkan/vulkan-shaders/mul_mat_vecq.comp", *STOCK_MACROS)
        met = []
        for chip, rows in CHIPS.items():
            theirs = [Shader("stock Q4_0, 1 token", stock, (64, 1, 1), 1), Shader(STOCK, stock, (64, rows, 8), 8)]
            met.append(meets_goals(reporter, driver, chip, theirs + ours))
    print(f"\nNo spills, and for 8 tokens no more instructions than stock: {'met' if all(met) else 'MISSED'}.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(__doc__)
    try:
        sys.exit(main())
    except DsparkError as error:
        sys.exit(f"Error: {error}")
