"""The matrices and tensors of a source model, described by shape alone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tessera.format.tensorfile import TensorSpec
from tessera.format.validation import get_typed_field

# The roles of a matrix. Manifests store these values.
LAYER = "layer"
EXPERT = "expert"
HEAD = "head"
EMBEDDING = "embedding"
TIED = "tied"  # both the head and the embedding
ROLES = (LAYER, EXPERT, HEAD, EMBEDDING, TIED)


@dataclass(frozen=True)
class Matrix:
    """An encodable weight matrix, and its location in a source tensor.

    Attributes:
        rows: The number of output features.
        columns: The number of input features.
        tensor: The name of the source tensor.
        offset: The index of the matrix's first element in the flattened tensor.
        transposed: Whether the tensor stores the matrix in column-major order.
        group: The matrices of a group have the same input, share their column scales, and are encoded together.
            An expert's matrices and groups are named `<experts>.<index>.<projection>`.
        role: One of `ROLES`.
        stride: The distance in elements between consecutive rows, or columns if `transposed`, where other matrices lie
            between them. 0 if the matrix is contiguous.
    """

    rows: int
    columns: int
    tensor: str
    offset: int
    transposed: bool
    group: str
    role: str
    stride: int = 0

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The shape in the order in which the tensor stores it."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def strides(self) -> tuple[int, int]:
        """The distances in the flattened tensor between consecutive rows, and between consecutive columns."""
        return (1, self.stride or self.rows) if self.transposed else (self.stride or self.columns, 1)

    @property
    def is_in_layers(self) -> bool:
        """Whether the matrix belongs to a decoder layer, unlike the head and the embedding."""
        return self.role in (LAYER, EXPERT)

    @property
    def module(self) -> str:
        """The runtime module, which is encoded entirely and in one family: the group, or all experts of a layer."""
        return self.group.rsplit(".", 2)[0] if self.role == EXPERT else self.group

    @property
    def expert_index(self) -> int:
        """The index in `module` of the expert that has this matrix, whose role must be EXPERT."""
        return int(self.group.split(".")[-2])

    def to_dict(self) -> dict[str, Any]:
        """Serialize to an entry of the manifest's `units`, without its rung. The keys are part of the stored format."""
        return {
            "rows": self.rows,
            "columns": self.columns,
            "tensor": self.tensor,
            "offset": self.offset,
            "transposed": self.transposed,
            "group": self.group,
            "role": self.role,
            **({"stride": self.stride} if self.stride else {}),
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Parse a `record` that `to_dict` wrote. A missing key raises KeyError, and a wrong type TypeError."""
        return cls(
            rows=get_typed_field(record, "rows", int),
            columns=get_typed_field(record, "columns", int),
            tensor=get_typed_field(record, "tensor", str),
            offset=get_typed_field(record, "offset", int),
            transposed=get_typed_field(record, "transposed", bool),
            group=get_typed_field(record, "group", str),
            role=get_typed_field(record, "role", str),
            stride=get_typed_field(record, "stride", int) if "stride" in record else 0,
        )


def _count_covered_elements(matrices: Iterable[Matrix]) -> int | None:
    """Return how many leading elements of one tensor `matrices` cover, or None if they leave a gap or overlap."""
    # The tensor is a sequence of contiguous blocks. Each is one matrix, or several strided ones side by side.
    block_start = 0
    block_shape = (0, 0)
    filled_width = 0
    for matrix in sorted(matrices, key=lambda matrix: matrix.offset):
        height, width = matrix.stored_shape
        if not filled_width:
            block_shape = (height, matrix.stride or width)
        if matrix.offset != block_start + filled_width or (height, matrix.stride or width) != block_shape:
            return None
        filled_width += width
        if filled_width == block_shape[1]:
            block_start += height * filled_width
            filled_width = 0
    return None if filled_width else block_start


def find_uncovered_tensors(matrices: Iterable[Matrix], specs: Mapping[str, TensorSpec]) -> set[str]:
    """Return the tensors in `specs` that hold some of `matrices`, but are not covered by them exactly once."""
    matrices_by_tensor: dict[str, list[Matrix]] = {}
    for matrix in matrices:
        matrices_by_tensor.setdefault(matrix.tensor, []).append(matrix)
    return {
        name
        for name, members in matrices_by_tensor.items()
        if _count_covered_elements(members) != specs[name].element_count
    }


def group_by_launch(matrices: Mapping[str, Matrix]) -> dict[str, list[list[str]]]:
    """Group `matrices` by launch: the matrix multiplication that computes them in Transformers.

    Returns:
        For each launch, its experts in index order, each as a sorted list of matrix names. A dense matrix is a launch
        with one expert of one matrix. An untied embedding is never multiplied, and is omitted.
    """
    launches: dict[str, dict[int, list[str]]] = {}
    for name, matrix in sorted(matrices.items()):
        if matrix.role == EXPERT:
            module, expert_index, projection = matrix.group.rsplit(".", 2)
            launches.setdefault(f"{module}.{projection}", {}).setdefault(int(expert_index), []).append(name)
        elif matrix.role != EMBEDDING:
            launches[name] = {0: [name]}
    return {launch: [experts[index] for index in sorted(experts)] for launch, experts in launches.items()}


@dataclass(frozen=True)
class Inventory:
    """The encodable matrices and the tensors of a model.

    Attributes:
        matrices: The encodable matrices by module name, in model order.
        skipped_modules: For each other module that has weights, the reason why it cannot be encoded.
        tensors: All source tensors by name.
        skipped_weight_counts: For each module in a decoder layer whose matrices cannot be encoded, their number of
            weights. Routers and indexers are not counted.
        model_type: The model's type in Transformers, for messages.
    """

    matrices: Mapping[str, Matrix]
    skipped_modules: Mapping[str, str]
    tensors: Mapping[str, TensorSpec]
    skipped_weight_counts: Mapping[str, int] = field(default_factory=dict)
    model_type: str = ""

    @property
    def layer_matrix_names(self) -> list[str]:
        """The matrices that a default rung applies to. The head and the embedding are encoded only on request."""
        return [name for name, matrix in self.matrices.items() if matrix.is_in_layers]

    def _partition(self, names: Iterable[str], get_key: Callable[[Matrix], str]) -> dict[str, list[str]]:
        selected_names = set(names)
        partition: dict[str, list[str]] = {}
        for name, matrix in self.matrices.items():
            if name in selected_names:
                partition.setdefault(get_key(matrix), []).append(name)
        return partition

    def partition_by_group(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Partition the matrix `names` by `Matrix.group`, in model order."""
        return self._partition(names, lambda matrix: matrix.group)

    def partition_by_module(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Partition the matrix `names` by `Matrix.module`, in model order."""
        return self._partition(names, lambda matrix: matrix.module)

    def count_weights(self, names: Iterable[str]) -> int:
        """Count the weights in the matrices `names`, without padding."""
        return sum(self.matrices[name].rows * self.matrices[name].columns for name in names)
