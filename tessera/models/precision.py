"""Precision and kernel selection for matrix products and attention. KL is never measured in reduced precision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

# By device type: the dtype of the inputs of matrix products, and of the activations that are stored between layers.
COMPUTE_DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
# Excludes cuDNN, which builds a new plan for each sequence length and has no deterministic backward pass.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextmanager
def use_fast_matmul() -> Iterator[None]:
    """Allow float32 matrix products to round their inputs within the context. The range stays that of float32.

    A GPU then uses TF32 tensor cores, and a CPU uses BF16 in oneDNN, which is twice as fast on Zen 5.
    """
    backends: Any = torch.backends
    cpu_backend = backends.mkldnn.matmul
    cuda_backend = backends.cuda.matmul
    previous_cpu_precision = cpu_backend.fp32_precision
    previous_cuda_precision = cuda_backend.fp32_precision
    cpu_backend.fp32_precision = "bf16"
    cuda_backend.fp32_precision = "tf32"
    try:
        yield
    finally:
        cpu_backend.fp32_precision = previous_cpu_precision
        cuda_backend.fp32_precision = previous_cuda_precision


@contextmanager
def use_mixed_precision(device: torch.device) -> Iterator[None]:
    """Run matrix products on `device` in COMPUTE_DTYPES within the context. A float32 residual stream stays float32."""
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=COMPUTE_DTYPES[device.type] == torch.bfloat16)
    with use_fast_matmul(), autocast, sdpa_kernel(ATTENTION_BACKENDS):
        yield


def cast_linear_weights(layer: nn.Module) -> nn.Module:
    """Cast the linear weights of `layer` to COMPUTE_DTYPES in place, and return `layer`.

    Otherwise autocast would cast them in every call.
    """
    for module in layer.modules():
        if type(module) is nn.Linear:
            module.weight.data = module.weight.data.to(COMPUTE_DTYPES[module.weight.device.type])
    return layer


def accumulate_products(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the diagonal blocks of left^T right to `total`, accumulating in float32.

    Args:
        total: float32 [block_count, left_width, right_width].
        left: [token_count, block_count * left_width].
        right: [token_count, block_count * right_width].
    """
    dtype = COMPUTE_DTYPES[total.device.type]
    left, right = (operand.to(dtype).unflatten(1, (len(total), -1)).transpose(0, 1) for operand in (left, right))
    with torch.autocast(total.device.type, enabled=False), use_fast_matmul():
        if total.is_cuda:
            torch.baddbmm(total, left.mT, right, out_dtype=torch.float32, out=total)
        else:
            total.baddbmm_(left.mT.float(), right.float())


class _RepeatKvHeadsMode(TorchFunctionMode):
    """Rewrites float32 grouped-query attention as multi-head attention, by repeating the key and value heads."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and kwargs.get("enable_gqa") and args[0].dtype == torch.float32:
            query, key, value = args
            group_size = query.shape[1] // key.shape[1]
            repeated = (tensor.repeat_interleave(group_size, 1) for tensor in (key, value))
            return function(query, *repeated, **kwargs | {"enable_gqa": False})
        return function(*args, **kwargs)


def use_fused_attention(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which float32 grouped-query attention on `device` uses a fused kernel.

    Otherwise a GPU materializes every head's scores, which takes 9 GB at 8,192 tokens. With repeated keys and values,
    the fused kernel computes the same function.
    """
    is_required = device.type == "cuda" and not torch.is_autocast_enabled("cuda")
    return _RepeatKvHeadsMode() if is_required else nullcontext()


class DeterministicAttention(TorchFunctionMode):
    """Makes the backward pass of fused attention sum in a fixed order.

    `torch.use_deterministic_algorithms` is global and rejects some operators that models use, so it is enabled only
    while the attention's autograd node runs.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if function is scaled_dot_product_attention and output.is_cuda and output.grad_fn is not None:
            was_enabled = torch.are_deterministic_algorithms_enabled()
            node = output.grad_fn
            if node.name().startswith("Slice"):  # torch padded the head size, and sliced the kernel's output
                node = node.next_functions[0][0]
            node.register_prehook(lambda _: torch.use_deterministic_algorithms(True))
            node.register_hook(lambda *_: torch.use_deterministic_algorithms(was_enabled))
        return output
