"""Subclasses of vLLM's RMSNorm and SwiGLU layers, whose kernels overlap with the adjacent matmuls on Hopper.

Inputs that the kernels do not support fall back to vLLM's implementation.
"""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from tessera.serving.vllm.fusion.ops import add_rms_norm, apply_rms_norm, apply_swiglu

# vLLM's Transformers backend uses the second, a subclass that equals the first on one rank. Other subclasses differ.
PLAIN_NORM_CLASS_NAMES = ("RMSNorm", "TPAwareRMSNorm")


class OverlappedRMSNorm(RMSNorm):
    """Uses `apply_rms_norm`, or `add_rms_norm` for a residual with the input's shape and dtype."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return apply_rms_norm(x, self.weight.data, self.variance_epsilon)
        if (residual.shape, residual.dtype) != (x.shape, x.dtype):
            return super().forward(x, residual)
        return add_rms_norm(x, residual, self.weight.data, self.variance_epsilon)


class OverlappedSiluAndMul(SiluAndMul):
    """Uses `apply_swiglu`."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = apply_swiglu(x)
        return y


def select_overlapped_class(layer: nn.Module, hidden_size: int) -> type[nn.Module] | None:
    """Return the class that can replace that of `layer` on one rank, or None.

    Args:
        layer: Any module of a vLLM model.
        hidden_size: The width of the residual stream. A norm of another width, such as a head's, adjoins no matmul.
    """
    if type(layer) is SiluAndMul:
        return OverlappedSiluAndMul
    if isinstance(layer, RMSNorm) and type(layer).__name__ in PLAIN_NORM_CLASS_NAMES:
        is_supported = layer.has_weight and layer.variance_size_override is None and layer.hidden_size == hidden_size
        return OverlappedRMSNorm if is_supported else None
    return None
