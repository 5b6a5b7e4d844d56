"""Hessian factors for the groups that no gradient reaches, such as the projections that feed a top-k selection."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from tessera.encoder.hessian import HessianAccumulator
from tessera.models.precision import use_mixed_precision
from tessera.models.state.graph import LayerCall, State
from tessera.models.structure import get_weight_matrix


def _compute_mean_square(module: nn.Module) -> Tensor:
    return get_weight_matrix(module).float().square().mean().clamp_min(1e-30)


@torch.no_grad()
def accumulate_without_gradients(
    accumulators: Mapping[nn.Module, HessianAccumulator],
    layers: Sequence[nn.Module],
    batches: Iterable[tuple[Sequence[LayerCall], State]],
) -> None:
    """Fill those of `accumulators` that are still empty, from another forward pass.

    H is the plain second moment of the input. G is isotropic, and scaled so that a relative weight error costs as much
    as in the layer's most sensitive group. With a zero G, the allocator would give such a group its lowest rate.

    Args:
        accumulators: Those of the dense groups of `layers`, by each group's first member.
        layers: Consecutive decoder layers.
        batches: For each batch, the calls of `layers` and their inputs. It is not read if no accumulator is empty.
    """
    empty = {module: accumulator for module, accumulator in accumulators.items() if not accumulator.token_count}
    if not empty:
        return

    def add_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        empty[module].add_batch(x, [x.new_ones(*x.shape[:-1], empty[module].G.shape[:2].numel())])

    with ExitStack() as hooks, use_mixed_precision(next(iter(empty.values())).H.device):
        for module in empty:
            hooks.enter_context(module.register_forward_pre_hook(add_input))
        for calls, state in batches:
            for layer, call in zip(layers, calls, strict=True):
                call.advance_state(layer, state)

    for layer in layers:
        modules = [module for module in layer.modules() if module in accumulators]
        costs = [
            float(accumulators[module].G.diagonal(dim1=1, dim2=2).mean() * _compute_mean_square(module))
            for module in modules
            if module not in empty
        ]
        for module in filter(empty.__contains__, modules):
            empty[module].G.zero_().diagonal(dim1=1, dim2=2).add_(max(costs, default=1) / _compute_mean_square(module))
