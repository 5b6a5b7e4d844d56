"""Collect each group's Hessian factors, by backpropagating through the source model a few layers at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from tessera.encoder.expert_statistics import ExpertRecorder
from tessera.encoder.gradient_free import accumulate_without_gradients
from tessera.encoder.hessian import HessianAccumulator, HessianFactors
from tessera.errors import InputError
from tessera.format.inventory import EMBEDDING, EXPERT, TIED, Inventory
from tessera.models.activation_store import ActivationStore
from tessera.models.devices import get_memory_bytes
from tessera.models.grouped_experts import GroupedExperts
from tessera.models.layerwise import LayerwiseModel
from tessera.models.precision import (
    COMPUTE_DTYPES,
    DeterministicAttention,
    cast_linear_weights,
    use_fast_matmul,
    use_mixed_precision,
)
from tessera.models.sampling.sampler import sample_categorical
from tessera.models.state.gradients import backpropagate_state, detach_state
from tessera.models.state.graph import LayerCall, State, collect_input_keys
from tessera.models.state.store import StateStore

# By device type, the limit on the weights, accumulators and recorded activations of a segment of several layers.
SEGMENT_BYTES = {"cpu": 0, "cuda": 11 * 2**30}
EXPERT_MEMORY_FRACTION = 0.2  # of the device's memory, for the recorded activations of one layer that exceeds that
MAX_LOGIT_POSITIONS = 2048  # the token positions whose logits are in memory together

# Progress steps for one batch, in one layer or in the head.
FORWARD_STEPS = 1
BACKWARD_STEPS = 3


def sample_label_gradient(logits: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
    """Return the cross-entropy's gradient for labels sampled from `logits`, whose covariance is the true Fisher.

    Args:
        logits: [..., vocabulary_size].
        mask: [...]. The gradient is zero where it is False.
        generator: On the CPU.

    Returns:
        A tensor of the shape and dtype of `logits`.
    """
    gradient = logits.detach().softmax(-1, dtype=torch.float32)
    labels = sample_categorical(gradient.flatten(0, -2), generator).view(*mask.shape, 1)
    return gradient.scatter_(-1, labels, gradient.gather(-1, labels) - 1).mul_(mask[..., None]).to(logits.dtype)


def _register_gradient_hooks(
    members: Sequence[nn.Module], callback: Callable[[Tensor, list[Tensor]], None], hooks: ExitStack
) -> None:
    """Until `hooks` closes, pass `callback` the input and output gradients of `members` once backward has them all."""
    gradients: dict[int, Tensor] = {}

    def on_gradient(member_index: int, x: Tensor, gradient: Tensor) -> None:
        gradients[member_index] = gradient
        if len(gradients) == len(members):
            callback(x, [gradients.pop(index) for index in range(len(members))])

    def on_output(member_index: int, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            if not output.requires_grad:
                output = output.requires_grad_().clone()  # the model may apply `*=`, which a leaf tensor rejects
            output.register_hook(partial(on_gradient, member_index, inputs[0].detach()))
        return output

    for member_index, member in enumerate(members):
        hooks.enter_context(member.register_forward_hook(partial(on_output, member_index)))


class HessianCollector:
    """Estimates Hessian factors with activation checkpointing, holding one segment of layers in memory at a time.

    A forward pass saves each segment's input. The backward pass then recomputes each segment from that input.

    Args:
        model: The source model.
        inventory: Its matrices.
        names: The matrices to collect factors for.
        batches: int64 [sequence_count, length] tokens, each with a mask of the positions whose predictions count.
        stripe_cells: The maximum height of a diagonal block of G, in cells.

    Attributes:
        segments: The layer indices of each segment.
        expert_token_counts: For each experts module, the tokens routed to each expert. `collect_factors` fills it.
    """

    def __init__(
        self,
        model: LayerwiseModel,
        inventory: Inventory,
        names: Sequence[str],
        batches: Sequence[tuple[Tensor, Tensor]],
        stripe_cells: int,
    ) -> None:
        self.model = model
        self.inventory = inventory
        self.dense_names = [name for name in names if inventory.matrices[name].role != EXPERT]
        self.expert_modules = list(inventory.partition_by_module(set(names).difference(self.dense_names)))
        self.batches = batches
        self.stripe_cells = stripe_cells
        self.token_count = sum(int(mask.sum()) for _, mask in batches)
        self.expert_token_counts: dict[str, list[int]] = {}
        self.dtype = COMPUTE_DTYPES[model.device.type]
        self.segments = self._split_into_segments()

    def _count_hidden_state_elements(self) -> int:
        hidden_size: int = self.model.model.config.get_text_config().hidden_size
        return hidden_size * sum(tokens.numel() for tokens, _ in self.batches)

    def _compute_layer_bytes(self, layer_index: int) -> int:
        """Return the memory for a layer's weights, its dense groups' accumulators and its experts' activations."""
        groups = self.inventory.partition_by_group(self.model.select_layer_modules(layer_index, self.dense_names))
        accumulators = [self._create_accumulator(members, torch.device("meta")) for members in groups.values()]
        accumulator_bytes = sum(accumulator.H.nbytes + accumulator.G.nbytes for accumulator in accumulators)
        parameters = self.model.model.get_submodule(self.model.layer_names[layer_index]).parameters()
        element_count = sum(parameter.numel() for parameter in parameters)
        expert_module_count = len(self.model.select_layer_modules(layer_index, self.expert_modules))
        element_count += 2 * expert_module_count * self._count_hidden_state_elements()
        return accumulator_bytes + self.dtype.itemsize * element_count

    def _split_into_segments(self) -> list[list[int]]:
        segments: list[list[int]] = []
        free_bytes = 0
        for layer_index in range(len(self.model.layer_names)):
            layer_bytes = self._compute_layer_bytes(layer_index)
            if not segments or layer_bytes > free_bytes:
                segments.append([])
                free_bytes = SEGMENT_BYTES[self.model.device.type]
            segments[-1].append(layer_index)
            free_bytes -= layer_bytes
        return segments

    @property
    def scratch_bytes(self) -> int:
        """A lower bound on the peak disk use of `collect_factors`: the inputs of all segments."""
        return len(self.segments) * self._count_hidden_state_elements() * torch.bfloat16.itemsize

    def _create_accumulator(self, members: Sequence[str], device: torch.device) -> HessianAccumulator:
        matrices = [self.inventory.matrices[name] for name in members]
        # The rows of a head or an embedding are nearly uncorrelated.
        stripe_cells = self.stripe_cells if matrices[0].is_in_layers else 1
        return HessianAccumulator([matrix.rows for matrix in matrices], matrices[0].columns, stripe_cells, device)

    def _compute_factors(self, group: str, accumulator: HessianAccumulator) -> tuple[str, HessianFactors]:
        hessian = accumulator.compute_factors(self.token_count)
        if not (hessian.H.trace().isfinite() and hessian.G.sum().isfinite()):
            raise InputError(
                f"The Hessian of {group} is not finite: the source model overflows float32 on the calibration "
                "text. Check that the source model gives finite logits."
            )
        return group, hessian

    def _pop_factors(self, accumulators: dict[str, HessianAccumulator]) -> Iterator[tuple[str, HessianFactors]]:
        """Remove each of `accumulators` and yield its factors, so that the caller can free them one by one."""
        while accumulators:
            yield self._compute_factors(*accumulators.popitem())

    def _pop_expert_factors(self, recorders: dict[str, ExpertRecorder]) -> Iterator[tuple[str, HessianFactors]]:
        """Remove each of `recorders`, which are by module name, and yield the factors of its experts' groups."""
        while recorders:
            module_name, recorder = recorders.popitem()
            token_counts = self.expert_token_counts[module_name] = []
            for expert_index, accumulators in enumerate(recorder.iterate_accumulators()):
                token_counts.append(accumulators.up.token_count)
                for projection, accumulator in zip(recorder.projection_names, accumulators, strict=True):
                    yield self._compute_factors(f"{module_name}.{expert_index}.{projection}", accumulator)

    def _load_layers(self, segment: Sequence[int]) -> list[nn.Module]:
        return [cast_linear_weights(self.model.load_layer(layer_index, group_experts=True)) for layer_index in segment]

    @torch.no_grad()
    def _run_forward(
        self,
        calls: Sequence[Sequence[LayerCall]],
        stream: StateStore,
        segment_inputs: StateStore,
        report_steps: Callable[[int], None],
    ) -> None:
        """Save each segment's inputs in `segment_inputs`, and leave the final state in `stream`."""
        for segment in self.segments:
            layers = self._load_layers(segment)
            for batch_index in range(len(self.batches)):
                batch_calls = [calls[layer_index][batch_index] for layer_index in segment]
                input_keys = collect_input_keys(batch_calls)
                segment_inputs.save_state((segment[0], batch_index), stream.load_state(batch_index, input_keys))
                with use_mixed_precision(self.model.device):
                    stream.advance_batch(batch_index, layers, batch_calls)
                report_steps(FORWARD_STEPS * len(segment))
            del layers  # before the next segment is loaded

    @torch.enable_grad()
    def _backpropagate_head(self, stream: StateStore, report_steps: Callable[[int], None]) -> None:
        """Replace the final state in `stream` with its gradient."""
        generator = torch.Generator().manual_seed(0)
        for batch_index, (tokens, mask) in enumerate(self.batches):
            gradients = []
            chunk_length = max(MAX_LOGIT_POSITIONS // len(tokens), 1)
            final_hidden = self.model.load_final_hidden_states(stream, batch_index)
            chunks = (tensor.split(chunk_length, 1) for tensor in (tokens, mask, final_hidden))
            for token_chunk, mask_chunk, hidden_chunk in zip(*chunks, strict=True):
                hidden = hidden_chunk.detach().requires_grad_()
                with use_mixed_precision(self.model.device):
                    logits = self.model.compute_logits(token_chunk, hidden)
                with use_fast_matmul():
                    logit_gradient = sample_label_gradient(logits, mask_chunk, generator)
                    gradients += torch.autograd.grad(logits, hidden, logit_gradient)
                del logits, logit_gradient
            stream.save_state(batch_index, self.model.unpack_final_state(torch.cat(gradients, 1)))
            report_steps(BACKWARD_STEPS)

    @torch.no_grad()
    def _backpropagate_batch(
        self, layers: Sequence[nn.Module], calls: Sequence[LayerCall], state: State, gradients: State
    ) -> None:
        """Backpropagate through a segment.

        Args:
            state: The segment's inputs. It is consumed.
            gradients: The gradients from later layers. Those of the segment's outputs are replaced by its inputs'.
        """
        device = self.model.device
        with use_mixed_precision(device):
            for layer, call in zip(layers[:-1], calls, strict=False):
                state |= call(layer, state)
        for layer, call in zip(reversed(layers), reversed(calls), strict=True):
            for key in call.output_keys:
                state.pop(key, None)
            inputs = detach_state(state, call.input_keys)
            with torch.enable_grad(), use_mixed_precision(device), DeterministicAttention():
                outputs = call(layer, inputs)
            with use_fast_matmul():
                backpropagate_state(outputs, inputs, gradients)

    def _accumulate_segment(
        self,
        segment: Sequence[int],
        calls: Sequence[Sequence[LayerCall]],
        stream: StateStore,
        segment_inputs: StateStore,
        expert_activations: ActivationStore,
        report_steps: Callable[[int], None],
    ) -> tuple[dict[str, HessianAccumulator], dict[str, ExpertRecorder]]:
        """Backpropagate the gradients in `stream` through `segment`.

        Returns:
            The accumulator of each dense group, and the recorder of each module of experts.
        """
        layers = self._load_layers(segment)
        calls_by_batch = list(zip(*(calls[layer_index] for layer_index in segment), strict=True))

        def iterate_inputs() -> Iterator[tuple[Sequence[LayerCall], State]]:
            for batch_index, batch_calls in enumerate(calls_by_batch):
                yield batch_calls, segment_inputs.load_state((segment[0], batch_index), collect_input_keys(batch_calls))

        accumulators = {}
        accumulators_by_module = {}
        recorders = {}
        with ExitStack() as hooks:
            for layer_index, layer in zip(segment, layers, strict=True):
                unit_paths = self.model.select_layer_modules(layer_index, self.dense_names)
                for group, members in self.inventory.partition_by_group(unit_paths).items():
                    accumulators[group] = self._create_accumulator(members, self.model.device)
                    modules = [layer.get_submodule(unit_paths[name]) for name in members]
                    _register_gradient_hooks(modules, accumulators[group].add_batch, hooks)
                    accumulators_by_module[modules[0]] = accumulators[group]
                for name, path in self.model.select_layer_modules(layer_index, self.expert_modules).items():
                    experts = cast(GroupedExperts, layer.get_submodule(path))
                    recorders[name] = ExpertRecorder(experts, expert_activations, self.stripe_cells)
            for batch_index, (batch_calls, state) in enumerate(iterate_inputs()):
                keys = {key for call in batch_calls for key in call.input_keys | call.output_keys}
                gradients = stream.load_state(batch_index, keys)
                self._backpropagate_batch(layers, batch_calls, state, gradients)
                stream.delete_state(batch_index, keys)
                stream.save_state(batch_index, gradients)
                report_steps(BACKWARD_STEPS * len(segment))
        accumulate_without_gradients(accumulators_by_module, layers, iterate_inputs())
        for batch_index, batch_calls in enumerate(calls_by_batch):
            segment_inputs.delete_state((segment[0], batch_index), collect_input_keys(batch_calls))
        return accumulators, recorders

    def _accumulate_embedding(self, accumulator: HessianAccumulator, stream: StateStore) -> None:
        """Backpropagate the gradients in `stream` from the layers' inputs to the embedding's output."""
        with ExitStack() as hooks, torch.enable_grad():
            _register_gradient_hooks([self.model.model.get_input_embeddings()], accumulator.add_embedding_batch, hooks)
            for batch_index, (tokens, _) in enumerate(self.batches):
                inputs, _ = self.model.trace_layers(tokens)
                gradients = stream.load_state(batch_index, inputs)
                torch.autograd.backward([inputs[key] for key in gradients], list(gradients.values()))

    def collect_factors(
        self, scratch_directory: Path, report_progress: Callable[[float], None]
    ) -> Iterator[tuple[str, HessianFactors]]:
        """Yield each group's name and factors: the layers from last to first, and then the head and the embedding.

        Args:
            scratch_directory: Holds activations meanwhile; see `scratch_bytes`.
            report_progress: Takes each newly completed fraction of the work.

        Raises:
            InputError: A group's factors are not finite.
        """
        model = self.model
        matrices = self.inventory.matrices
        vocabulary_accumulators = {
            name: self._create_accumulator([name], model.device)
            for name in self.dense_names
            if not matrices[name].is_in_layers
        }
        # A tied matrix is in both lists.
        head_names = [name for name in vocabulary_accumulators if matrices[name].role != EMBEDDING]
        embedding_names = [name for name in vocabulary_accumulators if matrices[name].role in (EMBEDDING, TIED)]
        steps_per_batch = (FORWARD_STEPS + BACKWARD_STEPS) * len(model.layer_names) + BACKWARD_STEPS

        capacity = max(SEGMENT_BYTES[model.device.type], int(EXPERT_MEMORY_FRACTION * get_memory_bytes(model.device)))

        def report_steps(step_count: int) -> None:
            report_progress(step_count / (len(self.batches) * steps_per_batch))

        with (
            StateStore(scratch_directory / "stream", model.device, self.dtype) as stream,
            StateStore(scratch_directory / "inputs", model.device, torch.bfloat16, capacity_bytes=0) as segment_inputs,
            ActivationStore(scratch_directory / "experts", model.device, capacity_bytes=capacity) as expert_activations,
        ):
            calls = model.embed_batches([tokens for tokens, _ in self.batches], stream)
            with model.offload_vocabulary_modules():
                self._run_forward(calls, stream, segment_inputs, report_steps)

            with ExitStack() as hooks:
                for name in head_names:
                    _register_gradient_hooks(
                        [model.model.get_submodule(name)], vocabulary_accumulators[name].add_batch, hooks
                    )
                self._backpropagate_head(stream, report_steps)

            with model.offload_vocabulary_modules():
                for segment in reversed(self.segments):
                    accumulators, recorders = self._accumulate_segment(
                        segment, calls, stream, segment_inputs, expert_activations, report_steps
                    )
                    yield from self._pop_factors(accumulators)
                    yield from self._pop_expert_factors(recorders)

            for name in embedding_names:
                self._accumulate_embedding(vocabulary_accumulators[name], stream)
            yield from self._pop_factors(vocabulary_accumulators)
