"""Compile every route's kernels without a GPU. Arguments: an architecture, then the grids.

Prints a JSON list, one row a kernel. This runs as a separate process, because Triton chooses between its interpreter
and its compiler at import.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from support.kernel_units import build_matrix
from support.original_units import make_column_matrix
from tessera.kernels.cuda import device, fused_ops
from tessera.kernels.cuda.backend import CudaBackend
from tessera.kernels.cuda.batch import build_dense_batch
from tessera.kernels.cuda.slabs import gemv
from tessera.kernels.original.gpu import ColumnCudaBackend
from tessera.kernels.original.layout import pack_column_matrices
from tessera.kernels.stack import pack_matrices

CPU = torch.device("cpu")
COMPILED_KERNELS = {}
NARROW_TILE_WIDTHS = {"e2m1": 8, "e4m3": 16, "int8": 24, "bf16": 32}


class CompileOnlyDriver:
    """The part of a Triton driver that compilation uses."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def replace_launch_with_compile(architecture):
    def get_launcher(kernel, grid):
        def compile_kernel(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            COMPILED_KERNELS[compiled.hash] = compiled
            return compiled

        return compile_kernel

    triton.runtime.driver.set_active(CompileOnlyDriver(architecture))
    JITFunction.__getitem__ = get_launcher
    device.set_shared_memory_carveout = gemv.set_shared_memory_carveout = lambda function_handle: None


def launch_all_routes(gpu, grids):
    """Launch each route with its widest tiles, which need the most shared memory, and each narrow tile once."""
    for grid in grids:
        matrix = build_matrix(grid, 128, 1024)
        for resident in False, True:
            backend = CudaBackend(pack_matrices([[matrix]], CPU, torch.zeros(128), resident), resident, gpu)
            crossover = backend.max_direct_tokens
            for token_count in crossover if resident else NARROW_TILE_WIDTHS[grid], crossover, crossover + 1:
                backend.multiply(torch.zeros(token_count, 1024, dtype=torch.bfloat16), None)

    packed_experts = pack_matrices([[build_matrix("e4m3", 64, 40000)]] * 2, CPU)
    for properties in gpu, replace(gpu, use_tuned_kernels=False):
        backend = CudaBackend(packed_experts, False, properties)
        backend.multiply(torch.zeros(1, 40000), torch.zeros(2, dtype=torch.int64))
        backend.dequantize(0, torch.empty(64, packed_experts.padded_columns, dtype=backend.operand_dtype))

    # With one SM, these small experts are enough work for the grouped GEMV.
    backend = CudaBackend(packed_experts, False, replace(gpu, sm_count=1))
    backend.multiply(torch.zeros(1, 40000), torch.zeros(2, dtype=torch.int64))

    packed_columns = pack_column_matrices([[make_column_matrix("E4M3", 1024, 64, 64, 14)]], CPU, None)
    column_backend = ColumnCudaBackend(packed_columns, gpu, use_gluon=True)
    for token_count in 8, 33:
        column_backend.multiply(torch.zeros(token_count, 64, dtype=torch.bfloat16), None)

    if gpu.use_hopper_kernels:
        x = torch.zeros(1, 4096, dtype=torch.bfloat16)
        fused_ops.apply_swiglu(x, gpu)
        fused_ops.add_rms_norm(x, x, x[0], 1e-5, gpu)
        backend = CudaBackend(pack_matrices([[build_matrix("e4m3", 1024, 1024)]], CPU, torch.zeros(1024)), False, gpu)
        _, product = backend.start_multiply(x[:, :1024], None)
        norm_source, _ = fused_ops.create_norm_source(product, x, x[0], 1e-5)
        for source in norm_source, fused_ops.create_swiglu_source(product):
            backend.start_multiply(x[:, :1024], None, source)
        batch = build_dense_batch(256, 256)
        backend.slab_kernels.multiply(torch.zeros(256, 1024, dtype=torch.float8_e4m3fn), batch, torch.bfloat16)
        # One token tile per SM selects the GEMM's maximum tile height.
        backend = CudaBackend(pack_matrices([[build_matrix("e4m3", 256, 128)]], CPU), True, gpu)
        for dtype in torch.float32, torch.float16:
            backend.multiply(torch.zeros(128 * gpu.sm_count, 128, dtype=dtype), None)


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    register_count, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "uses_nvfp4": "mxf4nvf4.block_scale" in kernel.asm["ptx"],
        "shared_bytes": kernel.metadata.shared,
        "register_count": register_count * 32 * kernel.metadata.num_warps,
        "spill_bytes": stack_bytes,
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    replace_launch_with_compile(architecture)
    launch_all_routes(device.DeviceProperties(architecture, 132), sys.argv[2:])
    print(json.dumps([describe_kernel(kernel) for kernel in COMPILED_KERNELS.values()]))
