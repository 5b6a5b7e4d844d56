"""Routed experts for the encoder's passes, with one grouped matrix multiplication for each projection."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm

from tessera.models.experts import RoutedExperts, Routing, StackedProjection, normalize_experts

GROUPED_MM_ALIGNMENT = 16  # in bytes, for the strides of its operands


def _multiply_grouped(x: Tensor, projection: StackedProjection, routing: Routing) -> Tensor:
    """Multiply each row of `x`, a selection of `routing`, by its expert's `projection`, and add any bias."""
    weight = projection.weight[: len(routing.token_counts)]
    x = x.to(weight.dtype)
    if any(size * weight.itemsize % GROUPED_MM_ALIGNMENT for size in weight.shape[1:]):
        y = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(routing.token_counts), weight, strict=True)])
    else:
        expert_indices = torch.arange(len(weight), device=x.device)
        end_offsets = torch.searchsorted(routing.expert_indices, expert_indices, right=True, out_int32=True)
        y = grouped_mm(x, weight.mT, offs=end_offsets)
    return y if projection.bias is None else y + projection.bias.to(y.dtype)[routing.expert_indices]


class GroupedExperts(RoutedExperts):
    """Equivalent to `stacked_experts`, with views of its weights, in whose dtype it computes.

    Attributes:
        normalized: The stacked weights and the functions.
        on_output: If set, each forward pass gives it the hidden states, their routing and the output.
    """

    def __init__(self, stacked_experts: nn.Module) -> None:
        experts = normalize_experts(stacked_experts)
        super().__init__(experts)
        self.normalized = experts
        self.on_output: Callable[[Tensor, Routing, Tensor], None] | None = None

    def apply_routing(self, hidden_states: Tensor, routing: Routing) -> Tensor:
        hidden_states = hidden_states.to(self.normalized.up.weight.dtype)  # before it is copied for each selection
        output = super().apply_routing(hidden_states, routing)
        if self.on_output:
            self.on_output(hidden_states, routing, output)
        return output

    def apply_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        intermediate = self.activation(_multiply_grouped(inputs, self.normalized.up, routing))
        return _multiply_grouped(intermediate, self.normalized.down, routing)
