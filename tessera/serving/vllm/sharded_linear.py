"""One tensor-parallel rank's shard of an encoded module, computed with `CodedLinear` or `CodedExperts`.

If a shard boundary falls inside a cell, the rank holds the whole cell. The inputs that belong to other ranks are padded
with zeros, and the outputs that belong to other ranks are dropped.
"""

from collections.abc import Sequence
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tessera.checkpoint.decode import compute_priced_bytes, load_quantized_weight
from tessera.checkpoint.ranks import align_region
from tessera.checkpoint.reader import Checkpoint
from tessera.kernels.linear import CodedExperts, CodedLinear, CodedModule, Mode
from tessera.kernels.weights import QuantizedWeight, dequantize_weight
from tessera.serving.vllm.tracing import WeightSlice

# A custom op cannot take a module as an argument, so it takes a handle into this registry.
_SHARDS_BY_HANDLE: WeakValueDictionary[int, "ShardedLinear"] = WeakValueDictionary()
_HANDLE_COUNTER = count()


def _align_slice(checkpoint: Checkpoint, weight_slice: WeightSlice) -> tuple[range, range]:
    """Return the rows and columns of `weight_slice`, widened to boundaries at which its unit can be cut."""
    return align_region(checkpoint.manifest, weight_slice.unit_name, weight_slice.rows, weight_slice.columns)


def _load_aligned_weight(checkpoint: Checkpoint, weight_slice: WeightSlice) -> QuantizedWeight:
    return load_quantized_weight(checkpoint, weight_slice.unit_name, *_align_slice(checkpoint, weight_slice))


def dequantize_slice(checkpoint: Checkpoint, weight_slice: WeightSlice) -> Tensor:
    """Return the dequantized weights of `weight_slice` in `checkpoint`, as [len(rows), len(columns)]."""
    aligned_rows, aligned_columns = _align_slice(checkpoint, weight_slice)
    first_row = weight_slice.rows.start - aligned_rows.start
    first_column = weight_slice.columns.start - aligned_columns.start
    weight = dequantize_weight(_load_aligned_weight(checkpoint, weight_slice))
    return weight[first_row:, first_column:][: len(weight_slice.rows), : len(weight_slice.columns)]


class ShardedLinear(nn.Module):
    """This rank's shard of one encoded matmul.

    Args:
        checkpoint: The checkpoint that holds the units.
        slices_by_expert: Each expert's slices in row order, from units of one group. A dense module is one expert.
        is_routed: Whether the module is a projection of routed experts.
        mode: `streamed` or `resident`.
        device: The device that holds the weights.

    Attributes:
        coded_module: The matmul over the aligned slices.
        priced_bytes: The memory that the accountant predicts for `coded_module`.
        expert_count: The number of this rank's experts.
        row_count: The number of outputs that belong to this rank.
        output_ranges: The positions of those outputs among the outputs of `coded_module`.
        input_padding: The number of zero columns to add before and after the input.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        slices_by_expert: Sequence[Sequence[WeightSlice]],
        is_routed: bool,
        mode: Mode,
        device: torch.device,
    ) -> None:
        super().__init__()
        weights = [
            [_load_aligned_weight(checkpoint, weight_slice) for weight_slice in expert_slices]
            for expert_slices in slices_by_expert
        ]
        self.coded_module = CodedExperts(weights, mode, device) if is_routed else CodedLinear(weights[0], mode, device)
        self.priced_bytes = compute_priced_bytes(weights, mode)
        self.expert_count = len(slices_by_expert)
        self.row_count = sum(len(weight_slice.rows) for weight_slice in slices_by_expert[0])

        self.output_ranges: list[slice] = []
        row_offset = 0
        for weight_slice in slices_by_expert[0]:
            aligned_rows, aligned_columns = _align_slice(checkpoint, weight_slice)
            first_row = row_offset + weight_slice.rows.start - aligned_rows.start
            self.output_ranges.append(slice(first_row, first_row + len(weight_slice.rows)))
            columns = weight_slice.columns  # the same in every slice, since the slices share one input
            self.input_padding = (columns.start - aligned_columns.start, aligned_columns.stop - columns.stop)
            row_offset += len(aligned_rows)

        # A Python int would be a constant of the compiled graph, and vLLM would then compile each layer separately.
        self.handle = torch.tensor(next(_HANDLE_COUNTER), device="cpu")
        _SHARDS_BY_HANDLE[int(self.handle)] = self

    @property
    def is_aligned(self) -> bool:
        """Whether the shard's boundaries are those of cells, so that `multiply` only calls `coded_module`."""
        return not any(self.input_padding) and self.coded_module.rows == self.row_count

    def multiply(self, x: Tensor, *expert_indices: Tensor) -> Tensor:
        """Compute `forward` eagerly: pad `x`, run the matmul, and drop the outputs of other ranks."""
        padded_x = pad(x, self.input_padding) if any(self.input_padding) else x
        y: Tensor = self.coded_module(padded_x, *expert_indices)
        if y.shape[-1] == self.row_count:
            return y
        return torch.cat([y[..., output_range] for output_range in self.output_ranges], -1)

    def forward(self, x: Tensor, *expert_indices: Tensor) -> Tensor:
        """Multiply `x` by this rank's weights.

        Args:
            x: [..., column_count], with this rank's columns.
            expert_indices: For routed experts only, one integer tensor [token_count, top_k].

        Returns:
            [..., row_count], or [token_count, top_k, row_count] for routed experts.
        """
        if torch.compiler.is_compiling() and not expert_indices:
            y: Tensor = multiply_shard(x, self.handle, self.row_count)
            return y
        return self.multiply(x, *expert_indices)


def get_shard(handle: Tensor) -> ShardedLinear:
    """Return the live `ShardedLinear` that has `handle`."""
    return _SHARDS_BY_HANDLE[int(handle)]


def list_coded_modules() -> list[CodedModule]:
    """Return the `coded_module` of every live `ShardedLinear` in this process."""
    return [shard.coded_module for shard in _SHARDS_BY_HANDLE.values()]


@torch.library.custom_op("tessera::part", mutates_args=())
def multiply_shard(x: Tensor, handle: Tensor, row_count: int) -> Tensor:
    """Run the dense `ShardedLinear` with this `handle` on `x`, as one op that torch.compile does not trace into."""
    return get_shard(handle).multiply(x).contiguous()


@multiply_shard.register_fake
def _allocate_shard_output(x: Tensor, handle: Tensor, row_count: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], row_count)
