"""Slicing units at cell boundaries, and reassembling slices. Both copy cells bit for bit, without re-encoding."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tessera.errors import FormatError
from tessera.format.rungs import Rung
from tessera.format.unit import CELL_SCALE_INDEX_BYTES, Origin, Region, Unit
from tessera.kernels.code import CELL_SIZE, CELL_WORDS, count_cells

type CellSlices = tuple[slice, slice]  # indexes a unit's grid of cells


def _intersect_axis(axis: range, other: range) -> slice:
    """Return the cells of `axis` that overlap `other`, relative to the first cell of `axis`."""
    start = max(axis.start, other.start)
    stop = min(axis.stop, other.stop)
    if start >= stop:
        return slice(0, 0)
    return slice((start - axis.start) // CELL_SIZE, count_cells(stop - axis.start))


def _intersect_region(region: Region, other: Region) -> CellSlices:
    """Return the cells of `region` that overlap `other`, relative to the first cell of `region`."""
    return _intersect_axis(region[0], other[0]), _intersect_axis(region[1], other[1])


def is_region_covered(regions: Iterable[Region], rows: range, columns: range) -> bool:
    """Return whether the union of `regions` contains all of `rows` x `columns`."""
    regions = sorted(regions, key=lambda region: region[1].start)
    # Coverage can only shrink at a row where a region ends, so it suffices to sweep those rows and the first.
    for row in {rows.start, *(region_rows.stop for region_rows, _ in regions if region_rows.stop in rows)}:
        next_column = columns.start
        for region_rows, region_columns in regions:
            if row in region_rows and next_column in region_columns:
                next_column = region_columns.stop
        if next_column < columns.stop:
            return False
    return True


def _get_rate_grid(unit: Unit) -> NDArray[np.uint8]:
    """Return a view of `unit.rates` as [row_block_count, column_block_count]."""
    return unit.rates.reshape(count_cells(unit.rows), -1)


def _get_plane_views(unit: Unit, cell_slices: CellSlices) -> list[NDArray[Any]]:
    """Return views of everything that `unit` stores for `cell_slices`, except the rates."""
    row_blocks, column_blocks = cell_slices
    rates = _get_rate_grid(unit)
    # Cells are stored in row-major order, so the selected cells of each row block are contiguous in the body.
    word_ends = CELL_WORDS * rates.cumsum(dtype=np.int64).reshape(rates.shape)
    first_cell_words = CELL_WORDS * rates[row_blocks, column_blocks.start].astype(np.int64)
    starts = word_ends[row_blocks, column_blocks.start] - first_cell_words
    stops = word_ends[row_blocks, column_blocks.stop - 1]
    views: list[NDArray[Any]] = [
        unit.row_scales.reshape(-1, CELL_SIZE)[row_blocks],
        unit.column_scales.reshape(-1, CELL_SIZE)[column_blocks] if unit.rung.family.rotated else unit.column_scales,
        *(unit.body[start:stop] for start, stop in zip(starts, stops, strict=True)),
    ]
    if unit.scale_indices is not None:
        scale_indices = unit.scale_indices.reshape(rates.shape[0], CELL_SIZE, rates.shape[1], -1)
        views.append(scale_indices[row_blocks, :, column_blocks])
    return views


def _copy_views(pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], may_overlap: bool) -> None:
    """Copy each (destination, source) in `pairs`. If `may_overlap`, check that no copy contradicted another."""
    for destination, source in pairs:
        destination[...] = source
    if may_overlap and not all(np.array_equal(destination, source) for destination, source in pairs):
        raise FormatError("Two slices of one unit disagree where they overlap. Shard the checkpoint again.")


def _gather_stage(parts: Sequence[Unit], region: Region) -> Unit:
    """Assemble `region` from `parts`, which are single-stage units that all overlap it."""
    first = parts[0]
    rows, columns = map(len, region)
    row_block_count = count_cells(rows)
    column_block_count = count_cells(columns)
    may_overlap = len(parts) > 1
    overlaps = [
        (part, _intersect_region(region, part.region), _intersect_region(part.region, region)) for part in parts
    ]

    # The rates come first, since they determine each cell's offset in the body.
    rates = np.zeros((row_block_count, column_block_count), np.uint8)
    rate_pairs = [(rates[destination], _get_rate_grid(part)[source]) for part, destination, source in overlaps]
    _copy_views(rate_pairs, may_overlap)
    stage = Unit(
        first.rung,
        rows,
        columns,
        first.encoder,
        first.codebook,
        rates=rates.ravel(),
        row_scales=np.zeros(row_block_count * CELL_SIZE, np.int16),
        column_scales=np.zeros(column_block_count * CELL_SIZE if first.rung.family.rotated else 1, np.int16),
        body=np.zeros(CELL_WORDS * int(rates.sum()), np.int32),
        scale_indices=None if first.scale_indices is None else np.zeros(rates.size * CELL_SCALE_INDEX_BYTES, np.uint8),
    )
    plane_pairs = [
        pair
        for part, destination, source in overlaps
        for pair in zip(_get_plane_views(stage, destination), _get_plane_views(part, source), strict=True)
    ]
    _copy_views(plane_pairs, may_overlap)
    return stage


def gather_region(parts: Sequence[Unit], rows: range, columns: range) -> Unit:
    """Assemble a region of a matrix as one unit.

    Args:
        parts: The matrix's whole unit, or slices of it that cover the region.
        rows: The region's rows in the whole matrix, aligned to cell boundaries.
        columns: The region's columns, likewise.

    Returns:
        The part itself if it is exactly the region, and otherwise a copy without an `origin`.

    Raises:
        FormatError: Two of `parts` differ where they overlap.
    """
    region = (rows, columns)
    parts = [part for part in parts if all(axis.stop for axis in _intersect_region(region, part.region))]
    if len(parts) == 1 and parts[0].region == region:
        return parts[0]
    parts_by_stage = zip(*(part.stages for part in parts), strict=True)
    first_stage, *residual_stages = (_gather_stage(stage_parts, region) for stage_parts in parts_by_stage)
    return replace(first_stage, rung=parts[0].rung, residual_stages=tuple(residual_stages))


def drop_absent_terminals(rung: Rung) -> Rung:
    """Return `rung` without the terminals above the selected one: a slice cannot declare truncated stages."""
    stage_count = len(rung.stages)
    return replace(rung, ladder=rung.ladder[:stage_count] if stage_count > 1 else ())


def slice_unit(unit: Unit, seal: str, rows: range, columns: range) -> Unit:
    """Return `rows` x `columns` of `unit` as a slice that can be serialized. Its origin records the unit's `seal`."""
    origin = Origin(rows.start, columns.start, unit.rows, unit.columns, bytes.fromhex(seal))
    part = gather_region([unit], rows, columns)
    return replace(part, rung=drop_absent_terminals(unit.rung), origin=origin, absent_bytes=0)
