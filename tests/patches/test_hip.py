"""The HIP kernels compile for AMD's laptop chips and RDNA 4. test_gpu_kernels.py runs the same source on the CPU."""

import re
import subprocess

import pytest
from gpu_fixtures import TOOLS, hip_compiler
from harness import ROOT

KERNELS = {"quantize": 1, "matvec": 40, "matmul": 5, "rows": 5, "attend": 8, "merge": 1, "candidates": 1, "pick": 1}


@pytest.mark.parametrize("target", ["gfx1103", "gfx1150", "gfx1151", "gfx1201"])
def test_the_kernels_compile_without_spills(patched, target):
    ggml = patched / "ggml"
    command = [hip_compiler(), "-x", "hip", "-std=c++17", "-O3", "-S", "--cuda-device-only", f"--offload-arch={target}"]
    command += ["-DNDEBUG", "-DGGML_USE_HIP", "-DGGML_HIP_NO_VMM", "-D__HIP_PLATFORM_AMD__", "--hip-version=6.2.41134"]
    command += [f"--rocm-path={TOOLS}/hip", f"--rocm-device-lib-path={TOOLS}/rocm/lib/amdgcn/bitcode"]
    command += [
        f"-I{folder}" for folder in (ROOT / "tests/native", TOOLS / "hip/include", ggml / "include", ggml / "src")
    ]
    result = subprocess.run(
        [*command, ggml / "src/ggml-cuda/dspark.cu", "-o", "-"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]

    bodies = re.findall(
        r"^_Z\w*dspark_gpu\d+([a-z]+)_kernel\w*:(.*?)^\.Lfunc_end", result.stdout, re.MULTILINE | re.DOTALL
    )
    assert {name: sum(found == name for found, _ in bodies) for name in KERNELS} == KERNELS
    for field in ("sgpr_spill_count", "vgpr_spill_count", "private_segment_fixed_size"):
        assert re.findall(rf"^ +\.{field}: +(\d+)", result.stdout, re.MULTILINE) == ["0"] * len(bodies), field
    for name, body in bodies:
        assert "v_dot4_i32_iu8" in body or name not in ("matvec", "matmul")
        assert not re.search(r"v_(pk_)?(add|mul|fma|fmac|dot2)_f16", body), "every sum is FP32"
