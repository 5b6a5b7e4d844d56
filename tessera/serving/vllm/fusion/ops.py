"""The custom ops that `layers` emits, and that `graph_pass` fuses. Their tensors may have any leading axes."""

from typing import Any

import torch
from torch import Tensor

from tessera.kernels.chain import RmsNorm, multiply_chain
from tessera.kernels.cuda import fused_ops
from tessera.kernels.cuda.device import get_device_properties
from tessera.serving.vllm.sharded_linear import get_shard


@torch.library.custom_op("tessera::norm", mutates_args=())
def apply_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return the RMS norm of `x` [..., hidden_size], scaled by `weight`."""
    return fused_ops.add_rms_norm(x, None, weight, epsilon, get_device_properties(x.device))[0]


@apply_rms_norm.register_fake
def _allocate_rms_norm_output(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("tessera::add_norm", mutates_args=())
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the RMS norm of `x + residual` scaled by `weight`, and that sum: each [..., hidden_size]."""
    return fused_ops.add_rms_norm(x, residual, weight, epsilon, get_device_properties(x.device))


@add_rms_norm.register_fake
def _allocate_rms_norm_outputs(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@torch.library.custom_op("tessera::gate", mutates_args=())
def apply_swiglu(x: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where `x` is [..., 2 * intermediate_size] and concatenates gate and up."""
    return fused_ops.apply_swiglu(x, get_device_properties(x.device))


@apply_swiglu.register_fake
def _allocate_swiglu_output(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


@torch.library.custom_op("tessera::chain", mutates_args=())
def run_chain(
    x: Tensor,
    residual: Tensor | None,
    handles: list[Tensor],
    is_norm: list[bool],
    norm_weights: list[Tensor],
    epsilons: list[float],
    row_count: int,
) -> tuple[Tensor, Tensor]:
    """Run consecutive `ShardedLinear` modules, with `add_rms_norm` or `apply_swiglu` between each two.

    Args:
        x: The first module's input.
        residual: The first norm's residual, or None if there is no norm. Each later norm takes the previous one's sum.
        handles: The modules' handles.
        is_norm: For each module but the first, whether its input is a norm.
        norm_weights: One for each norm.
        epsilons: One for each norm.
        row_count: The last module's output width, for shape inference.

    Returns:
        The last module's output, and the last norm's sum, which is empty if there is no norm.
    """
    modules = [shard.coded_module if shard.is_aligned else shard.multiply for shard in map(get_shard, handles)]
    norms = map(RmsNorm, norm_weights, epsilons)
    links = [next(norms) if flag else None for flag in is_norm]
    rows = None if residual is None else residual.flatten(0, -2)
    y, total = multiply_chain(x.flatten(0, -2), rows, modules, links, get_device_properties(x.device))
    return y.view(*x.shape[:-1], row_count), x.new_empty(0) if total is None else total.view(*x.shape[:-1], -1)


@run_chain.register_fake
def _allocate_chain_outputs(x: Tensor, residual: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], arguments[-1]), x.new_empty(0 if residual is None else residual.shape)
