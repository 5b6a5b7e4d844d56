"""LoRA adapters on encoded experts.

vLLM's wrappers load, shard and evict the adapters, but apply them inside vLLM's fused MoE kernel, which cannot read
encoded weights. The subclasses here keep the former, and add each adapter's product to the encoded projections.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoE3DWithLoRA, FusedMoEWithLoRA

from tessera.errors import InputError
from tessera.serving.vllm.experts.method import EncodedExpertsMethod

MAX_GATHERED_ELEMENTS = 2**26  # of the adapter factors that are copied for one chunk of tokens


def _gather_factors(factors: Tensor, adapter_indices: Tensor, expert_indices: Tensor) -> Tensor:
    """Index `factors` [adapter_count, expert_count, ...]. `expert_count` is 1 if the experts share a factor."""
    return factors[adapter_indices, expert_indices.clamp(0, factors.shape[1] - 1)]


class AdaptedProjection(nn.Module):
    """One projection of encoded experts, plus the low-rank update of each token's adapter.

    Args:
        projection: Has the signature of `CodedExperts`, as this module does.
        factors: (A, B) for each consecutive range of outputs: [adapter_count, expert_count, rank, column_count] and
            [adapter_count, expert_count, row_count, rank]. vLLM writes adapters into them, with B scaled.
        token_adapter_indices: vLLM's buffer of each token's adapter in the current batch. -1 means none.
    """

    def __init__(
        self, projection: nn.Module, factors: Sequence[tuple[Tensor, Tensor]], token_adapter_indices: Tensor
    ) -> None:
        super().__init__()
        self.projection = projection
        self.expert_count = projection.expert_count
        self.factors = factors
        self.token_adapter_indices = token_adapter_indices

    def forward(self, x: Tensor, expert_indices: Tensor) -> Tensor:
        y: Tensor = self.projection(x, expert_indices)
        token_count, top_k = expert_indices.shape
        inputs = x.reshape(token_count, -1, x.shape[-1], 1)
        adapter_indices = self.token_adapter_indices[:token_count, None]
        is_adapted = ((adapter_indices >= 0) & (expert_indices >= 0))[..., None]
        outputs = y.split([factor_b.shape[2] for _, factor_b in self.factors], -1)
        for (factor_a, factor_b), output in zip(self.factors, outputs, strict=True):
            elements_per_token = top_k * (factor_a[0, 0].numel() + factor_b[0, 0].numel())
            chunk_size = max(MAX_GATHERED_ELEMENTS // elements_per_token, 1)
            for start in range(0, token_count, chunk_size):
                chunk = slice(start, start + chunk_size)
                indices = (adapter_indices[chunk], expert_indices[chunk])
                reduced = _gather_factors(factor_a, *indices) @ inputs[chunk].to(factor_a.dtype)
                update = (_gather_factors(factor_b, *indices) @ reduced)[..., 0]
                output[chunk] += torch.where(is_adapted[chunk], update, 0)
        return y


class EncodedExpertsWithLoRA(FusedMoEWithLoRA):
    """The wrapper of a `MoERunner` with encoded experts, for adapters that store each expert's projections apart."""

    def __init__(self, base_layer: Any) -> None:
        # The parent's constructor requires a fused MoE kernel, so this one sets the attributes that its methods read.
        BaseLayerWithLoRA.__init__(self)
        self.base_layer = base_layer
        self.moe_config = base_layer.moe_config
        self._shared_experts = base_layer._shared_experts
        self.tp_size = self.moe_config.moe_parallel_config.tp_size
        self.tp_rank = self.moe_config.moe_parallel_config.tp_rank
        self.device = base_layer.routed_experts.w2_weight.device
        self.enable_moe_shared_loras = False
        projection_count = 2 if self.moe_config.is_act_and_mul else 1
        self._w13_slices = 1 if isinstance(self, FusedMoE3DWithLoRA) else projection_count
        self.n_slices = self.local_num_experts * (projection_count + 1)

    @classmethod
    def can_replace_layer(cls, source_layer: Any, **arguments: Any) -> bool:
        is_supported = super().can_replace_layer(source_layer=source_layer, **arguments)
        return is_supported and isinstance(source_layer.routed_experts.quant_method, EncodedExpertsMethod)

    def set_mapping(self, punica_wrapper: Any) -> None:
        """Wrap both projections of the experts. vLLM calls this once, after it has allocated the adapters' factors."""
        # With these settings a rank holds part of each adapter's rank dimension, or tokens of other ranks.
        if (
            (self.fully_sharded and self.tp_size > 1)
            or self.moe_config.dp_size > 1
            or self.moe_config.is_sequence_parallel
        ):
            raise InputError(
                "LoRA on encoded experts supports neither --fully-sharded-loras nor data parallelism. "
                "Remove that option, or name only other modules in --lora-target-modules."
            )
        BaseLayerWithLoRA.set_mapping(self, punica_wrapper)
        experts = self.base_layer.routed_experts.tessera_shards
        adapter_indices = punica_wrapper._token_lora_indices
        w13_factors = list(zip(self.w13_lora_a_stacked, self.w13_lora_b_stacked, strict=True))
        w2_factors = list(zip(self.w2_lora_a_stacked, self.w2_lora_b_stacked, strict=True))
        experts.gate_up_proj = AdaptedProjection(experts.gate_up_proj, w13_factors, adapter_indices)
        experts.down_proj = AdaptedProjection(experts.down_proj, w2_factors, adapter_indices)


class EncodedExperts3DWithLoRA(EncodedExpertsWithLoRA, FusedMoE3DWithLoRA):
    """The same wrapper, for adapters that stack the experts and fuse the gate and up projections."""


LORA_LAYER_CLASSES = (EncodedExpertsWithLoRA, EncodedExperts3DWithLoRA)
