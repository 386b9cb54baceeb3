"""The HIP kernels compile for AMD's laptop chips and RDNA 4. test_gpu_kernels.py runs the same source on the CPU."""

import re
import tempfile
from pathlib import Path

import pytest
from gpu_fixtures import TOOLS, hip_compiler
from harness import ROOT, compile_program

from dspark.runtime.engine.source import patch_series

KERNELS = {"quantize": 4, "matvec": 40, "matmul": 5, "expand": 2, "rows": 5, "attend": 16}
KERNELS |= {"merge": 1, "candidates": 1, "pick": 1}


def compiled(patched, source, target, *flags):
    ggml = patched / "ggml"
    command = [hip_compiler(), "-x", "hip", "-std=c++17", "-S", f"--offload-arch={target}", *flags]
    command += ["-DNDEBUG", "-DGGML_USE_HIP", "-DGGML_HIP_NO_VMM", "-D__HIP_PLATFORM_AMD__", "--hip-version=6.2.41134"]
    command += [f"--rocm-path={TOOLS}/hip", f"--rocm-device-lib-path={TOOLS}/rocm/lib/amdgcn/bitcode"]
    command += [
        f"-I{folder}" for folder in (ROOT / "tests/native", TOOLS / "hip/include", ggml / "include", ggml / "src")
    ]
    with tempfile.TemporaryDirectory() as folder:
        return compile_program(Path(folder, "out.s"), [*command, patched / source]).read_text()


def test_the_upstream_files_that_we_change_compile_and_find_what_they_call(patched):
    series = "".join(patch.read_text(encoding="utf-8") for patch in patch_series())
    changed = set(re.findall(r"^\+\+\+ b/(ggml/src/ggml-(?:cuda|hip)/\S+)", series, re.MULTILINE))
    sources = [name for name in changed if not name.endswith("CMakeLists.txt")]
    assert sources == ["ggml/src/ggml-cuda/ggml-cuda.cu"]
    compiled(patched, sources[0], "gfx1151", "--cuda-device-only", "-O1")

    host = "".join(
        compiled(patched, source, "gfx1151", "--cuda-host-only", "-emit-llvm", "-O0")
        for source in (*sources, "ggml/src/ggml-cuda/dspark.cu", "ggml/src/dspark-gpu/launch.cpp")
    )
    declared, defined = (
        set(re.findall(rf"^{word} [^@]*@(\w*dspark\w*)\(", host, re.MULTILINE)) for word in ("declare", "define")
    )
    aliases = set(re.findall(r"^@(\w+) = .*\balias\b", host, re.MULTILINE))
    assert any("plan_for" in name for name in declared)
    assert {name for name in declared - defined - aliases if "ggml_dspark_link_of" not in name} == set()


@pytest.mark.parametrize("target", ["gfx1103", "gfx1150", "gfx1151", "gfx1201"])
def test_the_kernels_compile_without_spills(patched, target):
    code = compiled(patched, "ggml/src/ggml-cuda/dspark.cu", target, "--cuda-device-only", "-O3")
    bodies = re.findall(r"^_Z\w*dspark_gpu\d+([a-z]+)_kernel\w*:(.*?)^\.Lfunc_end", code, re.MULTILINE | re.DOTALL)
    assert {name: sum(found == name for found, _ in bodies) for name in KERNELS} == KERNELS
    for field in ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size"):
        assert re.findall(rf"^ +\.{field}: +(\d+)", code, re.MULTILINE) == ["0"] * len(bodies), field
    assert max(map(int, re.findall(r"\.group_segment_fixed_size: +(\d+)", code))) <= 32 << 10
    for name, body in bodies:
        assert "v_dot4_i32_iu8" in body or name not in ("matvec", "matmul")
        assert "ds_load_b128" in body or name != "attend"
        assert not re.search(r"v_(pk_)?(add|mul|fma|fmac|dot2)_f16", body), "every sum is FP32"
