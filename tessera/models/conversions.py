"""Trace each element of a parameter back to the source files, through Transformers' weight conversions.

Transformers stacks, concatenates, splits, transposes and deinterleaves tensors as it loads them. Here the same
operations are applied to shapes and index functions, so no weight is read.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from torch import nn

from tessera.errors import InputError
from tessera.format.tensorfile import TensorSpec
from tessera.models.placement import TensorOrigin

type Index = tuple[int, ...]
type Location = tuple[str, int]  # a source tensor's name, and an offset in that tensor when it is flattened


class TracedTensor(NamedTuple):
    """A tensor's shape, and a function from an element's index to its location in the source."""

    shape: Index
    locate: Callable[[Index], Location]

    def transpose(self, first_dim: int, second_dim: int) -> "TracedTensor":
        """Swap the dimensions `first_dim` and `second_dim`."""

        def swap(index: Index) -> Index:
            return _replace(_replace(index, first_dim, index[second_dim]), second_dim, index[first_dim])

        return TracedTensor(swap(self.shape), lambda index: self.locate(swap(index)))

    def select_positions(self, dim: int, size: int, get_position: Callable[[int], int]) -> "TracedTensor":
        """Return `size` positions along `dim`, where position i is position `get_position(i)` of this tensor."""
        return TracedTensor(
            _replace(self.shape, dim, size), lambda index: self.locate(_replace(index, dim, get_position(index[dim])))
        )


def _replace(index: Index, dim: int, value: int) -> Index:
    values = list(index)
    values[dim] = value
    return tuple(values)


def _trace_source(name: str, shape: Index) -> TracedTensor:
    def locate(index: Index) -> Location:
        offset = 0
        for position, size in zip(index, shape, strict=True):
            offset = offset * size + position
        return name, offset

    return TracedTensor(shape, locate)


def _concatenate(tensors: Sequence[TracedTensor], dim: int) -> TracedTensor:
    if len({_replace(tensor.shape, dim, 0) for tensor in tensors}) > 1:
        raise ValueError("the tensors differ in shape")
    starts = [0, *accumulate(tensor.shape[dim] for tensor in tensors)]

    def locate(index: Index) -> Location:
        part = bisect_right(starts, index[dim]) - 1
        return tensors[part].locate(_replace(index, dim, index[dim] - starts[part]))

    return TracedTensor(_replace(tensors[0].shape, dim, starts[-1]), locate)


def _stack(tensors: Sequence[TracedTensor]) -> TracedTensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError("the tensors differ in shape")
    return TracedTensor((len(tensors), *tensors[0].shape), lambda index: tensors[index[0]].locate(index[1:]))


def _apply_unary_operation(
    operation: Any, tensor: TracedTensor, output_shapes: Sequence[Index], output_index: int
) -> TracedTensor | None:
    """Return output `output_index` of `operation`, or None if the operation is not a known rearrangement."""
    match type(operation).__name__:
        case "Transpose":
            is_skipped = operation.check_dims and tensor.shape == output_shapes[0]
            return tensor if is_skipped else tensor.transpose(operation.dim0, operation.dim1)
        case "Chunk" | "Split":
            sizes = [shape[operation.dim] for shape in output_shapes]
            if sum(sizes) != tensor.shape[operation.dim]:
                raise ValueError("the parts do not add up to the tensor")
            start = sum(sizes[:output_index])
            return tensor.select_positions(operation.dim, sizes[output_index], lambda position: start + position)
        case "Inkling2LoopDequantizeExperts":  # without scales among its inputs, it changes nothing
            return tensor
        case "Interleave" if not operation.inverse:
            size = tensor.shape[operation.dim]
            half = size // 2
            return tensor.select_positions(operation.dim, size, lambda position: position % half * 2 + position // half)
    return None


def _apply_conversion(
    model: nn.Module, origins: Sequence[TensorOrigin], specs: Mapping[str, TensorSpec]
) -> TracedTensor | None:
    inputs: list[list[TracedTensor]] = [
        [
            _trace_source(origin.tensor_name, specs[origin.tensor_name].shape)
            for origin in origins
            if origin.input_index == input_index
        ]
        for input_index in sorted({origin.input_index for origin in origins})
    ]
    for operation in origins[0].operations:
        tensors = [tensor for input_tensors in inputs for tensor in input_tensors]
        if type(operation).__name__ == "MergeModulelist" and operation.dim == 0:
            inputs = [[_stack(input_tensors)] for input_tensors in inputs]
        elif type(operation).__name__ == "Concatenate":
            inputs = [[_concatenate(tensors, operation.dim)]]
        elif type(operation).__name__ == "ErnieFuseAndSplitTextVisionExperts" and operation.stack_dim == 0:
            count = len(inputs[0]) // len(origins[0].output_names)  # each output takes an equal run of the experts
            start = count * origins[0].output_index
            stacks = [_stack(input_tensors[start : start + count]) for input_tensors in inputs]
            inputs = [[_concatenate(stacks, operation.concat_dim)]]
        else:
            output_shapes = [tuple(model.get_parameter(name).shape) for name in origins[0].output_names]
            output = _apply_unary_operation(operation, tensors[0], output_shapes, origins[0].output_index)
            if output is None or len(tensors) > 1:
                return None
            inputs = [[output]]
    return inputs[0][0] if sum(map(len, inputs)) == 1 else None


def trace_parameter(
    model: nn.Module, name: str, origins: Sequence[TensorOrigin], specs: Mapping[str, TensorSpec]
) -> TracedTensor | None:
    """Trace a parameter to the source, or return None if Transformers does more than rearrange its elements.

    Args:
        model: Its parameters may be on the meta device.
        name: The parameter's name in `model`.
        origins: The tensors that it is built from.
        specs: The source's tensors by name.

    Raises:
        InputError: The shapes of `origins` do not give the parameter's shape.
    """
    if not origins:
        return None
    expected_shape = tuple(model.get_parameter(name).shape)
    try:
        traced = _apply_conversion(model, origins, specs)
        if traced is not None and traced.shape != expected_shape:
            raise ValueError(f"they give {traced.shape}")
    except (IndexError, ValueError) as error:
        tensor_name = origins[0].tensor_name
        raise InputError(
            f"{tensor_name} has the shape {specs[tensor_name].shape}, but the config requires {expected_shape} for "
            f"{name}, which is built from {len(origins)} of the tensors. Check the model's files against its config."
        ) from error
    return traced
