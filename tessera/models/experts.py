"""Normalize the layouts in which Transformers stacks routed experts, and unroll them into linear modules.

Every layout becomes two stacked projections with optional biases, and one activation function between them.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn


class StackedProjection(NamedTuple):
    """One projection of all experts.

    Attributes:
        name: The stacked parameter: `gate_up_proj`, `up_proj` or `down_proj`.
        members: The names of the matrices that divide an expert's rows equally, in order. Interleaved gate and up rows
            are one matrix, which only the activation function separates.
        weight: A view of the parameter as [expert_count, row_count, column_count].
        bias: [expert_count, row_count].
    """

    name: str
    members: tuple[str, ...]
    weight: Tensor
    bias: Tensor | None


class NormalizedExperts(NamedTuple):
    """Experts that each compute `post_norm(down(activation(up(x))), expert_index)`.

    Attributes:
        up: The first projection, which includes any gate.
        down: The second projection.
        activation: Maps [..., rows of `up`] to [..., columns of `down`].
        post_norm: Maps outputs [count, rows of `down`] and their int64 [count] expert indices to the same shape.
        is_transposed: Whether the parameters are [expert_count, column_count, row_count], unlike their views here.
    """

    up: StackedProjection
    down: StackedProjection
    activation: Callable[[Tensor], Tensor]
    post_norm: Callable[[Tensor, Tensor], Tensor] | None
    is_transposed: bool

    @property
    def projections(self) -> tuple[StackedProjection, StackedProjection]:
        return self.up, self.down

    def iterate_matrices(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the relative name, such as `3.up_proj`, and a [rows, columns] view of each matrix of each expert."""
        for _, members, weight, _ in self.projections:
            for expert_index, expert_weight in enumerate(weight):
                for member, matrix in zip(members, expert_weight.chunk(len(members)), strict=True):
                    yield f"{expert_index}.{member}", matrix


def _declares_layout(module: nn.Module) -> bool:
    """Return whether `module` implements Transformers' interface for experts, which records the layout."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_concatenated", "is_transposed"))


def is_stacked_experts(module: nn.Module) -> bool:
    """Return whether `module` holds stacked experts that `normalize_experts` supports."""
    parameters = dict(module.named_parameters(recurse=False))
    if _declares_layout(module):
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        return parameters.keys() == {*names, *(f"{name}_bias" for name in names if module.has_bias)}
    # Otherwise it must be a gated MLP of `torch.bmm` calls, whose only input has the layout of `infer_routing`.
    if parameters.keys() != {"gate_up_proj", "down_proj"} or parameters["down_proj"].dim() != 3:
        return False
    expert_count, intermediate_size, hidden_size = parameters["down_proj"].shape
    return (
        parameters["gate_up_proj"].shape == (expert_count, hidden_size, 2 * intermediate_size)
        and hasattr(module, "act_fn")
        and len(inspect.signature(module.forward).parameters) == 1
    )


def _apply_gate(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up


def normalize_experts(module: Any) -> NormalizedExperts:
    """Return views of the weights of `module`, for which `is_stacked_experts` holds, and its functions."""
    declares_layout = _declares_layout(module)
    is_transposed = module.is_transposed if declares_layout else True

    def get_projection(name: str, members: tuple[str, ...] = ()) -> StackedProjection:
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias", None)
        return StackedProjection(name, members or (name,), weight.mT if is_transposed else weight, bias)

    if declares_layout and not module.has_gate:
        up = get_projection("up_proj")
        activation = module.act_fn.__call__  # not the module, which would register as a child of its holder
    else:
        is_interleaved = declares_layout and not module.is_concatenated
        up = get_projection("gate_up_proj", () if is_interleaved else ("gate_proj", "up_proj"))
        activation = module._apply_gate if declares_layout else partial(_apply_gate, module.act_fn)
    post_norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    return NormalizedExperts(up, get_projection("down_proj"), activation, post_norm, is_transposed)


def infer_routing(hidden_states: Tensor, expert_count: int) -> tuple[Tensor, Tensor]:
    """Return `top_k_index` and `top_k_weights`, each [row_count, 1], for an input that is already routed.

    Args:
        hidden_states: [expert_count * token_count, hidden_size]: a copy of every token for each expert in turn, scaled
            by its routing weight. A row of zeros was not selected, and gets the index -1.
        expert_count: The number of experts.
    """
    expert_indices = torch.arange(expert_count, device=hidden_states.device)
    row_indices = expert_indices.repeat_interleave(len(hidden_states) // expert_count)
    top_k_index = row_indices.where(hidden_states.any(-1), -1)[:, None]
    return top_k_index, torch.ones_like(top_k_index, dtype=hidden_states.dtype)


class Routing(NamedTuple):
    """A batch's selections, each of which is one token's choice of one expert, sorted by expert and then by token.

    Attributes:
        selections: int64 [selection_count], indices into the flattened `weights`.
        expert_indices: int64 [selection_count], the expert of each.
        token_counts: The number of selections of each expert.
        weights: [token_count, top_k], the routing weights.
    """

    selections: Tensor
    expert_indices: Tensor
    token_counts: list[int]
    weights: Tensor


def sort_by_expert(top_k_index: Tensor, top_k_weights: Tensor, expert_count: int) -> Routing:
    """Sort the selections in `top_k_index` [token_count, top_k], and drop those outside range(`expert_count`)."""
    expert_indices = top_k_index.flatten()
    expert_indices, selections = expert_indices.where(expert_indices >= 0, expert_count).sort(stable=True)
    token_counts = expert_indices.bincount(minlength=expert_count)[:expert_count].tolist()
    selection_count = sum(token_counts)
    return Routing(selections[:selection_count], expert_indices[:selection_count], token_counts, top_k_weights)


def _build_expert(experts: NormalizedExperts, expert_index: int) -> nn.ModuleDict:
    expert = nn.ModuleDict()
    for _, members, weight, bias in experts.projections:
        row_count = weight.shape[1] // len(members)
        for member_index, member in enumerate(members):
            rows = slice(member_index * row_count, (member_index + 1) * row_count)
            expert[member] = linear = nn.Linear(weight.shape[2], row_count, bias=False, device="meta")
            linear.weight = nn.Parameter(weight[expert_index, rows], requires_grad=False)
            if bias is not None:
                linear.bias = nn.Parameter(bias[expert_index, rows], requires_grad=False)
    return expert


class RoutedExperts(nn.Module, ABC):
    """Sorts tokens by expert, and sums their outputs. A subclass multiplies them by the weights of `experts`."""

    def __init__(self, experts: NormalizedExperts) -> None:
        super().__init__()
        self.activation = experts.activation
        self.post_norm = experts.post_norm
        self.expert_count, self.output_size, _ = experts.down.weight.shape

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Return the weighted sum of each token's experts, as [token_count, hidden_size].

        Args:
            hidden_states: [token_count, hidden_size].
            top_k_index: int64 [token_count, top_k], the experts that the router selected. An index out of range
                contributes zeros. None if `hidden_states` has the layout of `infer_routing`.
            top_k_weights: [token_count, top_k], their routing weights.
        """
        if top_k_index is None or top_k_weights is None:
            top_k_index, top_k_weights = infer_routing(hidden_states, self.expert_count)
        return self.apply_routing(hidden_states, sort_by_expert(top_k_index, top_k_weights, self.expert_count))

    def apply_routing(self, hidden_states: Tensor, routing: Routing) -> Tensor:
        """Implement `forward` for `hidden_states`, given their `routing`."""
        # One copy of a token per selected expert fixes the order of every sum, in the forward and backward passes.
        inputs = hidden_states[:, None].expand(-1, routing.weights.shape[1], -1).flatten(0, 1)[routing.selections]
        outputs = self.apply_experts(inputs, routing) if len(inputs) else inputs.new_empty(0, self.output_size)
        if self.post_norm:
            outputs = self.post_norm(outputs, routing.expert_indices)
        all_outputs = outputs.new_zeros(routing.weights.numel(), self.output_size)
        outputs_by_token = all_outputs.index_copy_(0, routing.selections, outputs).view(*routing.weights.shape, -1)
        return (outputs_by_token * routing.weights[..., None]).sum(1)

    @abstractmethod
    def apply_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        """Apply both projections to `inputs`, which has a row for each selection of `routing`."""


class UnrolledExperts(RoutedExperts, nn.ModuleList):
    """Equivalent to `stacked_experts`, with views of its weights, so that each projection can be hooked or replaced."""

    def __init__(self, stacked_experts: nn.Module) -> None:
        experts = normalize_experts(stacked_experts)
        super().__init__(experts)
        self.extend(_build_expert(experts, index) for index in range(self.expert_count))
        self.up_members = experts.up.members

    def apply_experts(self, inputs: Tensor, routing: Routing) -> Tensor:
        outputs = [
            expert.down_proj(self.activation(torch.cat([expert[member](x) for member in self.up_members], 1)))
            for expert, x in zip(cast(Any, self), inputs.split(routing.token_counts), strict=True)
            if len(x)
        ]
        return torch.cat(outputs)
