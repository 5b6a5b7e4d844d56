"""Storage for the state of each batch between layers."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from tessera.models.activation_store import ActivationStore
from tessera.models.state.graph import LayerCall, State, StateKey, collect_input_keys

_STORED_TENSOR = object()


class StateStore(ActivationStore):
    """Holds the `State` of each batch. Floating-point tensors are stored as `dtype`, and loaded as float32."""

    def __init__(
        self,
        directory: Path,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        *,
        capacity_bytes: int | None = None,
    ) -> None:
        super().__init__(directory, device, capacity_bytes=capacity_bytes)
        self.dtype = dtype
        # For each value: its nesting, and its leaves, with _STORED_TENSOR for each tensor.
        self._layouts: dict[tuple[Hashable, StateKey], tuple[TreeSpec, list[Any]]] = {}

    def save_state(self, batch_key: Hashable, state: State) -> None:
        """Add the values of `state` to those of `batch_key`."""
        self.delete_state(batch_key, state)
        for key, value in state.items():
            leaves, structure = tree_flatten(value)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    tensor = leaf.to(self.dtype) if leaf.is_floating_point() else leaf
                    self[batch_key, key, index] = tensor.contiguous()  # a strided view would keep its base in memory
                    leaves[index] = _STORED_TENSOR
            self._layouts[batch_key, key] = (structure, leaves)

    def _load_value(self, batch_key: Hashable, key: StateKey) -> Any:
        structure, layout = self._layouts[batch_key, key]
        leaves = list(layout)
        for index, leaf in enumerate(layout):
            if leaf is _STORED_TENSOR:
                tensor = self[batch_key, key, index]
                leaves[index] = tensor.float() if tensor.is_floating_point() else tensor
        return tree_unflatten(leaves, structure)

    def load_state(self, batch_key: Hashable, keys: Iterable[StateKey]) -> State:
        """Return those of `keys` that `batch_key` has."""
        return {key: self._load_value(batch_key, key) for key in keys if (batch_key, key) in self._layouts}

    def delete_state(self, batch_key: Hashable, keys: Iterable[StateKey]) -> None:
        """Remove those of `keys` that `batch_key` has."""
        for key in keys:
            _, leaves = self._layouts.pop((batch_key, key), (None, []))
            for index in range(len(leaves)):
                del self[batch_key, key, index]

    def advance_batch(self, batch_index: int, layers: Sequence[nn.Module], calls: Sequence[LayerCall]) -> None:
        """Run consecutive `layers` on the state of `batch_index`, with their `calls` for that batch, and update it."""
        state = self.load_state(batch_index, collect_input_keys(calls))
        stored_keys = set(state)
        for layer, call in zip(layers, calls, strict=True):
            call.advance_state(layer, state)
        self.delete_state(batch_index, stored_keys - state.keys())
        self.save_state(batch_index, {key: value for key, value in state.items() if key not in stored_keys})

    def apply_layer(self, layer: nn.Module, calls: Sequence[LayerCall]) -> None:
        """Advance every batch through `layer`, given its call for each batch."""
        for batch_index, call in enumerate(calls):
            self.advance_batch(batch_index, [layer], [call])
