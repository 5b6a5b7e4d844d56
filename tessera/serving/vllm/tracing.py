"""Find the vLLM parameter that each unit belongs to, by tracing vLLM's own weight loading.

vLLM renames, fuses, transposes, permutes and slices weights in ways that differ between models and releases. The tracer
therefore gives it a `meta` placeholder for each encoded tensor. The view of a placeholder that vLLM copies into a
parameter identifies the rows and columns of the units that belong there.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import CheckError
from tessera.models.weights import as_tensor, get_matrix_view

type IndexArray = NDArray[np.int64]

aten = torch.ops.aten
CLONE_OPERATIONS = (aten.clone.default, aten._to_copy.default, aten.cat.default)  # `reshape` may clone too


class WeightSlice(NamedTuple):
    """A rectangular region of a unit, and its position in a vLLM parameter.

    Attributes:
        parameter_row: The parameter's row at which the region starts. The rows of stacked experts are consecutive.
        unit_name: The unit that the region belongs to.
        rows: The region's rows in the unit.
        columns: The region's columns in the unit.
    """

    parameter_row: int
    unit_name: str
    rows: range
    columns: range


class StridedLayout(NamedTuple):
    """The position of a view's elements in its storage. `start` and `stop` bound their offsets."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def from_view(cls, view: Tensor) -> Self:
        start = int(view.storage_offset())
        extent = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return cls(start, start + extent + 1, tuple(view.shape), view.stride())

    def compute_offsets(self, indices: list[IndexArray]) -> IndexArray:
        """Return the storage offsets of the elements at `indices`, which has one array for each axis."""
        return sum((index * stride for index, stride in zip(indices, self.strides, strict=True)), np.array(self.start))

    def compute_indices(self, offsets: IndexArray) -> tuple[list[IndexArray], NDArray[np.bool_]]:
        """Invert `compute_offsets`. The second result is False for the `offsets` that the view does not contain."""
        remainders = offsets - self.start
        is_contained = remainders >= 0
        indices = [np.zeros_like(offsets)] * len(self.shape)
        for axis in sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]):
            if self.shape[axis] > 1:
                indices[axis], remainders = np.divmod(remainders, self.strides[axis])
                is_contained &= indices[axis] < self.shape[axis]
        return indices, is_contained & (remainders == 0)


def build_rearrangement_error(name: str) -> CheckError:
    """Return the error for a tensor or unit `name` whose elements vLLM reorders in an unsupported way."""
    return CheckError(
        f"vLLM rearranges {name} while loading it, in a way that an encoded matrix does not support. "
        'Set that module to "keep" in a plan, or serve the checkpoint with Transformers.'
    )


class LoadTracer(TorchDispatchMode):
    """A dispatch mode that records where `model.load_weights` copies each tensor of `iter_source_tensors`.

    A tensor or parameter is identified by its storage, which all of its views share.

    Args:
        checkpoint: The checkpoint to load.
        dtype: The model's dtype, which the placeholders take.

    Attributes:
        used_names: The names of the units and source tensors that vLLM has read.
        weight_slices: The regions of units that vLLM has copied into each parameter.
        unencoded_storages: The storages into which vLLM has copied unencoded tensors.
        deferred_copies: The (destination, source) pairs of those copies, for each `meta` parameter. They are repeated
            once the parameter is allocated.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.checkpoint = checkpoint
        self.used_names: set[str] = set()
        self.weight_slices: dict[UntypedStorage, list[WeightSlice]] = defaultdict(list)
        self.unencoded_storages: set[UntypedStorage] = set()
        self.deferred_copies: dict[UntypedStorage, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._tensor_names: dict[UntypedStorage, str] = {}
        # For each clone or concatenation of placeholders: views of its parts, and the view that each was copied from.
        self._clones: dict[UntypedStorage, list[tuple[Tensor, Tensor]]] = {}
        self._placeholders = {
            name: torch.empty(spec.shape, dtype=dtype, device="meta")
            for name, spec in checkpoint.manifest.replaced.items()
        }
        self._unit_layouts: dict[str, dict[str, StridedLayout]] = defaultdict(dict)  # by tensor name, then unit name
        for unit_name, matrix in checkpoint.manifest.matrices.items():
            view = get_matrix_view(self._placeholders[matrix.tensor], matrix)
            self._unit_layouts[matrix.tensor][unit_name] = StridedLayout.from_view(view)

    def iter_source_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the source model's tensors by name, as `load_weights` expects, with placeholders for encoded ones."""
        for name, spec in sorted(self.checkpoint.inventory.tensors.items()):
            is_encoded = name in self._placeholders
            tensor = self._placeholders[name] if is_encoded else as_tensor(self.checkpoint.data[name], spec)
            self._tensor_names[tensor.untyped_storage()] = name
            yield name, tensor

    def is_filled(self, parameter: Tensor) -> bool:
        """Return whether vLLM has copied a unit or an unencoded tensor into `parameter`."""
        storage = parameter.untyped_storage()
        return storage in self.weight_slices or storage in self.unencoded_storages

    def _compute_source_offsets(self, view: Tensor, indices: list[IndexArray]) -> IndexArray:
        """Return the offsets in the source tensor of the elements of `view` at `indices`, through any clones."""
        offsets = StridedLayout.from_view(view).compute_offsets(indices)
        source_offsets = offsets.copy()
        for part, original in self._clones.get(view.untyped_storage(), []):
            part_indices, is_contained = StridedLayout.from_view(part).compute_indices(offsets)
            contained_indices = [index[is_contained] for index in part_indices]
            source_offsets[is_contained] = self._compute_source_offsets(original, contained_indices)
        return source_offsets

    def _locate_elements(self, tensor_name: str, offsets: IndexArray) -> tuple[list[str], IndexArray]:
        """Find the units that contain the elements at `offsets` of a source tensor, which its units cover.

        Returns:
            Names of units, and [3, len(offsets)]: each element's index among those names, its row and its column.
        """
        min_offset = int(offsets.min())
        max_offset = int(offsets.max())
        layouts = self._unit_layouts[tensor_name]
        unit_names = [
            name for name, layout in layouts.items() if layout.start <= max_offset and min_offset < layout.stop
        ]
        locations = np.empty((3, len(offsets)), np.int64)
        for unit_index, unit_name in enumerate(unit_names):
            (rows, columns), is_contained = layouts[unit_name].compute_indices(offsets)
            for location, values in zip(locations, (np.array(unit_index), rows, columns), strict=True):
                np.copyto(location, values, where=is_contained)
        return unit_names, locations

    def _locate_slices(self, tensor_name: str, destination: Tensor, view: Tensor) -> Iterator[WeightSlice]:
        """Yield the regions of units that `view` covers: a matrix of the placeholder of `tensor_name`, or a stack.

        The rows of `view` may be in any order. Its columns must be consecutive columns of the units.
        """
        if view.dim() > 2 and view.shape == destination.shape:
            for destination_matrix, matrix_view in zip(destination, view, strict=True):
                yield from self._locate_slices(tensor_name, destination_matrix, matrix_view)
            return
        if view.dim() != 2 or view.shape != destination.shape or not destination.is_contiguous():
            raise build_rearrangement_error(tensor_name)

        # The first column identifies every row, and the first row every column.
        row_count, column_count = view.shape
        indices = [np.pad(np.arange(row_count), (0, column_count)), np.pad(np.arange(column_count), (row_count, 0))]
        unit_names, locations = self._locate_elements(tensor_name, self._compute_source_offsets(view, indices))
        if not np.array_equal(locations[2], locations[2, 0] + indices[1]):
            raise build_rearrangement_error(tensor_name)
        unit_indices, rows, first_columns = locations[:, :row_count]
        columns = range(int(first_columns[0]), int(first_columns[0]) + column_count)
        first_parameter_row = int(destination.storage_offset()) // column_count
        boundaries = np.flatnonzero((np.diff(unit_indices) != 0) | (np.diff(rows) != 1)) + 1
        for start, stop in pairwise([0, *boundaries.tolist(), row_count]):
            unit_rows = range(int(rows[start]), int(rows[stop - 1]) + 1)
            yield WeightSlice(first_parameter_row + start, unit_names[unit_indices[start]], unit_rows, columns)

    def _find_source_names(self, args: Any) -> set[str]:
        """Return the names of the source tensors among an operation's `args`, including those in lists."""
        operands = [operand for arg in args for operand in (arg if isinstance(arg, list | tuple) else [arg])]
        storages = (operand.untyped_storage() for operand in operands if isinstance(operand, Tensor))
        return {self._tensor_names[storage] for storage in storages if storage in self._tensor_names}

    def _clone_placeholder(self, tensor_name: str, operation: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Run one of CLONE_OPERATIONS on views of the placeholder of `tensor_name`, and record their positions."""
        clone: Tensor = operation(*args, **{key: kwargs[key] for key in kwargs.keys() & {"dtype", "memory_format"}})
        if operation is aten.cat.default:
            originals = args[0]
            axis = args[1] if len(args) > 1 else 0
            parts = clone.split([original.shape[axis] for original in originals], axis)
        else:
            originals = [args[0]]
            parts = (clone.detach(),)
        if not all(self._tensor_names.get(original.untyped_storage()) == tensor_name for original in originals):
            raise build_rearrangement_error(tensor_name)
        self._tensor_names[clone.untyped_storage()] = tensor_name
        self._clones[clone.untyped_storage()] = list(zip(parts, originals, strict=True))
        return clone

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.is_view or operation is aten._unsafe_view.default:
            return operation(*args, **kwargs)
        source_names = self._find_source_names(args)
        self.used_names |= source_names
        encoded_name = next((name for name in source_names if name in self._placeholders), None)
        if operation is not aten.copy_.default:
            if encoded_name is None:
                return operation(*args, **kwargs)
            if operation in CLONE_OPERATIONS:
                return self._clone_placeholder(encoded_name, operation, args, kwargs)
            raise build_rearrangement_error(encoded_name)

        destination, source = args[:2]
        storage = destination.untyped_storage()
        if encoded_name:
            weight_slices = list(self._locate_slices(encoded_name, destination, source))
            self.weight_slices[storage] += weight_slices
            self.used_names |= {weight_slice.unit_name for weight_slice in weight_slices}
            return destination
        self.unencoded_storages.add(storage)
        if destination.is_meta:
            self.deferred_copies[storage].append((destination, source))
            return destination
        return operation(*args, **kwargs)
