import numpy as np
import pytest
import torch
from triton import knobs
from triton import language as tl

from tessera.kernels import linear
from tessera.kernels.code import SCALE_BLOCK_SIZE
from tessera.kernels.columns import E2M1_VALUES
from tessera.kernels.cuda import backend as cuda_backend
from tessera.kernels.cuda.device import DeviceProperties, get_device_properties

# For each Triton type that NumPy lacks: its torch dtype, and the dtype in which the interpreter stores its bits.
EMULATED_DTYPES = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


@pytest.fixture
def exact_interpreter(monkeypatch):
    """Patch Triton's interpreter to use torch's arithmetic, which matches a GPU's.

    Unpatched, it truncates to BF16 and FP8, multiplies BF16 bits as integers, and lacks NVFP4. The patch also converts
    loop bounds and masks to types that current NumPy and Triton accept.
    """
    if not knobs.runtime.interpret:
        pytest.skip("Triton is compiling for the GPU")
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def convert_to_float32(handle):
        data = torch.from_numpy(handle.data.copy())
        if handle.dtype.scalar in EMULATED_DTYPES:
            dtype, _ = EMULATED_DTYPES[handle.dtype.scalar]
            data = data.view(dtype)
        return data.float()

    def create_float_cast(self, source, target, rounding=None):
        if target.scalar in EMULATED_DTYPES:
            dtype, storage_dtype = EMULATED_DTYPES[target.scalar]
        else:
            dtype = storage_dtype = getattr(torch, f"float{target.scalar.primitive_bitwidth}")
        return TensorHandle(convert_to_float32(source).to(dtype).view(storage_dtype).numpy(), target.scalar)

    def create_dot(self, a, b, accumulator, *options):
        product = convert_to_float32(a) @ convert_to_float32(b)
        return TensorHandle(product.numpy().astype(accumulator.data.dtype) + accumulator.data, accumulator.dtype.scalar)

    def dequantize_nvfp4(nibbles, scales):
        codes = torch.from_numpy(np.stack([nibbles & 15, nibbles >> 4], -1)).flatten(1).long()
        return torch.tensor(E2M1_VALUES)[codes] * convert_to_float32(scales).repeat_interleave(SCALE_BLOCK_SIZE, 1)

    def create_dot_scaled(self, a, a_scales, a_format, b, b_scales, b_format, *options):
        accumulator = options[-1]
        product = dequantize_nvfp4(a.data, a_scales) @ dequantize_nvfp4(b.data.T, b_scales).T
        return TensorHandle(product.numpy() + accumulator.data, tl.float32)

    def create_masked_load(self, pointers, mask, *args, original=InterpreterBuilder.create_masked_load, **kwargs):
        return original(self, pointers, TensorHandle(mask.data.astype(bool), tl.int1), *args, **kwargs)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    for name in "create_fp_to_fp", "create_fp_ext", "create_fp_trunc":
        monkeypatch.setattr(InterpreterBuilder, name, create_float_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", create_masked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", create_dot_scaled, raising=False)


GPU_TARGETS = [
    pytest.param(f"gpu{suffix}", marks=pytest.mark.gpu)
    for suffix in ("", "-as-sm80", "-as-sm86", "-as-sm89", "-portable-sm80", "-portable-sm89")
]


@pytest.fixture(params=["cpu", "interpreted-sm80", "interpreted-sm89", *GPU_TARGETS])
def device(request, monkeypatch):
    """The device to build modules on. A parameter that names an architecture forces its configuration."""
    is_gpu = request.param.startswith("gpu")
    _, _, architecture = request.param.partition("sm")
    if architecture:
        if not is_gpu:  # the interpreter takes 10 ms for each program, so use small batches
            request.getfixturevalue("exact_interpreter")
            monkeypatch.setattr(cuda_backend.CudaBackend, "probe_token_counts", (1,))
            monkeypatch.setattr(cuda_backend, "MAX_PORTABLE_DIRECT_TOKENS", 4)
        sm_count = get_device_properties(torch.device("cuda")).sm_count if is_gpu else 2
        properties = DeviceProperties(int(architecture), sm_count, use_tuned_kernels="-as-" in request.param)

        def build_configured_backend(packed, resident, check):
            return check(cuda_backend.CudaBackend(packed, resident, properties))

        monkeypatch.setattr(linear, "build_backend", build_configured_backend)
    return torch.device("cuda" if is_gpu else "cpu")


def pytest_collection_modifyitems(items):
    """Run sm_89 only on the E4M3 grid, since it differs from sm_80 only in having an FP8 matmul."""

    def is_redundant(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return str(parameters.get("device")).endswith("sm89") and parameters.get("grid", "e4m3") != "e4m3"

    items[:] = [item for item in items if not is_redundant(item)]
