"""Drift correction: encode groups in execution order, with each compensating for the error of those before it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from tessera.encoder.hessian import HessianFactors
from tessera.encoder.regression import NO_CORRECTION, Correction, fit_correction
from tessera.format.inventory import LAYER, Inventory
from tessera.models.grouped_experts import GroupedExperts
from tessera.models.layerwise import LayerwiseModel, StopForward
from tessera.models.precision import COMPUTE_DTYPES, cast_linear_weights, use_fast_matmul, use_mixed_precision
from tessera.models.state.graph import LayerCall, State, StateKey
from tessera.models.state.store import StateStore
from tessera.models.structure import get_weight_matrix

# For fitting a layer's residual update: the maximum relative error of the fit, and the least gain that counts.
MAX_FIT_ERROR = 1e-3
MIN_RESIDUAL_GAIN = 1e-3

# Takes a group's Hessian factors, runs the calibration text up to that group, and fits its correction.
type DriftCorrector = Callable[[HessianFactors], Correction]


class GroupEncoder(Protocol):
    """Encodes and stores groups for `encode_in_order`."""

    def encode(self, group: str, corrector: DriftCorrector | None) -> None:
        """Encode `group`, calling `corrector` if it needs drift correction. None means that it can have none."""

    def dequantize_groups(self, groups: Sequence[str]) -> Iterable[tuple[str, Tensor]]:
        """Yield the name and the [row_count, column_count] weights of each unit of the encoded `groups`."""


def _trace_layer(
    layer: nn.Module, call: LayerCall, state: State, recorded_paths: Iterable[str], stop_path: str | None
) -> tuple[dict[str, Tensor], Tensor]:
    """Run `layer` on `state`, up to but excluding the submodule at `stop_path` if one is given.

    Returns:
        The outputs of the submodules at `recorded_paths`, in execution order; and the input of `stop_path`, or else
        the layer's output. All are flattened to [token_count, width].
    """
    outputs: dict[str, Tensor] = {}
    result: list[Tensor] = []

    def record_output(path: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs[path] = output.flatten(0, -2).clone()

    def stop_forward(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        result.append(inputs[0])
        raise StopForward

    with ExitStack() as hooks, suppress(StopForward):
        for path in recorded_paths:
            hooks.enter_context(layer.get_submodule(path).register_forward_hook(partial(record_output, path)))
        if stop_path:
            hooks.enter_context(layer.get_submodule(stop_path).register_forward_pre_hook(stop_forward))
        result.append(call(layer, state)[StateKey(call.layer_index)])
    return outputs, result[0].flatten(0, -2)


def _find_experts(layer: nn.Module) -> dict[str, GroupedExperts]:
    return {path: module for path, module in layer.named_modules() if isinstance(module, GroupedExperts)}


def _find_residual_gains(
    layer: nn.Module, call: LayerCall, state: State, linear_paths: Sequence[str]
) -> tuple[list[str], dict[str, float]]:
    """Find the submodules of `layer` whose outputs are added directly to the residual stream.

    The layer's update to the hidden states is fitted by least squares to all outputs of the stream's width. With a
    post-norm the fit fails, and no gains are returned.

    Returns:
        `linear_paths` and the paths of experts modules, in execution order; and the gain of each that is added.
    """
    with use_fast_matmul():
        outputs, layer_output = _trace_layer(layer, call, state, [*linear_paths, *_find_experts(layer)], None)
    execution_order = list(outputs)
    update = (layer_output - call.evaluate_hidden_states(state).flatten(0, -2)).flatten().double()
    candidates = [path for path in execution_order if outputs[path].shape == layer_output.shape]
    if not candidates:
        return execution_order, {}

    terms = torch.stack([outputs[path].flatten() for path in candidates], 1).double()
    gains = torch.linalg.pinv((terms.T @ terms).cpu()).to(terms) @ (terms.T @ update)
    if (update - terms @ gains).norm() > MAX_FIT_ERROR * update.norm():
        return execution_order, {}
    pairs = zip(candidates, gains.tolist(), strict=True)
    return execution_order, {path: round(gain, 4) for path, gain in pairs if abs(gain) > MIN_RESIDUAL_GAIN}


class _LayerPair:
    """Two copies of one layer: `source_layer` is unchanged, and `encoded_layer` has the groups encoded so far.

    They share their routed experts, which are encoded after the last use of `source_layer`.

    Args:
        calls: The layer's call for each batch.
        source_stream: The layer's input for each batch, in the source model.
        drifted_stream: The same in the model whose earlier layers are encoded.
        token_count: The number of tokens in all batches, including padding.
    """

    def __init__(
        self,
        model: LayerwiseModel,
        layer_index: int,
        calls: Sequence[LayerCall],
        source_stream: StateStore,
        drifted_stream: StateStore,
        token_count: int,
    ) -> None:
        self.calls = calls
        self.token_count = token_count
        self.source_stream = source_stream
        self.drifted_stream = drifted_stream
        self.source_layer = model.load_layer(layer_index, group_experts=True)
        self.experts = _find_experts(self.source_layer)
        self.encoded_layer = copy.deepcopy(self.source_layer, {id(module): module for module in self.experts.values()})

    def fit_group_correction(
        self, member_paths: Sequence[str], gains: Mapping[str, float], hessian: HessianFactors
    ) -> Correction:
        """Regress the output error of the group at `member_paths` on its drifted input.

        If the group writes to the residual stream, its error includes the error that the stream already has.

        Args:
            gains: The gain of each submodule that writes to the residual stream, up to and including this group.
        """
        if len(hessian.token_weights) != self.token_count:
            return NO_CORRECTION  # the group is not applied once to each token, or some batches gave it no gradient
        weights = [get_weight_matrix(self.source_layer.get_submodule(path)) for path in member_paths]
        W = torch.cat(weights)
        first_path = member_paths[0]
        writes_residual = first_path in gains
        earlier_writers = [path for path in gains if path not in member_paths] if writes_residual else []
        regresses_input_error = not writes_residual and len(W) > W.shape[1]

        def iterate_samples() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            start = 0
            for batch_index, call in enumerate(self.calls):
                state = self.source_stream.load_state(batch_index, call.input_keys)
                drifted_state = self.drifted_stream.load_state(batch_index, call.input_keys)
                with use_mixed_precision(W.device):
                    outputs, x = _trace_layer(self.source_layer, call, state, earlier_writers, first_path)
                    drifted_outputs, drifted_x = _trace_layer(
                        self.encoded_layer, call, drifted_state, earlier_writers, first_path
                    )
                    error = x - drifted_x if regresses_input_error else (x - drifted_x) @ W.T
                if writes_residual:
                    hidden, drifted_hidden = map(call.evaluate_hidden_states, (state, drifted_state))
                    stream_error = (hidden - drifted_hidden).flatten(0, -2)
                    for path in earlier_writers:
                        stream_error.add_(outputs[path] - drifted_outputs[path], alpha=gains[path])
                    error = stream_error.div_(gains[first_path]).add_(error)
                yield hessian.token_weights[start : start + len(x)], error, drifted_x
                start += len(x)

        row_counts = [len(weight) for weight in weights]
        return fit_correction(iterate_samples(), hessian.G, row_counts, W.float() if regresses_input_error else None)

    def encode_groups(
        self,
        groups: Mapping[str, list[str]],
        unit_paths: Mapping[str, str],
        linear_paths: Sequence[str],
        encoder: GroupEncoder,
    ) -> None:
        """Encode the layer's `groups` in execution order, and replace both streams with the layer's outputs.

        Args:
            groups: The unit names of each group.
            unit_paths: Each unit's submodule path within the layer.
            linear_paths: The paths of all dense linear submodules, whether they are encoded or not.
        """
        first_call = self.calls[0]
        execution_order, gains = _find_residual_gains(
            self.source_layer, first_call, self.source_stream.load_state(0, first_call.input_keys), linear_paths
        )
        cast_linear_weights(self.source_layer)
        cast_linear_weights(self.encoded_layer)
        positions = {path: position for position, path in enumerate(execution_order)}

        groups_by_path = {unit_paths[members[0]]: group for group, members in groups.items()}

        encoded_weights = {path: get_weight_matrix(self.encoded_layer.get_submodule(path)) for path in linear_paths}
        for path, experts in self.experts.items():
            encoded_weights |= {f"{path}.{name}": weight for name, weight in experts.normalized.iterate_matrices()}

        def install_groups(encoded_groups: Sequence[str]) -> None:
            for name, weight in encoder.dequantize_groups(encoded_groups):
                encoded_weights[unit_paths[name]].copy_(weight)

        for path in filter(groups_by_path.__contains__, execution_order):
            group = groups_by_path.pop(path)
            member_paths = [unit_paths[name] for name in groups[group]]
            prefix_gains = {writer: gain for writer, gain in gains.items() if positions[writer] <= positions[path]}
            encoder.encode(group, partial(self.fit_group_correction, member_paths, prefix_gains))
            install_groups([group])
        with use_mixed_precision(self.source_stream.device):
            self.source_stream.apply_layer(self.source_layer, self.calls)

        # The remaining groups have no position in the execution order: they are experts, or were not called.
        for group in groups_by_path.values():
            encoder.encode(group, None)
        install_groups(list(groups_by_path.values()))
        with use_mixed_precision(self.source_stream.device):
            self.drifted_stream.apply_layer(self.encoded_layer, self.calls)


@torch.no_grad()
def encode_in_order(
    model: LayerwiseModel,
    inventory: Inventory,
    names: Sequence[str],
    batches: Sequence[Tensor],
    encoder: GroupEncoder,
    scratch_directory: Path,
) -> None:
    """Pass every group to `encoder` in execution order, with a drift corrector where one applies.

    Experts get none, since the two streams route tokens differently. Nor do the head and the embedding.

    Args:
        model: The source model.
        inventory: Its matrices.
        names: The matrices to encode.
        batches: int64 [sequence_count, length] tokens: the batches that the Hessians were collected on, in order.
        scratch_directory: Holds the activations that exceed the device's capacity.
    """
    dense_names = [name for name, matrix in inventory.matrices.items() if matrix.role == LAYER]
    dtype = COMPUTE_DTYPES[model.device.type]
    token_count = sum(tokens.numel() for tokens in batches)
    with (
        StateStore(scratch_directory / "source", model.device, dtype) as source_stream,
        StateStore(scratch_directory / "drifted", model.device, dtype) as drifted_stream,
    ):
        model.embed_batches(batches, drifted_stream)
        calls_by_layer = model.embed_batches(batches, source_stream)
        with model.offload_vocabulary_modules():
            for layer_index, calls in enumerate(calls_by_layer):
                unit_paths = model.select_layer_modules(layer_index, names)
                linear_paths = list(model.select_layer_modules(layer_index, dense_names).values())
                layer_pair = _LayerPair(model, layer_index, calls, source_stream, drifted_stream, token_count)
                layer_pair.encode_groups(inventory.partition_by_group(unit_paths), unit_paths, linear_paths, encoder)
                del layer_pair  # before the next pair is loaded

    vocabulary_names = (name for name in names if not inventory.matrices[name].is_in_layers)
    for group in inventory.partition_by_group(vocabulary_names):
        encoder.encode(group, None)
