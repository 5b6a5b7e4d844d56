"""Install a checkpoint's units in the vLLM layers into which vLLM would have loaded the source model's weights."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError
from tessera.format.accountant import ABSORBED_LAYER_NAME
from tessera.format.inventory import EMBEDDING, EXPERT, HEAD, group_by_launch
from tessera.kernels.linear import Mode
from tessera.serving.experts import ServedExperts
from tessera.serving.telemetry import LinearTelemetry
from tessera.serving.vllm import patches
from tessera.serving.vllm.experts.activations import build_activation
from tessera.serving.vllm.experts.method import EncodedExpertsMethod
from tessera.serving.vllm.methods import EncodedLinearMethod
from tessera.serving.vllm.sharded_linear import ShardedLinear, dequantize_slice
from tessera.serving.vllm.tracing import LoadTracer, WeightSlice, build_rearrangement_error


def _merge_slices(weight_slices: Iterable[WeightSlice]) -> list[WeightSlice]:
    """Merge the slices of each unit whose rows touch or overlap, and sort the results by their first parameter row.

    For example, vLLM loads a source's fused QKV tensor in three copies.
    """
    merged: list[WeightSlice] = []
    for current in sorted(weight_slices, key=lambda weight_slice: (weight_slice.unit_name, weight_slice.rows.start)):
        if merged and merged[-1].unit_name == current.unit_name and current.rows.start <= merged[-1].rows.stop:
            previous = merged.pop()
            rows = range(previous.rows.start, max(previous.rows.stop, current.rows.stop))
            merged.append(
                previous._replace(parameter_row=min(previous.parameter_row, current.parameter_row), rows=rows)
            )
        else:
            merged.append(current)
    return sorted(merged, key=lambda weight_slice: weight_slice.parameter_row)


def _find_output_order(weight_slices: Sequence[WeightSlice], merged_slices: Sequence[WeightSlice]) -> Tensor | None:
    """Locate each row of `weight_slices` in the concatenation of `merged_slices`. None means the same order."""
    output_ranges = []
    for weight_slice in weight_slices:
        offset = 0
        for merged in merged_slices:
            if merged.unit_name == weight_slice.unit_name and weight_slice.rows.start in merged.rows:
                start = offset + weight_slice.rows.start - merged.rows.start
                output_ranges.append(range(start, start + len(weight_slice.rows)))
            offset += len(merged.rows)
    if all(previous.stop == current.start for previous, current in pairwise(output_ranges)):
        return None
    return torch.tensor(list(chain(*output_ranges)))


class LayerReplacer:
    """Replaces the weights of a model's layers with encoded shards, at the positions that a tracer recorded.

    Args:
        checkpoint: The checkpoint that holds the units.
        tracer: The tracer of a completed `load_weights`. Its `weight_slices` are consumed.
        mode: `streamed` or `resident`.
        device: The device that holds the weights.

    Attributes:
        linears: The telemetry of each shard that has been built.
        dequantized_bytes: The size of each module that has been dequantized because vLLM reads its weight.
        has_unfilled_rows: Whether a linear layer has rows that the checkpoint does not fill, and that give zeros.
    """

    def __init__(self, checkpoint: Checkpoint, tracer: LoadTracer, mode: Mode, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.tracer = tracer
        self.mode = mode
        self.device = device
        self.matrices = checkpoint.manifest.matrices
        self.declared_name_by_unit = {
            unit_name: launch_name
            for launch_name, units_by_expert in group_by_launch(self.matrices).items()
            for unit_names in units_by_expert
            for unit_name in unit_names
        }
        self.linears: list[LinearTelemetry] = []
        self.dequantized_bytes: Counter[str] = Counter()
        self.has_unfilled_rows = False

    def replace_layers(self, model: nn.Module) -> None:
        """Install shards in the encoded layers of `model`, and fill its other weights.

        A unit is dequantized instead if vLLM may read the weight that it belongs to. That is so in latent attention,
        in a layer that also holds unencoded matrices, and in one that vLLM constructs without a quantization method.
        Recurrent mixers are an exception: some omit the method, but they always call their projections.

        Raises:
            CheckError: A weight is only partly filled, or vLLM loaded experts into a layer of an unsupported type.
        """
        layers: list[tuple[str, Any]] = list(model.named_modules())
        vocabulary_layers = [layer for _, layer in layers if isinstance(layer, VocabParallelEmbedding)]
        mixer_layers = {child for _, layer in layers if isinstance(layer, MambaBase) for child in layer.children()}
        for layer_name, layer in layers:
            if isinstance(getattr(layer, "quant_method", None), EncodedExpertsMethod):
                self._replace_experts(layer_name, layer)
            elif isinstance(layer, VocabParallelEmbedding):
                if layer.weight.untyped_storage() in self.tracer.weight_slices:
                    self._replace_vocabulary_layers([tied for tied in vocabulary_layers if tied.weight is layer.weight])
            elif isinstance(layer, LinearBase) and hasattr(layer, "weight"):
                is_called = layer.weight.is_meta or layer in mixer_layers
                is_absorbed = layer_name.endswith(ABSORBED_LAYER_NAME)
                if is_called and not is_absorbed and self._is_fully_encoded(layer.weight):
                    self._replace_linear(layer_name, layer)
                    patches.replace_with_empty_parameter(layer, "weight", self.device)
                elif layer.weight.is_meta:
                    self._restore_dense_linear(layer_name, layer)
        for parameter in model.parameters():
            self._dequantize_into(parameter.data, self.tracer.weight_slices.pop(parameter.untyped_storage(), []))
        for unconsumed_slice, *_ in self.tracer.weight_slices.values():
            raise build_rearrangement_error(unconsumed_slice.unit_name)

    def _is_fully_encoded(self, weight: Tensor) -> bool:
        storage = weight.untyped_storage()
        return storage in self.tracer.weight_slices and storage not in self.tracer.unencoded_storages

    def _build_shard(self, slices_by_expert: Sequence[Sequence[WeightSlice]], is_routed: bool = False) -> ShardedLinear:
        shard = ShardedLinear(self.checkpoint, slices_by_expert, is_routed, self.mode, self.device)
        declared_names = [self.declared_name_by_unit[weight_slice.unit_name] for weight_slice in slices_by_expert[0]]
        unique_names = list(dict.fromkeys(declared_names))
        self.linears.append(LinearTelemetry(unique_names, shard.coded_module, shard.priced_bytes))
        return shard

    def _consume_slices(self, layer_name: str, weight: Tensor) -> list[WeightSlice]:
        """Return the slices of `weight`, sorted by parameter row. They must cover its first rows, without gaps."""
        weight_slices = set(self.tracer.weight_slices.pop(weight.untyped_storage(), []))
        sorted_slices = sorted(weight_slices, key=lambda weight_slice: weight_slice.parameter_row)
        row_count = 0
        for weight_slice in sorted_slices:
            if weight_slice.parameter_row != row_count or len(weight_slice.columns) != weight.shape[-1]:
                raise CheckError(
                    f"The checkpoint's units do not fill row {row_count} of {layer_name}. "
                    f'Set {weight_slice.unit_name} to "keep" in a plan.'
                )
            row_count += len(weight_slice.rows)
        return sorted_slices

    def _replace_linear(self, layer_name: str, layer: Any) -> None:
        """Install one shard in `layer` for each run of slices whose units are in one group.

        Rows after the last slice give zeros. vLLM pads some weights, and does not use the keys and values of a layer
        that shares another's.
        """
        weight_slices = self._consume_slices(layer_name, layer.weight)
        merged_slices = _merge_slices(weight_slices)
        groups = groupby(merged_slices, lambda weight_slice: self.matrices[weight_slice.unit_name].group)
        shards = [self._build_shard([list(group_slices)]) for _, group_slices in groups]
        output_order = _find_output_order(weight_slices, merged_slices)
        if output_order is not None:
            output_order = output_order.to(self.device)
        padding_row_count = len(layer.weight) - sum(len(weight_slice.rows) for weight_slice in weight_slices)
        self.has_unfilled_rows |= padding_row_count > 0 and isinstance(layer, LinearBase)
        patches.install_encoded_linear(layer, EncodedLinearMethod(), shards, output_order, padding_row_count)

    def _dequantize_into(self, weight: Tensor, weight_slices: Iterable[WeightSlice]) -> None:
        for weight_slice in weight_slices:
            if self.matrices[weight_slice.unit_name].role == EXPERT:  # dequantized experts would not fit in memory
                raise CheckError(
                    f'vLLM does not run {weight_slice.unit_name} as a routed expert. Set it to "keep" in a plan.'
                )
            rows = weight.view(-1, len(weight_slice.columns))[weight_slice.parameter_row :][: len(weight_slice.rows)]
            rows.copy_(dequantize_slice(self.checkpoint, weight_slice))
            self.dequantized_bytes[weight_slice.unit_name] += rows.nbytes

    def _restore_dense_linear(self, layer_name: str, layer: Any) -> None:
        """Allocate the `meta` weight of `layer`, and perform the copies that the tracer deferred."""
        if not self.tracer.is_filled(layer.weight):
            raise CheckError(f"The checkpoint does not fill {layer_name}.weight.")
        storage = layer.weight.untyped_storage()
        weight = torch.zeros_like(layer.weight.data, device=self.device)
        copies = self.tracer.deferred_copies[storage]
        self.has_unfilled_rows |= bool(copies) and sum(source.numel() for _, source in copies) < weight.numel()
        for destination, source in copies:
            weight.as_strided(destination.shape, destination.stride(), destination.storage_offset()).copy_(source)
        self._dequantize_into(weight, self.tracer.weight_slices.pop(storage, []))
        patches.restore_unquantized_linear(layer, weight)

    def _build_expert_projection(self, layer_name: str, layer: Any, parameter_name: str) -> ShardedLinear:
        weight = layer.get_parameter(parameter_name)
        expert_count, rows_per_expert, _ = weight.shape
        weight_slices = self._consume_slices(layer_name, weight)
        if sum(len(weight_slice.rows) for weight_slice in weight_slices) != expert_count * rows_per_expert:
            raise CheckError(f"The checkpoint does not fill {layer_name}.{parameter_name}.")
        slices_by_expert = []
        for _, group in groupby(weight_slices, lambda weight_slice: weight_slice.parameter_row // rows_per_expert):
            expert_slices = list(group)
            slices_by_expert.append(_merge_slices(expert_slices))
            if _find_output_order(expert_slices, slices_by_expert[-1]) is not None:
                raise build_rearrangement_error(expert_slices[0].unit_name)
        patches.replace_with_empty_parameter(layer, parameter_name, self.device)
        return self._build_shard(slices_by_expert, is_routed=True)

    def _replace_experts(self, layer_name: str, layer: Any) -> None:
        gate_up_proj = self._build_expert_projection(layer_name, layer, "w13_weight")
        down_proj = self._build_expert_projection(layer_name, layer, "w2_weight")
        biases = (layer.w13_bias.data, layer.w2_bias.data) if layer.moe_config.has_bias else (None, None)
        patches.install_encoded_experts(layer, ServedExperts(gate_up_proj, down_proj, build_activation(layer), *biases))

    def _replace_vocabulary_layers(self, layers: Sequence[Any]) -> None:
        """Load the one weight that `layers` share: an embedding, a head, or both if they are tied.

        A head stays encoded, and an embedding is dequantized.
        """
        weight = layers[0].weight
        weight_slice = self.tracer.weight_slices[weight.untyped_storage()][0]
        role = self.matrices[weight_slice.unit_name].role
        if role != HEAD:
            weight.data[: len(weight_slice.rows)] = dequantize_slice(self.checkpoint, weight_slice)
        if role == EMBEDDING:
            del self.tracer.weight_slices[weight.untyped_storage()]
        else:
            head = next((layer for layer in layers if isinstance(layer, ParallelLMHead)), layers[0])
            self._replace_linear(weight_slice.unit_name, head)
        if role == HEAD:
            patches.release_head_weight(weight)
