"""Trace the data flow between decoder layers, so that each layer can run alone on stored values.

The model's own forward pass runs with its layers replaced by `LayerTracer.record_call`, which returns placeholders.
Where those reappear in later arguments shows what each layer reads. Besides the hidden states, that covers:

- further return values, such as a router's state or an indexer's selection;
- a mapping that starts empty and that layers fill, such as shared keys and values;
- tensors that the model computes from the embedding, such as per-layer inputs;
- tensor operations that the model applies between layers, which are recorded and replayed.
"""

from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from tessera.models.precision import use_fused_attention

INPUT_LAYER_INDEX = -1  # stands for the part of the model that precedes its layers
# These would read a placeholder's meaningless values into Python, where the trace cannot follow them.
VALUE_READERS = {"__bool__", "__float__", "__index__", "__int__", "item", "tolist"}


@dataclass(frozen=True)
class StateKey:
    """Identifies a value that passes between layers.

    Attributes:
        layer_index: The layer that produces it, or INPUT_LAYER_INDEX.
        output_index: Its index among the layer's return values, where 0 is the hidden states. Negative for a mapping.
    """

    layer_index: int
    output_index: int = 0


# Values of one batch. Each is a tensor, None, or a nested tuple, list or dict of those.
type State = dict[StateKey, Any]


@dataclass(frozen=True, eq=False)
class _Operation:
    """The tensor at `result_index` among the results of `function`. Its `arguments` are (args, kwargs) templates."""

    function: Callable[..., Any]
    arguments: Any
    result_index: int
    input_keys: frozenset[StateKey]


@dataclass(frozen=True, eq=False)
class _SharedMapping:
    """A mapping argument. It has the contents `input_key`, if any, before the call, and `output_key` after it."""

    mapping_type: type[MutableMapping[Any, Any]]
    input_key: StateKey | None
    output_key: StateKey


def _find_input_keys(template: Any) -> frozenset[StateKey]:
    keys: set[StateKey] = set()
    for leaf in tree_leaves(template):
        if isinstance(leaf, StateKey):
            keys.add(leaf)
        elif isinstance(leaf, _Operation):
            keys |= leaf.input_keys
        elif isinstance(leaf, _SharedMapping) and leaf.input_key:
            keys.add(leaf.input_key)
    return frozenset(keys)


def _evaluate_template(template: Any, state: State, results: dict[_Operation | _SharedMapping, Any]) -> Any:
    """Replace the references in `template` by their values in `state`. `results` caches the computed ones."""

    def evaluate_leaf(leaf: Any) -> Any:
        if isinstance(leaf, StateKey):
            return state[leaf]
        if isinstance(leaf, _Operation) and leaf not in results:
            args, kwargs = _evaluate_template(leaf.arguments, state, results)
            results[leaf] = tree_leaves(leaf.function(*args, **kwargs))[leaf.result_index]
        elif isinstance(leaf, _SharedMapping) and leaf not in results:
            results[leaf] = leaf.mapping_type()
            results[leaf].update(state[leaf.input_key] if leaf.input_key else {})
        return results[leaf] if isinstance(leaf, _Operation | _SharedMapping) else leaf

    return tree_map(evaluate_leaf, template)


@dataclass(frozen=True)
class LayerCall:
    """The call of one layer for one batch.

    Attributes:
        arguments: The template of (args, kwargs). It holds constants, such as masks, and references to the state.
        input_keys: The values that the call reads.
        output_keys: The values that it produces.
        released_keys: Those of both that nothing reads afterwards.
    """

    layer_index: int
    arguments: Any
    input_keys: frozenset[StateKey]
    output_keys: frozenset[StateKey]
    released_keys: frozenset[StateKey] = frozenset()

    def evaluate_hidden_states(self, state: State) -> Tensor:
        """Return the layer's first argument, given a `state` that includes `input_keys`."""
        hidden_states: Tensor = _evaluate_template(self.arguments[0][0], state, {})
        return hidden_states

    def __call__(self, layer: nn.Module, state: State) -> State:
        """Run `layer` on a `state` that includes `input_keys`, and return its outputs. `state` is not modified."""
        results: dict[_Operation | _SharedMapping, Any] = {}
        args, kwargs = _evaluate_template(self.arguments, state, results)
        with use_fused_attention(args[0].device):
            output = layer(*args, **kwargs)
        values = [output] if isinstance(output, Tensor) else output
        outputs = {StateKey(self.layer_index, index): value for index, value in enumerate(values)}
        return outputs | {
            leaf.output_key: dict(value) for leaf, value in results.items() if isinstance(leaf, _SharedMapping)
        }

    def advance_state(self, layer: nn.Module, state: State) -> None:
        """Run `layer`, add its outputs to `state`, and remove `released_keys` from it."""
        state |= self(layer, state)
        for key in self.released_keys:
            state.pop(key, None)


def collect_input_keys(calls: Iterable[LayerCall]) -> set[StateKey]:
    """Return the values that any of `calls` reads."""
    return {key for call in calls for key in call.input_keys}


class _Placeholder(Tensor):
    """A tensor that depends on a layer's output. Its values are meaningless, and operations on it are recorded."""

    tracer: "LayerTracer"
    reference: StateKey | _Operation

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in VALUE_READERS:
            raise NotImplementedError("its control flow depends on the values that a layer returns")
        arguments = (args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            result = function(*args, **arguments[1])
            leaves, structure = tree_flatten(result)
            if not any(isinstance(leaf, Tensor) for leaf in leaves):
                return result
            tracer = next(leaf.tracer for leaf in tree_leaves(arguments) if isinstance(leaf, cls))
            template = tracer.create_template(arguments)
            input_keys = _find_input_keys(template)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    leaves[index] = tracer.create_placeholder(leaf, _Operation(function, template, index, input_keys))
            return tree_unflatten(leaves, structure)


class LayerTracer:
    """Records the calls of one forward pass, in which the tensors that depend on the embedding require gradients.

    Args:
        output_count: The length of the tuple that a layer returns, or None if it returns a tensor.

    Attributes:
        inputs: The values that precede the layers.
        calls: The calls so far, without `released_keys`.
    """

    def __init__(self, output_count: int | None) -> None:
        self.output_count = output_count
        self.inputs: State = {}
        self.calls: list[LayerCall] = []
        self._input_keys: dict[int, StateKey] = {}  # by the id of the tensor, which `inputs` keeps alive
        self._mappings: dict[int, tuple[object, StateKey]] = {}  # by id: the mapping, and its latest contents

    def create_placeholder(self, tensor: Tensor, reference: StateKey | _Operation) -> Tensor:
        """Return an alias of `tensor` that stands for `reference`."""
        with torch._C.DisableTorchFunctionSubclass():
            placeholder = tensor.detach().as_subclass(_Placeholder)
        placeholder.tracer = self
        placeholder.reference = reference
        return placeholder

    def _add_input(self, tensor: Tensor) -> StateKey:
        key = self._input_keys.setdefault(id(tensor), StateKey(INPUT_LAYER_INDEX, len(self.inputs)))
        self.inputs[key] = tensor
        return key

    def create_template(self, arguments: Any) -> Any:
        """Replace each tensor in the nested `arguments` that is not a constant by a reference to the state."""

        def convert_leaf(leaf: Any) -> Any:
            if isinstance(leaf, _Placeholder):
                return leaf.reference
            if isinstance(leaf, nn.Parameter):
                return leaf.detach()  # stays on the device if the parameter is offloaded
            is_input = isinstance(leaf, Tensor) and (leaf.requires_grad or id(leaf) in self._input_keys)
            return self._add_input(leaf) if is_input else leaf

        return tree_map(convert_leaf, arguments)

    def find_dependencies(self, tensor: Tensor) -> list[StateKey]:
        """Return the layer outputs that `tensor` was computed from, in order of layer."""
        keys = [key for key in _find_input_keys(self.create_template(tensor)) if key not in self.inputs]
        return sorted(keys, key=lambda key: key.layer_index)

    def record_call(self, layer_index: int, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Record a call of layer `layer_index`, and return placeholders in the form of its return value."""
        mappings: list[_SharedMapping] = []

        def convert_mapping(argument: Any) -> Any:
            if not isinstance(argument, MutableMapping) or len(argument):
                return argument
            _, input_key = self._mappings.get(id(argument), (None, None))
            mappings.append(_SharedMapping(type(argument), input_key, StateKey(layer_index, -1 - len(mappings))))
            self._mappings[id(argument)] = (argument, mappings[-1].output_key)
            return mappings[-1]

        if not isinstance(hidden_states, _Placeholder):
            self._add_input(hidden_states)
        args = (hidden_states, *map(convert_mapping, args))
        template = self.create_template((args, {name: convert_mapping(value) for name, value in kwargs.items()}))
        hidden_key, *extra_keys = (StateKey(layer_index, index) for index in range(self.output_count or 1))
        output_keys = frozenset([hidden_key, *extra_keys, *(mapping.output_key for mapping in mappings)])
        self.calls.append(LayerCall(layer_index, template, _find_input_keys(template), output_keys))
        placeholder = self.create_placeholder(hidden_states, hidden_key)
        return placeholder if self.output_count is None else (placeholder, *extra_keys)


def assign_released_keys(calls: Sequence[LayerCall], final_keys: Collection[StateKey]) -> list[LayerCall]:
    """Return `calls` with their `released_keys`, given the `final_keys` that are read after the last call."""
    live_keys = set(final_keys)
    reversed_calls = []
    for call in reversed(calls):
        reversed_calls.append(replace(call, released_keys=(call.input_keys | call.output_keys) - live_keys))
        live_keys |= call.input_keys
    return reversed_calls[::-1]
