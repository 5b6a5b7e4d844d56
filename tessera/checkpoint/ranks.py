"""Tensor parallelism: the region of each matrix that vLLM assigns to a rank, and each rank's size in bytes."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tessera.checkpoint.contents import StoredUnit
from tessera.checkpoint.manifest import MAX_RANK_COUNT, Manifest
from tessera.checkpoint.reader import Checkpoint
from tessera.checkpoint.sealed import parse_unit_name, validate_rank
from tessera.errors import InputError
from tessera.format.accountant import compute_module_bytes
from tessera.format.inventory import EMBEDDING, EXPERT, TIED, Matrix
from tessera.format.slices import slice_unit
from tessera.format.unit import Region, Unit, get_seal
from tessera.kernels.footprint import Extent, Mode

# The kinds of segment that the rows of a matrix consist of.
QUERY_HEADS = "query"
KEY_VALUE_HEADS = "key_value"  # replicated if there are more ranks than heads
FEATURES = "features"  # divided evenly

# These tables are keyed by the last component of a module's name. A module in neither is replicated on every rank.
ROW_SEGMENTS = {  # split by output rows (vLLM's column-parallel layers), each segment separately
    "q_proj": (QUERY_HEADS,),
    "k_proj": (KEY_VALUE_HEADS,),
    "v_proj": (KEY_VALUE_HEADS,),
    **dict.fromkeys(["qkv_proj", "c_attn"], (QUERY_HEADS, KEY_VALUE_HEADS, KEY_VALUE_HEADS)),
    **dict.fromkeys(["gate_proj", "up_proj", "w1", "w3", "fc1", "c_fc"], (FEATURES,)),
    "gate_up_proj": (FEATURES, FEATURES),
}
SPLIT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj", "w2", "fc2", "c_proj")  # vLLM's row-parallel layers
VOCABULARY_ALIGNMENT = 64  # vLLM pads the vocabulary to a multiple of this before it splits it
MAX_SUGGESTED_RANK_COUNT = 64


def _align_range(indices: range, alignment: int, size: int) -> range:
    start = indices.start - indices.start % alignment
    stop = indices.stop + -indices.stop % alignment
    return range(start, min(stop, size))


def align_region(manifest: Manifest, name: str, rows: range, columns: range) -> Region:
    """Return the smallest region that contains `rows` x `columns`, and to which the unit `name` can be sliced."""
    matrix = manifest.matrices[name]
    row_alignment, column_alignment = manifest.rungs[name].slice_alignment
    return _align_range(rows, row_alignment, matrix.rows), _align_range(columns, column_alignment, matrix.columns)


def _read_head_counts(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of `QUERY_HEADS` and of `KEY_VALUE_HEADS` in a model's `config`."""
    text_config = config.get("text_config") or config
    if not isinstance(text_config, dict):
        text_config = {}
    query_head_count = text_config.get("num_attention_heads") or text_config.get("n_head")
    head_counts: dict[str, Any] = {
        QUERY_HEADS: query_head_count,
        KEY_VALUE_HEADS: text_config.get("num_key_value_heads") or query_head_count,
    }
    if not all(type(count) is int and count > 0 for count in head_counts.values()):
        raise InputError("The model's config gives no single number of attention heads.")
    return head_counts


def _split_vocabulary(matrix: Matrix, rank: int, rank_count: int) -> list[Region] | None:
    padded_rows = matrix.rows + -matrix.rows % VOCABULARY_ALIGNMENT
    rows_per_rank, remainder = divmod(padded_rows, rank_count)
    if remainder:
        return None
    rows = range(matrix.rows)[rank * rows_per_rank : (rank + 1) * rows_per_rank]
    return [(rows, range(matrix.columns))] if rows else []  # a rank may have only padding


def _split_columns(matrix: Matrix, rank: int, rank_count: int) -> list[Region] | None:
    columns_per_rank, remainder = divmod(matrix.columns, rank_count)
    if remainder:
        return None
    return [(range(matrix.rows), range(rank * columns_per_rank, (rank + 1) * columns_per_rank))]


class TensorParallelLayout:
    """The regions of each matrix that each rank multiplies by, computed from shapes alone."""

    def __init__(
        self, config: Mapping[str, Any], matrices: Mapping[str, Matrix], rank_count: int, expert_parallel: bool
    ) -> None:
        """Validate that the model can be split as vLLM splits it.

        Args:
            config: The model's config.json.
            matrices: The encoded matrices by module name.
            rank_count: The tensor-parallel size.
            expert_parallel: Whether each rank takes whole experts, rather than a slice of every expert.

        Raises:
            InputError: `config` gives no head count, or vLLM would reject `rank_count`.
        """
        self.matrices = matrices
        self._head_counts = _read_head_counts(config)
        self._expert_ids: dict[str, set[int]] = {}  # by module; empty without expert parallelism
        for matrix in matrices.values():
            if expert_parallel and matrix.role == EXPERT:
                self._expert_ids.setdefault(matrix.module, set()).add(matrix.expert_index)
        if type(rank_count) is not int or not 1 < rank_count <= MAX_RANK_COUNT:
            raise InputError(f"--ranks must be from 2 to {MAX_RANK_COUNT}.")
        if not self._can_split(rank_count):
            counts = ", ".join(str(count) for count in range(2, MAX_SUGGESTED_RANK_COUNT + 1) if self._can_split(count))
            remedy = f"Use one of: {counts}" if counts else f"No number up to {MAX_SUGGESTED_RANK_COUNT} does"
            raise InputError(f"--ranks {rank_count} does not divide this model's heads and layers. {remedy}.")
        self.rank_count = rank_count

    @property
    def is_expert_parallel(self) -> bool:
        """Whether expert parallelism was requested, and the model has experts."""
        return bool(self._expert_ids)

    def is_replicated(self, name: str) -> bool:
        """Return whether every rank reads the whole unit `name`."""
        leaf_name = name.rpartition(".")[2]
        return self.matrices[name].is_in_layers and leaf_name not in ROW_SEGMENTS and leaf_name not in SPLIT_BY_COLUMNS

    def _can_split(self, rank_count: int) -> bool:
        return all(
            self.is_replicated(name) or self._split_matrix(name, 0, rank_count) is not None for name in self.matrices
        )

    def _split_matrix(self, name: str, rank: int, rank_count: int) -> list[Region] | None:
        """Return the regions of the matrix `name` that `rank` owns, or None if `rank_count` does not divide it."""
        matrix = self.matrices[name]
        leaf_name = name.rpartition(".")[2]
        if matrix.module in self._expert_ids:
            return self._split_experts(matrix, rank, rank_count)
        if not matrix.is_in_layers:
            return _split_vocabulary(matrix, rank, rank_count)
        if leaf_name in SPLIT_BY_COLUMNS:
            return _split_columns(matrix, rank, rank_count)
        # An expert's matrix is one segment: its gate and up rows are either separate matrices, or interleaved.
        segments = (FEATURES,) if matrix.role == EXPERT else ROW_SEGMENTS[leaf_name]
        return self._split_rows(matrix, segments, rank, rank_count)

    def _split_experts(self, matrix: Matrix, rank: int, rank_count: int) -> list[Region] | None:
        experts_per_rank, remainder = divmod(len(self._expert_ids[matrix.module]), rank_count)
        if not experts_per_rank:
            return None
        # The first `remainder` ranks each take one more expert.
        start = rank * experts_per_rank + min(rank, remainder)
        stop = (rank + 1) * experts_per_rank + min(rank + 1, remainder)
        is_owned = start <= matrix.expert_index < stop
        return [(range(matrix.rows), range(matrix.columns))] if is_owned else []

    def _split_rows(self, matrix: Matrix, segments: tuple[str, ...], rank: int, rank_count: int) -> list[Region] | None:
        # A segment of FEATURES is treated as having one head for each rank.
        head_counts = [self._head_counts.get(segment, rank_count) for segment in segments]
        rows_per_head, remainder = divmod(matrix.rows, sum(head_counts))
        if remainder:
            return None
        regions = []
        segment_start = 0
        for segment, head_count in zip(segments, head_counts, strict=True):
            can_replicate_heads = segment == KEY_VALUE_HEADS and rank_count % head_count == 0
            if head_count % rank_count and not can_replicate_heads:
                return None
            start = segment_start + rank * head_count // rank_count * rows_per_head
            stop = start + max(head_count // rank_count, 1) * rows_per_head
            regions.append((range(start, stop), range(matrix.columns)))
            segment_start += head_count * rows_per_head
        return regions


def validate_rank_count(checkpoint: Checkpoint, rank_count: int) -> None:
    """Raise InputError unless an engine can serve `checkpoint` on `rank_count` ranks."""
    if rank_count > 1:
        manifest = checkpoint.manifest
        validate_rank(checkpoint.directory, manifest.ranks, 0, rank_count)
        TensorParallelLayout(checkpoint.config, manifest.matrices, rank_count, manifest.expert_parallel)


class TensorParallelPartitioner(TensorParallelLayout):
    """Slices the units of a whole checkpoint according to its TensorParallelLayout."""

    def __init__(self, checkpoint: Checkpoint, rank_count: int, expert_parallel: bool) -> None:
        super().__init__(checkpoint.config, checkpoint.manifest.matrices, rank_count, expert_parallel)
        self.checkpoint = checkpoint

    def list_aligned_regions(self, name: str, rank: int) -> list[Region]:
        """Return the regions that `rank` owns of the unit `name`, which is not replicated, aligned for slicing."""
        regions = self._split_matrix(name, rank, self.rank_count) or []
        return [align_region(self.checkpoint.manifest, name, rows, columns) for rows, columns in regions]

    def slice_region(self, name: str, region: Region) -> StoredUnit:
        """Slice the aligned `region` out of the unit `name`."""
        ((tensor, unit),) = self.checkpoint.units[name].items()
        if isinstance(unit, Unit):
            return slice_unit(unit, get_seal(self.checkpoint.data[tensor]), *region)
        return unit.slice_region(*region)

    def list_rank_units(self, name: str, rank: int) -> list[StoredUnit]:
        """Return the slices of the unit `name` for `rank`, or the whole unit if it is replicated."""
        if self.is_replicated(name):
            return [self.checkpoint.get_unit(name)]
        return [self.slice_region(name, region) for region in self.list_aligned_regions(name, rank)]


def list_stored_units(checkpoint: Checkpoint, name: str, rank: int) -> list[StoredUnit]:
    """Return the slices of the module `name` that `checkpoint` stores for `rank`, or its unit if that is whole."""
    return [unit for tensor, unit in checkpoint.units[name].items() if parse_unit_name(tensor)[1] in (rank, None)]


def compute_rank_price(
    checkpoint: Checkpoint, rank: int, partitioner: TensorParallelPartitioner | None
) -> dict[str, int]:
    """Compute the size of one rank's units. Kept tensors and codebooks are not included.

    Args:
        checkpoint: The checkpoint.
        rank: The rank's index.
        partitioner: Slices a whole checkpoint. None uses the slices that `checkpoint` stores.

    Returns:
        A row of the `ranks` table in `--json` output: `rank`, and four sizes that are named as in Price.
    """
    encoded_bytes = 0
    absent_bytes = 0
    embedding_bytes = 0  # an embedding is dequantized at load in both modes
    extents_by_group: dict[str, list[Extent]] = defaultdict(list)
    grid_by_group = {}
    for name, matrix in checkpoint.manifest.matrices.items():
        units = partitioner.list_rank_units(name, rank) if partitioner else list_stored_units(checkpoint, name, rank)
        for unit in units:
            encoded_bytes += unit.terminal_bytes[-1]
            absent_bytes += unit.absent_bytes
            if matrix.role in (EMBEDDING, TIED):
                spec = checkpoint.manifest.replaced[matrix.tensor]
                embedding_bytes += unit.rows * unit.columns * spec.nbytes // spec.element_count
            if matrix.role != EMBEDDING:
                extents_by_group[matrix.group].append(unit.extent)
                grid_by_group[matrix.group] = unit.rung.family.grid

    def compute_memory_bytes(mode: Mode) -> int:
        group_bytes = (
            compute_module_bytes(group, [extents], grid_by_group[group], mode)
            for group, extents in extents_by_group.items()
        )
        return embedding_bytes + sum(group_bytes)

    return {
        "rank": rank,
        "encoded_bytes": encoded_bytes,
        "bundle_bytes": encoded_bytes + absent_bytes,
        "streamed_bytes": compute_memory_bytes("streamed"),
        "resident_bytes": compute_memory_bytes("resident"),
    }
