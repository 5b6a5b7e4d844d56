"""Every kernel that an architecture launches compiles for it, and fits in its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.kernel_units import CODEBOOKS
from tessera.kernels.cuda.device import DeviceProperties

MAX_SHARED_KIB = {90: 227, 80: 163, 86: 99, 89: 99, 100: 227, 120: 99, 121: 99}
SLAB_KERNELS = {"dequantize_slabs_kernel", "gemv_kernel", "grouped_gemv_kernel"}
COMMON_KERNELS = SLAB_KERNELS | {
    "repack_kernel",
    "sort_by_expert_kernel",
    "transform_input_kernel",
    "transform_output_kernel",
    "dequantize_kernel",
    "multiply_split_k_kernel",
    "dequantize_columns_kernel",
    "column_gemv_kernel",
}
HOPPER_KERNELS = {"wgmma_kernel", "gemm_kernel", "add_rms_norm_kernel", "apply_swiglu_kernel"}
MAX_SPILL_BYTES = 256  # per thread, in the variants for up to 16 bits per weight
BLACKWELL_KERNELS = {"decode_nvfp4_kernel", "multiply_nvfp4_kernel"}
TEST_DIRECTORY = Path(__file__).parent


def compile_kernels(architecture, grids):
    python_path = os.pathsep.join(map(str, TEST_DIRECTORY.parents[:2]))
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1", "PYTHONPATH": python_path}
    command = [sys.executable, TEST_DIRECTORY / "compile_only.py", str(architecture), *grids]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def list_expected_kernels(architecture):
    if architecture == 90:
        return COMMON_KERNELS | HOPPER_KERNELS
    if DeviceProperties(architecture, 1).supports_nvfp4:
        return COMMON_KERNELS | BLACKWELL_KERNELS
    return COMMON_KERNELS


@pytest.mark.parametrize(
    ("architecture", "grids"),
    [
        (90, list(CODEBOOKS)),
        (80, ["e4m3"]),  # has no E4M3 type
        (100, ["e2m1"]),  # has the NVFP4 multiply
        *(pytest.param(n, list(CODEBOOKS), marks=pytest.mark.slow) for n in (80, 86, 89, 100, 120, 121)),
    ],
)
def test_kernels_compile_and_fit_in_shared_memory(architecture, grids):
    kernels = compile_kernels(architecture, grids)
    assert {kernel["name"] for kernel in kernels} == list_expected_kernels(architecture)
    assert all(kernel["uses_nvfp4"] == (kernel["name"] == "multiply_nvfp4_kernel") for kernel in kernels)
    # Only inline PTX reads these kernels' tables, so the compiler could eliminate the allocation.
    table_kernels = [kernel for kernel in kernels if kernel["name"] in {*SLAB_KERNELS, "wgmma_kernel"}]
    assert all(kernel["shared_bytes"] >= 2**16 for kernel in table_kernels)
    assert [kernel for kernel in table_kernels if kernel["spill_bytes"] > MAX_SPILL_BYTES] == []
    assert all(0 < kernel["register_count"] <= 2**16 for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > 1024 * MAX_SHARED_KIB[architecture]] == []
