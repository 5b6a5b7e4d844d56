"""The routed experts of a mixture-of-experts layer, computed with the grouped matmul."""

from collections.abc import Callable, Mapping
from typing import Self, cast

from torch import Tensor, nn

from tessera.kernels.linear import CodedExperts
from tessera.models.experts import infer_routing, normalize_experts


class ServedExperts(nn.Module):
    """An MLP for each expert, in place of the experts module of Transformers or vLLM.

    Args:
        gate_up_proj: The first projection of all experts, with any gate. It has the interface of `CodedExperts`.
        down_proj: The second projection of all experts, with the same interface.
        activation: Maps the output of `gate_up_proj` to the input of `down_proj`.
        gate_up_bias: [expert_count, rows of `gate_up_proj`].
        down_bias: [expert_count, rows of `down_proj`].
        post_norm: As in `NormalizedExperts`.
    """

    def __init__(
        self,
        gate_up_proj: nn.Module,
        down_proj: nn.Module,
        activation: Callable[[Tensor], Tensor],
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        post_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj
        self.activation = activation
        self.gate_up_bias = gate_up_bias
        self.down_bias = down_bias
        self.post_norm = post_norm

    @classmethod
    def from_stacked_experts(cls, stacked_experts: nn.Module, projections: Mapping[str, CodedExperts]) -> Self:
        """Replace the weights of Transformers' `stacked_experts` by `projections`, keyed by its parameter names."""
        up, down, activation, post_norm, _ = normalize_experts(stacked_experts)
        served = cls(projections[up.name], projections[down.name], activation, up.bias, down.bias, post_norm)
        for name, child in stacked_experts.named_children():  # so that `to` reaches the parameters of a norm
            served.add_module(name, child)
        return served

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Compute the weighted sum of each token's selected experts.

        Args:
            hidden_states: [token_count, hidden_size].
            top_k_index: Integer [token_count, top_k]: the selected experts. An index out of range, such as -1,
                contributes zeros. None if `hidden_states` has the layout of `infer_routing`.
            top_k_weights: [token_count, top_k]: the router's weights.

        Returns:
            [token_count, hidden_size], in the dtype of `hidden_states`.
        """
        if top_k_index is None or top_k_weights is None:
            top_k_index, top_k_weights = infer_routing(hidden_states, self.expert_count)
        gate_up = self.gate_up_proj(hidden_states, top_k_index)
        if self.gate_up_bias is not None:
            gate_up = gate_up + self.gate_up_bias[self._clamp_indices(top_k_index)]
        expert_outputs: Tensor = self.down_proj(self.activation(gate_up), top_k_index)
        if self.down_bias is not None or self.post_norm:
            valid_index = self._clamp_indices(top_k_index)
            top_k_weights = top_k_weights * (valid_index == top_k_index)
            if self.down_bias is not None:
                expert_outputs = expert_outputs + self.down_bias[valid_index]
            if self.post_norm:
                normalized = self.post_norm(expert_outputs.flatten(0, 1), valid_index.flatten())
                expert_outputs = normalized.view_as(expert_outputs)
        return (expert_outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    @property
    def expert_count(self) -> int:
        return cast(CodedExperts, self.down_proj).expert_count

    def _clamp_indices(self, top_k_index: Tensor) -> Tensor:
        return top_k_index.clamp(0, self.expert_count - 1)
