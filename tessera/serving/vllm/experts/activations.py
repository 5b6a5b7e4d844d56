"""The activations of vLLM's `MoEActivation` in torch, since its own kernels do not exist on every device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tessera.errors import CheckError

UNGATED_SUFFIX = "_no_mul"
ELEMENTWISE_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}
# vLLM's kernels fix these values for `swigluoai`, and the limit for `swiglustep` too.
DEFAULT_SWIGLU_LIMIT = 7.0
GPT_OSS_ALPHA = 1.702


def _apply_gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up


def _apply_clamped_swiglu(gate_up: Tensor, limit: float, alpha: float, beta: float, is_interleaved: bool) -> Tensor:
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if is_interleaved else gate_up.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def _apply_step_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate).clamp(max=DEFAULT_SWIGLU_LIMIT) * up.clamp(-DEFAULT_SWIGLU_LIMIT, DEFAULT_SWIGLU_LIMIT)


def build_activation(layer: Any) -> Callable[[Tensor], Tensor]:
    """Build the function that maps the output of an expert's first projection to the input of its down projection.

    Args:
        layer: A `RoutedExperts` layer.

    Raises:
        CheckError: The layer has an unsupported activation.
    """
    name = layer.activation.value
    limit = layer.swiglu_limit
    if name == "swigluoai":
        return partial(
            _apply_clamped_swiglu, limit=DEFAULT_SWIGLU_LIMIT, alpha=GPT_OSS_ALPHA, beta=1, is_interleaved=True
        )
    if name == "swigluoai_uninterleave":
        alpha = layer.swiglu_alpha or 1
        return partial(
            _apply_clamped_swiglu, limit=limit, alpha=alpha, beta=layer.swiglu_beta or 0, is_interleaved=False
        )
    if name == "silu" and limit is not None:
        return partial(_apply_clamped_swiglu, limit=limit, alpha=1, beta=0, is_interleaved=False)
    if name == "swiglustep":
        return _apply_step_swiglu
    activation = ELEMENTWISE_ACTIVATIONS.get(name.removesuffix(UNGATED_SUFFIX))
    if activation is None or limit is not None:
        raise CheckError(
            f"Encoded experts do not support the activation {name} with swiglu_limit={limit}, which {layer.layer_name} "
            'uses. Set them to "keep" in a plan, or serve the checkpoint with Transformers.'
        )
    return activation if name.endswith(UNGATED_SUFFIX) else partial(_apply_gated, activation)
