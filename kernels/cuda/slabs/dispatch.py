"""Holds a stream in the layout of the slab kernels, and selects GEMV or wgmma by tile width."""

from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tessera.kernels.cuda.batch import Batch
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.hopper import wgmma
from tessera.kernels.cuda.rotations import ActivationLayout
from tessera.kernels.cuda.slabs import gemv, grouped_gemv
from tessera.kernels.cuda.slabs.dequantize import dequantize_slabs
from tessera.kernels.cuda.slabs.layout import (
    SLAB_COLUMNS,
    SharedTables,
    count_cells_by_rate,
    plan_shared_tables,
    repack_stream,
    restore_stream,
)
from tessera.kernels.cuda.slabs.schedule import LaunchConfig, plan_launch
from tessera.kernels.stack import PackedStream, PackedWeights

MAX_TABLE_BYTES = 192 * 1024
NON_TABLE_BYTES = 3 * 1024  # for the KiB below SHARED_BASE, and for a small kernel on the same SM


@dataclass(frozen=True)
class SlabKernels:
    """The Gluon kernels that read a stream, bound to one module's weights.

    Attributes:
        packed: The weights, with their stream repacked.
        tile_tables: Lookup tables in the tile's dtype, for dequantization.
        tables_by_width: The lookup tables for each tile width of the GEMV and wgmma, in ascending order.
        work_shares: A host copy of the stream's, as [experts, row blocks].
        gemv_configs: A cache of launch configurations, by the number of active tiles and of warps.
    """

    packed: PackedWeights
    gpu: DeviceProperties
    tile_tables: SharedTables
    tables_by_width: dict[int, SharedTables]
    work_shares: np.ndarray
    gemv_configs: dict[tuple[int, int], LaunchConfig] = field(default_factory=dict)

    @classmethod
    def from_stream(
        cls, packed: PackedWeights, stream: PackedStream, tile_dtype: torch.dtype, gpu: DeviceProperties
    ) -> Self | None:
        """Repack `stream`, the weights of `packed`. Return None if the kernels do not support its codes.

        `tile_dtype` is the type that `dequantize` will write.
        """
        cell_counts = count_cells_by_rate(stream)
        plan_tables = cache(partial(plan_shared_tables, packed.codebook, cell_counts, stream.words.device))
        max_bytes = min(MAX_TABLE_BYTES, gpu.shared_bytes - NON_TABLE_BYTES)
        grid = packed.codebook.grid
        limits = {width: (gemv.select_table_dtype(grid, gpu, width), max_bytes) for width in gemv.TILE_CONFIGS}
        if gpu.use_hopper_kernels:
            limits |= {width: (tile_dtype, wgmma.count_free_bytes(width, gpu)) for width in wgmma.TILE_CONFIGS}
        tile_tables = plan_tables(tile_dtype, max_bytes)
        tables_by_width = {width: tables for width in sorted(limits) if (tables := plan_tables(*limits[width]))}
        if tile_tables is None or len(tables_by_width) < len(limits):
            return None
        work_shares = stream.work_shares.cpu().numpy().reshape(packed.expert_count, -1)
        return cls(replace(packed, weights=repack_stream(stream)), gpu, tile_tables, tables_by_width, work_shares)

    @property
    def wgmma_tile_widths(self) -> tuple[int, ...]:
        """The tile widths that take wgmma instead of the GEMV."""
        return tuple(wgmma.TILE_CONFIGS) if self.gpu.use_hopper_kernels else ()

    @property
    def tile_widths(self) -> list[int]:
        """All tile widths, in ascending order."""
        return list(self.tables_by_width)

    def select_tile_width(self, token_count: int) -> int:
        """Return the smallest tile width that holds `token_count` tokens, or else the largest."""
        return next((width for width in self.tile_widths if width >= token_count), self.tile_widths[-1])

    def restore_stored_order(self) -> PackedWeights:
        """Return a copy of the weights that the portable kernels can read."""
        assert isinstance(self.packed.weights, PackedStream)
        return replace(self.packed, weights=restore_stream(self.packed.weights))

    def dequantize(self, first_row: int, tile: Tensor) -> None:
        """Fill `tile`, which has the dtype of `tile_tables`, with the rows from `first_row` on."""
        dequantize_slabs(self.packed, self.tile_tables, self.gpu, first_row, tile)

    def get_operand_format(self, tile_width: int) -> tuple[torch.dtype, ActivationLayout]:
        """Return the dtype that the tensor cores multiply for `tile_width`, and the layout of the activations."""
        if tile_width in self.wgmma_tile_widths:
            return self.tile_tables.dtype, "wgmma"
        return gemv.select_operand_dtype(self.packed.codebook.grid, self.gpu), "mma"

    def multiply(self, activations: Tensor, batch: Batch, result_dtype: torch.dtype) -> Tensor:
        """Return the partial sums of `activations`, the items of `batch`, for a result of `result_dtype`."""
        packed = self.packed
        tables = self.tables_by_width[batch.tile_width]
        if batch.tile_width in self.wgmma_tile_widths:
            return wgmma.multiply(activations, packed, tables, batch, self.gpu, result_dtype)
        if grouped_gemv.accepts_batch(packed, batch, self.gpu):
            return grouped_gemv.multiply(activations, packed, tables, batch, self.gpu, result_dtype)
        key = batch.active_tile_count, gemv.TILE_CONFIGS[batch.tile_width].warp_count
        if key not in self.gemv_configs:
            slabs_per_row = packed.padded_columns // SLAB_COLUMNS
            self.gemv_configs[key] = plan_launch(self.work_shares, slabs_per_row, *key, self.gpu.sm_count)
        config = self.gemv_configs[key]
        return gemv.multiply(activations, packed, tables, batch, config, self.gpu, result_dtype)
