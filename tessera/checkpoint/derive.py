"""Deriving a checkpoint from another without encoding: a repack, a ladder's terminal, or rank slices.

Nothing here imports torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self, cast

from tessera.checkpoint.export import seal_checkpoint
from tessera.checkpoint.manifest import Manifest, Slicing
from tessera.checkpoint.output_directory import stage_output_directory
from tessera.checkpoint.ranks import TensorParallelPartitioner
from tessera.checkpoint.reader import Checkpoint
from tessera.checkpoint.sealed import format_rank_file_name, format_slice_name, parse_unit_name
from tessera.errors import InputError
from tessera.format.accountant import CODEBOOKS_FILE, assign_shards
from tessera.format.plans import get_uniform_rung
from tessera.format.rungs import Q256_PER_BIT, Rung
from tessera.format.slices import drop_absent_terminals
from tessera.format.tensorfile import TensorSpec, compute_file_bytes, write_tensors
from tessera.format.unit import Region, Unit, serialize_unit


@dataclass(frozen=True)
class _LazyUnit:
    """A unit whose size is known in advance, and whose bytes are produced only when it is written."""

    size_bytes: int
    get_data: Callable[[], bytes | memoryview]

    @classmethod
    def from_view(cls, view: memoryview) -> Self:
        return cls(len(view), lambda: view)


def _write_derived_checkpoint(
    checkpoint: Checkpoint, output_directory: Path, manifest: Manifest, units: Mapping[str, _LazyUnit]
) -> Manifest:
    """Write `units`, keyed by tensor name, with the other tensors and files of `checkpoint`, and seal `manifest`."""
    common_specs = {name: checkpoint.specs[name] for name in checkpoint.kept_tensor_names}
    rank_specs: list[dict[str, TensorSpec]] = [{} for _ in range(manifest.ranks)] if manifest.ranks > 1 else []
    for tensor, unit in units.items():
        _, rank = parse_unit_name(tensor)
        specs = common_specs if rank is None else rank_specs[rank]
        specs[tensor] = TensorSpec("U8", (unit.size_bytes,))
    indexed_files = assign_shards(common_specs)
    unindexed_files = {format_rank_file_name(rank, manifest.ranks): specs for rank, specs in enumerate(rank_specs)}
    unindexed_files[CODEBOOKS_FILE] = {name: checkpoint.specs[name] for name in checkpoint.codebook_tensor_names}
    layout = indexed_files | unindexed_files

    def get_data(tensor: str) -> bytes | memoryview:
        return units[tensor].get_data() if tensor in units else checkpoint.data[tensor]

    with stage_output_directory(output_directory, sum(map(compute_file_bytes, layout.values()))) as staging_directory:
        for file_name, specs in layout.items():
            write_tensors(staging_directory / file_name, specs, get_data)
        return seal_checkpoint(
            staging_directory, manifest, indexed_files, unindexed_files, checkpoint.config, checkpoint.side_files
        )


def repack(checkpoint: Checkpoint, output_directory: Path) -> Manifest:
    """Copy `checkpoint` to `output_directory` without its `extra_files`, and return the copy's manifest.

    Raises:
        InputError: `checkpoint` is in tessera-quant's format, or `output_directory` cannot be used.
    """
    if not checkpoint.is_sealed:
        raise InputError(
            f"{checkpoint.directory} was written by tessera-quant, and seals no files. Delete them in place."
        )
    units = {
        tensor: _LazyUnit.from_view(checkpoint.data[tensor]) for parts in checkpoint.units.values() for tensor in parts
    }
    return _write_derived_checkpoint(checkpoint, output_directory, checkpoint.manifest, units)


def _find_terminal(checkpoint: Checkpoint, rung: Rung, bits: float) -> Rung:
    """Return the terminal at `bits` per weight, among those that are present in a unit at `rung`."""
    if not rung.ladder:
        raise InputError(
            f"{checkpoint.directory} is not a ladder, so it cannot be truncated. Make one with `encode --ladder`."
        )
    present_terminals = rung.terminals[: len(rung.stages)]
    for terminal in present_terminals:
        if abs(Q256_PER_BIT * bits - terminal.q256) <= 0.5:
            return terminal
    valid_bits = ", ".join(f"{terminal.q256 / Q256_PER_BIT:g}" for terminal in present_terminals)
    raise InputError(f"{checkpoint.directory} has no terminal at {bits:g} bits. Use one of: {valid_bits}.")


def truncate(checkpoint: Checkpoint, output_directory: Path, bits: float) -> Manifest:
    """Write the terminal at `bits` per weight of the ladder `checkpoint` to `output_directory`.

    Returns:
        The new checkpoint's manifest.

    Raises:
        InputError: `checkpoint` is sliced or has no such terminal, or `output_directory` cannot be used.
    """
    if checkpoint.manifest.slicing:
        raise InputError(
            f"{checkpoint.directory} is in rank slices. Truncate the whole checkpoint, and then shard the result."
        )
    rungs = {name: _find_terminal(checkpoint, rung, bits) for name, rung in checkpoint.manifest.rungs.items()}
    units = {}
    for name, parts in checkpoint.units.items():
        for tensor, unit in parts.items():
            prefix_bytes = unit.terminal_bytes[len(rungs[name].stages) - 1]
            units[tensor] = _LazyUnit.from_view(checkpoint.data[tensor][:prefix_bytes])
    return _write_derived_checkpoint(checkpoint, output_directory, replace(checkpoint.manifest, rungs=rungs), units)


def slice_for_ranks(checkpoint: Checkpoint, output_directory: Path, rank_count: int, expert_parallel: bool) -> Manifest:
    """Write a copy of `checkpoint` in which each tensor-parallel rank has a file of its own slices.

    Args:
        checkpoint: A whole checkpoint in Tessera's format.
        output_directory: A new or empty directory.
        rank_count: The tensor-parallel size.
        expert_parallel: Whether each rank takes whole experts, rather than a slice of every expert.

    Returns:
        The new checkpoint's manifest.

    Raises:
        InputError: `checkpoint` cannot be sliced for `rank_count` ranks, or `output_directory` cannot be used.
    """
    if not checkpoint.is_sealed:
        raise InputError(
            f"{checkpoint.directory} was written by tessera-quant, and slices of its units cannot be stored. "
            "Serve it as it is: each rank slices the units at load."
        )
    if checkpoint.manifest.ranks > 1:
        raise InputError(
            f"{checkpoint.directory} is already in rank slices. Give the checkpoint that it was made from."
        )
    partitioner = TensorParallelPartitioner(checkpoint, rank_count, expert_parallel)

    def serialize_slice(name: str, region: Region) -> bytes:
        return serialize_unit(cast(Unit, partitioner.slice_region(name, region)))

    rungs = dict(checkpoint.manifest.rungs)
    units = {}
    for name in rungs:
        if partitioner.is_replicated(name):
            units[f"{name}.unit"] = _LazyUnit.from_view(checkpoint.data[f"{name}.unit"])
            continue
        rungs[name] = drop_absent_terminals(rungs[name])
        for rank in range(rank_count):
            for index, region in enumerate(partitioner.list_aligned_regions(name, rank)):
                # Each slice is built twice, here for its size and later for its bytes, so that only one is in memory.
                size_bytes = partitioner.slice_region(name, region).terminal_bytes[-1]
                units[format_slice_name(name, rank, index)] = _LazyUnit(
                    size_bytes, partial(serialize_slice, name, region)
                )
    slicing = Slicing(
        ranks=rank_count,
        expert_parallel=partitioner.is_expert_parallel,
        whole=checkpoint.digest,
        whole_rung=str(get_uniform_rung(checkpoint.manifest.rungs) or ""),
        whole_encoded_bytes=checkpoint.compute_price().encoded_bytes,
    )
    manifest = replace(checkpoint.manifest, rungs=rungs, slicing=slicing)
    return _write_derived_checkpoint(checkpoint, output_directory, manifest, units)
