"""The exact disk and memory size of a plan, from shapes alone. Export and serving are checked against these sizes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tessera.format.codebooks import build_codebook_specs
from tessera.format.inventory import EMBEDDING, TIED, Inventory, group_by_launch
from tessera.format.plans import Assignment
from tessera.format.tensorfile import TensorSpec, compute_file_bytes
from tessera.format.unit import compute_unit_bytes
from tessera.kernels.code import Grid
from tessera.kernels.footprint import Extent, Mode, module_bytes

CODEBOOKS_FILE = "codebooks.safetensors"
SHARD_BYTES = 4 * 10**9  # a shard exceeds this only if a single tensor does
# vLLM dequantizes this module of latent attention at load, to fold its weight into the queries and the outputs.
ABSORBED_LAYER_NAME = "kv_b_proj"
ACTIVATION_BYTES = 2  # of the type to which it is dequantized

type Layout = dict[str, dict[str, TensorSpec]]  # file name -> tensor name -> spec


@dataclass(frozen=True)
class Price:
    """The size of a checkpoint on disk and in memory.

    Attributes:
        units: The number of encoded matrices.
        weights: The number of weights in those matrices, without padding.
        encoded_bytes: All bytes stored for the units. For a ladder, those of the selected terminal.
        bundle_bytes: The same, including every terminal that the units declare.
        table_bytes: The codebooks, which the units share.
        kept_bytes: The tensors that are not encoded.
        file_bytes: All safetensors files, including their headers.
        streamed_bytes: Memory in streamed mode: kept tensors, compressed units and codebooks.
        resident_bytes: Memory in resident mode: kept tensors and expanded units. In both modes, the embedding and
            ABSORBED_LAYER_NAME count at their dense size.
    """

    units: int
    weights: int
    encoded_bytes: int
    bundle_bytes: int
    table_bytes: int
    kept_bytes: int
    file_bytes: int
    streamed_bytes: int
    resident_bytes: int

    def to_dict(self) -> dict[str, int | float]:
        """Serialize for receipts and `--json` output, with `bits_per_weight`. The keys are a stored format."""
        return {
            "units": self.units,
            "weights": self.weights,
            "encoded_bytes": self.encoded_bytes,
            "bundle_bytes": self.bundle_bytes,
            "table_bytes": self.table_bytes,
            "kept_bytes": self.kept_bytes,
            "file_bytes": self.file_bytes,
            "streamed_bytes": self.streamed_bytes,
            "resident_bytes": self.resident_bytes,
            "bits_per_weight": 8 * self.encoded_bytes / self.weights,
        }


def _get_natural_sort_key(name: str) -> str:
    """Zero-pad the numbers in `name`, so that layer 2 sorts before layer 10."""
    return re.sub("[0-9]+", lambda match: match[0].zfill(9), name)


def assign_shards(specs: Mapping[str, TensorSpec]) -> Layout:
    """Assign the tensors in `specs` to shard files in layer order, using the file names that Transformers uses."""
    shards: list[dict[str, TensorSpec]] = [{}]
    shard_bytes = 0
    for name in sorted(specs, key=_get_natural_sort_key):
        spec = specs[name]
        if shard_bytes and shard_bytes + spec.nbytes > SHARD_BYTES:
            shards.append({})
            shard_bytes = 0
        shards[-1][name] = spec
        shard_bytes += spec.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{index:05}-of-{len(shards):05}.safetensors": shard for index, shard in enumerate(shards, 1)}


def compute_shard_layout(inventory: Inventory, assignment: Assignment) -> Layout:
    """Lay out the shards of a checkpoint, in which the units of `assignment` replace their tensors in `inventory`."""
    replaced_names = {inventory.matrices[name].tensor for name in assignment}
    specs = {name: spec for name, spec in inventory.tensors.items() if name not in replaced_names}
    for name, rung in assignment.items():
        matrix = inventory.matrices[name]
        specs[f"{name}.unit"] = TensorSpec("U8", (compute_unit_bytes(rung, matrix.rows, matrix.columns),))
    return assign_shards(specs)


def compute_checkpoint_layout(inventory: Inventory, assignment: Assignment) -> Layout:
    """Lay out all safetensors files for `inventory` under `assignment`: the shards and the codebooks."""
    families = sorted({rung.family for rung in assignment.values()}, key=lambda family: family.number)
    codebook_specs = {name: spec for family in families for name, spec in build_codebook_specs(family).items()}
    return compute_shard_layout(inventory, assignment) | {CODEBOOKS_FILE: codebook_specs}


def compute_encoded_bytes(inventory: Inventory, assignment: Assignment) -> int:
    """Sum the serialized sizes of the units in `assignment`, whose shapes `inventory` gives."""
    matrices = inventory.matrices
    return sum(
        compute_unit_bytes(rung, matrices[name].rows, matrices[name].columns) for name, rung in assignment.items()
    )


def compute_module_bytes(name: str, experts: Sequence[Sequence[Extent]], grid: Grid, mode: Mode) -> int:
    """Return `module_bytes(experts, grid, mode)`, or the dense size if vLLM dequantizes the module `name` at load."""
    if name.endswith(ABSORBED_LAYER_NAME):
        return ACTIVATION_BYTES * sum(extent.rows * extent.columns for members in experts for extent in members)
    return module_bytes(experts, grid, mode)


def compute_held_bytes(inventory: Inventory, assignment: Assignment, mode: Mode) -> dict[str, int]:
    """Compute the memory that the units of `assignment` occupy when they are served in `mode`.

    Returns:
        Bytes for each launch, keyed as by `group_by_launch`. The shared codebooks are not included.
    """
    matrices = {name: inventory.matrices[name] for name in assignment}
    extents = {name: assignment[name].compute_extent(matrix.rows, matrix.columns) for name, matrix in matrices.items()}
    held_bytes = {}
    for launch, experts in group_by_launch(matrices).items():
        grid = assignment[experts[0][0]].family.grid
        expert_extents = [[extents[name] for name in members] for members in experts]
        held_bytes[launch] = compute_module_bytes(launch, expert_extents, grid, mode)
    return held_bytes


def build_price(
    inventory: Inventory,
    assignment: Assignment,
    *,
    encoded_bytes: int,
    bundle_bytes: int,
    table_bytes: int,
    file_bytes: int,
) -> Price:
    """Build a Price from the given disk sizes, and the memory sizes that `inventory` and `assignment` imply."""
    matrices = [inventory.matrices[name] for name in assignment]
    kept_names = inventory.tensors.keys() - {matrix.tensor for matrix in matrices}
    kept_bytes = sum(inventory.tensors[name].nbytes for name in kept_names)
    # An encoded embedding is indexed, not multiplied, so it is dequantized at load in both modes.
    embedding_bytes = sum(
        inventory.tensors[matrix.tensor].nbytes for matrix in matrices if matrix.role in (EMBEDDING, TIED)
    )
    dense_bytes = kept_bytes + embedding_bytes
    return Price(
        units=len(assignment),
        weights=inventory.count_weights(assignment),
        encoded_bytes=encoded_bytes,
        bundle_bytes=bundle_bytes,
        table_bytes=table_bytes,
        kept_bytes=kept_bytes,
        file_bytes=file_bytes,
        streamed_bytes=dense_bytes + table_bytes + sum(compute_held_bytes(inventory, assignment, "streamed").values()),
        resident_bytes=dense_bytes + sum(compute_held_bytes(inventory, assignment, "resident").values()),
    )


def compute_price(inventory: Inventory, assignment: Assignment) -> Price:
    """Compute the Price of encoding the model in `inventory` at the rungs in `assignment`."""
    layout = compute_checkpoint_layout(inventory, assignment)
    encoded_bytes = compute_encoded_bytes(inventory, assignment)
    top_terminals = {name: rung.terminals[-1] for name, rung in assignment.items()}
    return build_price(
        inventory,
        assignment,
        encoded_bytes=encoded_bytes,
        bundle_bytes=encoded_bytes if top_terminals == assignment else compute_encoded_bytes(inventory, top_terminals),
        table_bytes=sum(spec.nbytes for spec in layout[CODEBOOKS_FILE].values()),
        file_bytes=sum(map(compute_file_bytes, layout.values())),
    )
