"""Run a source model one layer at a time, so that peak memory is that of one layer and one batch.

The model's own forward pass computes everything outside the decoder layers, which are replaced by stubs. One stub
traces each layer's arguments. Another injects the layers' outputs, from which the model computes the logits.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from tessera.errors import InputError, summarize_error
from tessera.format.inventory import Matrix
from tessera.models.experts import UnrolledExperts, is_stacked_experts, normalize_experts
from tessera.models.grouped_experts import GroupedExperts
from tessera.models.loading import build_missing_tensor_error, compute_logits, disable_progress_bar
from tessera.models.placement import build_meta_model, find_decoder_layers, map_tensor_origins
from tessera.models.precision import COMPUTE_DTYPES
from tessera.models.source import SourceModel
from tessera.models.state.graph import LayerCall, LayerTracer, State, StateKey, assign_released_keys, collect_input_keys
from tessera.models.state.store import StateStore
from tessera.models.structure import find_matrices
from tessera.models.weights import read_tensor, validate_finite_weights

PROBE_SHAPE = (2, 9)  # sequences and tokens. No axis of the hidden states is likely to be mistaken for them


class StopForward(Exception):
    """Raised from a hook or a stub to end a forward pass early."""


class _CallOnlyModule(nn.Module):
    """Forwards calls to `module` and rejects attribute access, as an encoded module has no weight to read."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__()
        vars(self).update(module_name=name, wrapped_forward=module.forward, was_called=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = True
        return self.wrapped_forward(*args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        raise AttributeError(f"the model reads the {attribute} of {self.module_name} instead of calling it")


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace the parameter or buffer of `model` that has the qualified name `name`."""
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, tensor)


def _find_batch_axis(hidden_states: Tensor) -> int:
    """Return the axis of the sequences in the `hidden_states` of the probe tokens. That of the tokens follows it."""
    for axis in range(hidden_states.ndim):
        if hidden_states.shape[axis : axis + 2] == PROBE_SHAPE:
            return axis
    raise NotImplementedError(f"its hidden states for {PROBE_SHAPE} tokens have the shape {tuple(hidden_states.shape)}")


def _require_gradient(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    """A forward hook that starts an autograd graph. It returns a copy, because a leaf tensor rejects `*=`."""
    return output if output.requires_grad else output.requires_grad_().clone()


class LayerwiseModel:
    """A source model whose decoder layers are loaded on demand, in float32, which fits any source's activations.

    Args:
        source: The model's files.
        device: The device of the loaded weights.

    Attributes:
        model: The Transformers model. Its decoder layers stay on the meta device; all other weights are loaded.
        layer_names: The module name of each decoder layer, in order.
        final_keys: The layer outputs that the logits are computed from. In most models, only the last hidden states.

    Raises:
        InputError: A weight is missing or not finite, or the model does not call each layer once, in order.
    """

    def __init__(self, source: SourceModel, device: torch.device) -> None:
        validate_finite_weights(source, device)
        self.source = source
        self.device = device
        self.model = build_meta_model(source.directory)
        self.layer_names = list(find_decoder_layers(self.model))
        self._origins = map_tensor_origins(self.model, source.specs)
        for name, buffer in list(self.model.named_buffers()):
            _set_tensor(self.model, name, buffer.to(device))
        layer_prefixes = tuple(f"{name}." for name in self.layer_names)
        self._load_weights(lambda name: not name.startswith(layer_prefixes))

        with self.refuse_on_error():
            for names in self.model.all_tied_weights_keys.items():
                if sum(bool(self.select_layer_modules(i, names)) for i in range(len(self.layer_names))) > 1:
                    raise NotImplementedError(f"its layers share weights, such as {names[0]}")
            weight_versions = self._get_layer_weight_versions()
            self._output_count = self._count_layer_outputs()
            tracer = LayerTracer(self._output_count)
            logits = self._trace_forward(self.create_probe_tokens(), tracer.record_call)
            if [call.layer_index for call in tracer.calls] != list(range(len(self.layer_names))):
                raise NotImplementedError("it does not call each of its layers once, in order")
            if self._get_layer_weight_versions() != weight_versions:
                raise NotImplementedError("its forward pass modifies the weights of its layers")
            self.final_keys = tracer.find_dependencies(logits)
            self._batch_axis = _find_batch_axis(tracer.calls[0].evaluate_hidden_states(tracer.inputs))

    @contextmanager
    def refuse_on_error(self, action: str = "run the layers of") -> Iterator[None]:
        """Convert an exception from the model's code within the context to an InputError with `action` and its type."""
        try:
            yield
        except (InputError, MemoryError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model's code may raise any exception
            raise InputError(
                f"Tessera cannot {action} this {self.model.config.model_type} model ({summarize_error(error)}). "
                "Give another model."
            ) from error

    def create_probe_tokens(self) -> Tensor:
        """Return int64 tokens of PROBE_SHAPE. The sequences have only their first token in common."""
        tokens = torch.arange(1, math.prod(PROBE_SHAPE) + 1, device=self.device).view(PROBE_SHAPE)
        tokens[:, 0] = tokens[0, -1] + tokens.numel()
        return tokens

    def _get_layer_weight_versions(self) -> list[int]:
        """Return the number of in-place updates of each parameter of the decoder layers."""
        return [parameter._version for parameter in self.model.parameters() if parameter.is_meta]

    def _count_layer_outputs(self) -> int | None:
        """Return the length of the tuple that the first layer returns, or None if it returns a tensor."""
        outputs = []

        def run_first_layer(layer_index: int, /, *args: Any, **kwargs: Any) -> None:
            outputs.append(self.load_layer(layer_index)(*args, **kwargs))
            raise StopForward

        with self.replace_layer_forwards(run_first_layer), suppress(StopForward):
            compute_logits(self.model, self.create_probe_tokens())
        return None if isinstance(outputs[0], Tensor) else len(outputs[0])

    def _load_weights(self, should_load: Callable[[str], bool]) -> None:
        """Load the parameters and buffers of `model` whose names satisfy `should_load`."""
        tensor_names = [
            origin.tensor_name for name, origins in self._origins.items() if should_load(name) for origin in origins
        ]
        rules: Any = get_model_conversion_mapping(self.model)
        load_config = LoadStateDictConfig(device_map={"": self.device}, dtype=torch.float32, weight_mapping=rules)
        with disable_progress_bar():
            tensors = {name: read_tensor(self.source, name, self.device) for name in tensor_names}
            convert_and_load_state_dict_in_model(self.model, tensors, load_config)
        self._tie_unloaded_parameters(should_load)
        self.model.requires_grad_(False)

    def _tie_unloaded_parameters(self, should_load: Callable[[str], bool]) -> None:
        """Bind each unloaded parameter to the one that it is tied to. A source may store either of the two."""
        ties = self.model.all_tied_weights_keys
        tied_names = ties | {original: alias for alias, original in ties.items()}
        for name, parameter in list(self.model.named_parameters(remove_duplicate=False)):
            if should_load(name) and parameter.is_meta:
                if name not in tied_names or (tied_parameter := self.model.get_parameter(tied_names[name])).is_meta:
                    raise build_missing_tensor_error(self.source.directory, name)
                _set_tensor(self.model, name, tied_parameter)

    def copy_meta_layer(self, layer_index: int, memo: dict[int, Any] | None = None) -> nn.Module:
        """Copy layer `layer_index` without weights. Copies with the same `memo` share what the originals share."""
        layer = copy.deepcopy(self.model.get_submodule(self.layer_names[layer_index]), memo)
        vars(layer).pop("forward", None)  # the stub of `replace_layer_forwards`
        return layer

    @cached_property
    def _matrices(self) -> Mapping[str, Matrix]:
        return find_matrices(self.model, self.source.specs).matrices

    def _load_experts(self, module_name: str, module: nn.Module, dtype: torch.dtype) -> None:
        """Load the stacked weights of `module` as `dtype`, one matrix at a time, if the source's layout allows it.

        Transformers would hold the separate tensors and their stack together, which takes twice the memory.
        """
        if f"{module_name}.0.down_proj" not in self._matrices:
            return
        for projection in normalize_experts(module).projections:
            weight = torch.empty_like(module.get_parameter(projection.name), dtype=dtype, device=self.device)
            setattr(module, projection.name, nn.Parameter(weight, requires_grad=False))
        for name, weight in normalize_experts(module).iterate_matrices():
            matrix = self._matrices[f"{module_name}.{name}"]
            weight.copy_(read_tensor(self.source, matrix.tensor, self.device, matrix))

    def load_layer_weights(self, layer_index: int, layer: nn.Module, expert_dtype: torch.dtype = torch.float32) -> None:
        """Load layer `layer_index` into `layer`, a result of `copy_meta_layer`, with its experts as `expert_dtype`."""
        layer_name = self.layer_names[layer_index]
        for name, module in layer.named_modules(prefix=layer_name):
            if is_stacked_experts(module):
                self._load_experts(name, module, expert_dtype)
        loaded_names = {name for name, parameter in layer.named_parameters(layer_name) if not parameter.is_meta}
        meta_layer = self.model.get_submodule(layer_name)
        self.model.set_submodule(layer_name, layer)
        try:
            self._load_weights(lambda name: name.startswith(f"{layer_name}.") and name not in loaded_names)
        finally:
            self.model.set_submodule(layer_name, meta_layer)

    def load_layer(self, layer_index: int, group_experts: bool = False) -> nn.Module:
        """Load a new copy of layer `layer_index`, with its experts unrolled. The caller holds the only reference.

        Args:
            group_experts: Load them as GroupedExperts in the device's compute dtype, which hooks cannot observe.
        """
        layer = self.copy_meta_layer(layer_index)
        expert_dtype = COMPUTE_DTYPES[self.device.type] if group_experts else torch.float32
        experts_type = GroupedExperts if group_experts else UnrolledExperts
        self.load_layer_weights(layer_index, layer, expert_dtype)
        for relative_name, module in list(layer.named_modules()):
            if is_stacked_experts(module):
                layer.set_submodule(relative_name, experts_type(module))
        return layer

    @contextmanager
    def offload_vocabulary_modules(self) -> Iterator[None]:
        """Keep the parameters outside the decoder layers on the CPU within the context.

        In a large model, the embedding and the head take more memory than two layers.
        """
        parameters = [parameter for parameter in self.model.parameters() if not parameter.is_meta]
        try:
            for parameter in parameters:
                parameter.data = parameter.data.cpu()
            yield
        finally:
            for parameter in parameters:
                parameter.data = parameter.data.to(self.device)

    def select_layer_modules(self, layer_index: int, module_names: Sequence[str]) -> dict[str, str]:
        """Map each of `module_names` that belongs to layer `layer_index` to its name relative to that layer."""
        prefix = f"{self.layer_names[layer_index]}."
        return {name: name.removeprefix(prefix) for name in module_names if name.startswith(prefix)}

    @torch.no_grad()
    def validate_replaceable(self, module_names: Sequence[str]) -> None:
        """Check that the model calls `module_names` and does nothing else with them, so that they can be encoded.

        Raises:
            InputError: A layer reads an attribute of one of these modules, such as its weight, or never calls one.
        """
        state, calls = self.trace_layers(self.create_probe_tokens())
        # Layers with the same relative module names are of one type, so none is run after the first of the last type.
        index_by_layer_type = {
            tuple(self.select_layer_modules(index, module_names).values()): index
            for index in reversed(range(len(calls)))
        }
        for layer_index in range(max(index_by_layer_type.values()) + 1):
            layer = self.load_layer(layer_index)
            proxies = {}
            for name, relative_name in self.select_layer_modules(layer_index, module_names).items():
                proxies[name] = _CallOnlyModule(name, layer.get_submodule(relative_name))
                layer.set_submodule(relative_name, proxies[name])
            try:
                calls[layer_index].advance_state(layer, state)
            except AttributeError as error:
                raise InputError(
                    f"An encoded {self.model.config.model_type} model could not be served: {error}. "
                    'Assign "keep" to such modules in a plan.'
                ) from error
            if unused_names := [name for name, proxy in proxies.items() if not proxy.was_called]:
                raise InputError(
                    f"This {self.model.config.model_type} model does not call {unused_names[0]} on text, so it cannot "
                    'be calibrated or evaluated. Assign "keep" to such modules in a plan.'
                )
            del layer, proxies  # free them before the next layer is loaded

    @contextmanager
    def replace_layer_forwards(self, forward: Callable[..., Any]) -> Iterator[None]:
        """Within the context, calling a decoder layer calls `forward` with the layer's index and its arguments."""
        layers = [self.model.get_submodule(name) for name in self.layer_names]
        for layer_index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(forward, layer_index)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _trace_forward(self, tokens: Tensor, stub: Callable[..., Any]) -> Tensor:
        """Compute logits with `stub` for each layer, such that what depends on the embedding requires a gradient."""
        embedding = self.model.get_input_embeddings()
        with self.replace_layer_forwards(stub), embedding.register_forward_hook(_require_gradient):
            return compute_logits(self.model, tokens)

    def trace_layers(self, tokens: Tensor) -> tuple[State, list[LayerCall]]:
        """Embed int64 [batch_size, length] `tokens`, and record the calls of the decoder layers without running them.

        Returns:
            The state before the first layer, differentiable up to the embedding's output, and each layer's call.
        """
        tracer = LayerTracer(self._output_count)

        def record_call(layer_index: int, /, *args: Any, **kwargs: Any) -> Any:
            output = tracer.record_call(layer_index, *args, **kwargs)
            if layer_index == len(self.layer_names) - 1:
                raise StopForward
            return output

        with suppress(StopForward):
            self._trace_forward(tokens, record_call)
        input_keys = collect_input_keys(tracer.calls)
        inputs = {key: value for key, value in tracer.inputs.items() if key in input_keys}
        return inputs, assign_released_keys(tracer.calls, self.final_keys)

    def pack_final_state(self, state: State) -> Tensor:
        """Concatenate the `final_keys` of `state` into the final hidden states, [batch_size, length, ..., width]."""
        tensors = [state[key].movedim((self._batch_axis, self._batch_axis + 1), (0, 1)) for key in self.final_keys]
        return torch.cat(tensors, -1) if len(tensors) > 1 else tensors[0]

    def unpack_final_state(self, hidden_states: Tensor) -> State:
        """Invert `pack_final_state`."""
        tensor = hidden_states.movedim((0, 1), (self._batch_axis, self._batch_axis + 1))
        return dict(zip(self.final_keys, tensor.chunk(len(self.final_keys), -1), strict=True))

    def compute_logits(self, tokens: Tensor, hidden_states: Tensor) -> Tensor:
        """Apply the modules that follow the decoder layers, and return [batch_size, length, vocabulary_size] logits.

        Args:
            tokens: int64 [batch_size, length].
            hidden_states: Their final hidden states, as from `pack_final_state`.
        """
        state = self.unpack_final_state(hidden_states)

        def return_output(layer_index: int, /, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
            output = state.get(StateKey(layer_index), hidden_states)
            return output if self._output_count is None else (output, *[None] * (self._output_count - 1))

        with self.replace_layer_forwards(return_output):
            return compute_logits(self.model, tokens)

    def embed_batches(self, batches: Sequence[Tensor], store: StateStore) -> list[list[LayerCall]]:
        """Compute the state before the first layer for each batch.

        Args:
            batches: int64 [batch_size, length] tokens each.
            store: Receives the states, keyed by batch index.

        Returns:
            The calls, indexed by layer and then by batch.
        """
        calls_by_batch = []
        for batch_index, tokens in enumerate(batches):
            state, calls = self.trace_layers(tokens)
            store.save_state(batch_index, state)
            calls_by_batch.append(calls)
        return [list(layer_calls) for layer_calls in zip(*calls_by_batch, strict=True)]

    def load_final_hidden_states(self, store: StateStore, batch_index: int) -> Tensor:
        """Return the float32 final hidden states of `batch_index`, after all layers have been applied to `store`."""
        return self.pack_final_state(store.load_state(batch_index, self.final_keys))

    @torch.no_grad()
    def compute_final_hidden_states(
        self, batches: Sequence[Tensor], scratch_directory: Path, visit_layer: Callable[[int, nn.Module], object]
    ) -> Iterator[Tensor]:
        """Run all layers, and yield each batch's final hidden states, as from `pack_final_state`.

        Args:
            batches: int64 [batch_size, length] tokens each.
            scratch_directory: For the activations that do not fit on the device. It is deleted afterwards.
            visit_layer: Called with each layer's index and module before it runs. It may hook or modify the module.
        """
        with StateStore(scratch_directory, self.device) as store:
            for layer_index, calls in enumerate(self.embed_batches(batches, store)):
                layer = self.load_layer(layer_index)
                visit_layer(layer_index, layer)
                store.apply_layer(layer, calls)
                del layer  # free it before the next layer is loaded
            yield from (self.load_final_hidden_states(store, batch_index) for batch_index in range(len(batches)))
