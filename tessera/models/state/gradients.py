"""Backpropagate through one layer's call. A value's gradient is nested like the value, with None where it has none."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tessera.models.state.graph import State, StateKey


def _requires_gradient(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad


def _add_gradients(gradient: Tensor | None, other: Tensor | None) -> Tensor | None:
    if gradient is None or other is None:
        return other if gradient is None else gradient
    return gradient + other


def detach_state(state: State, keys: Iterable[StateKey]) -> State:
    """Return the values `keys` of `state`, with each floating-point tensor as a leaf that requires a gradient."""
    values: Any = {key: state[key] for key in keys}
    detached: State = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), values)
    return detached


def backpropagate_state(outputs: State, inputs: State, gradients: State) -> None:
    """Remove the gradients of `outputs` from `gradients`, and add to it those of `inputs`.

    Args:
        outputs: What a layer computed from `inputs`.
        inputs: A result of `detach_state`.
        gradients: What later layers have contributed so far.
    """
    pairs = [
        (output, gradient.to(output.dtype))
        for key in outputs
        if key in gradients
        for output, gradient in zip(tree_leaves(outputs[key]), tree_leaves(gradients.pop(key)), strict=True)
        if gradient is not None and _requires_gradient(output)
    ]
    if not pairs:
        return
    roots, root_gradients = zip(*pairs, strict=True)
    leaves = list(filter(_requires_gradient, tree_leaves(inputs)))
    leaf_gradients = iter(torch.autograd.grad(roots, leaves, root_gradients, allow_unused=True))
    for key, value in inputs.items():
        gradient = tree_map(lambda leaf: next(leaf_gradients) if _requires_gradient(leaf) else None, value)
        gradients[key] = tree_map(_add_gradients, gradients[key], gradient) if key in gradients else gradient
