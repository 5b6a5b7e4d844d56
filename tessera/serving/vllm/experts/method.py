"""The `quant_method` through which vLLM's `RoutedExperts` layers call the experts that `layer_replacement` installs."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from tessera.serving.vllm.methods import require_shards


class EncodedExpertsMethod(FusedMoEMethodBase):
    """The method of a `RoutedExperts` layer whose experts are encoded."""

    def create_weights(
        self,
        layer: nn.Module,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """Register `meta` weights and allocated biases, with the names and shapes that vLLM's weight loader expects."""
        projection_count = 2 if self.moe.is_act_and_mul else 1
        shapes = {
            "w13": (num_experts, projection_count * intermediate_size_per_partition, hidden_size),
            "w2": (num_experts, hidden_size, intermediate_size_per_partition),
        }
        for prefix, shape in shapes.items():
            tensors = {"weight": torch.empty(shape, dtype=params_dtype, device="meta")}
            if self.moe.has_bias:
                tensors["bias"] = torch.zeros(shape[:2], dtype=params_dtype)
            for suffix, tensor in tensors.items():
                parameter = nn.Parameter(tensor, requires_grad=False)
                vars(parameter).update(attributes)
                layer.register_parameter(f"{prefix}_{suffix}", parameter)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        require_shards(layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        """Compute this rank's weighted sum of the experts `topk_ids` on `x`. vLLM then sums over the ranks."""
        # Under expert parallelism, `expert_map` gives -1 for the experts of other ranks.
        local_expert_ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:
            x = x[:, None] * topk_weights[..., None].to(x.dtype)
            topk_weights = torch.ones_like(topk_weights)
        y: Tensor = layer.tessera_shards(x, local_expert_ids, topk_weights)
        return y
