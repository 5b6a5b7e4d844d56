"""The CUDA backend: selects a kernel route by device, weight representation and batch size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from tessera.kernels.code import CELL_SIZE
from tessera.kernels.cuda import blackwell, portable
from tessera.kernels.cuda.batch import Batch, build_dense_batch, build_routed_batch
from tessera.kernels.cuda.device import DeviceProperties
from tessera.kernels.cuda.fused_ops import InputSource
from tessera.kernels.cuda.partial_sums import PartialSums, transform_output
from tessera.kernels.cuda.precompile import compile_in_parallel
from tessera.kernels.cuda.rotations import transform_input
from tessera.kernels.reference import GRID_DTYPES
from tessera.kernels.stack import Nvfp4Tile, PackedStream, PackedWeights

if TYPE_CHECKING:
    from tessera.kernels.cuda.slabs.dispatch import SlabKernels

# Measured crossovers. Larger batches take a GEMM on a dequantized tile.
MAX_DIRECT_TOKENS = 128  # the slab kernels, which read the stream
MAX_PORTABLE_DIRECT_TOKENS = 64  # the portable kernel, reading the stream
MAX_SPLIT_K_TOKENS = 64  # the portable kernel, reading a resident tile
MIN_LARGE_WEIGHT_COUNT = 2**24  # a module with this many weights has twice MAX_DIRECT_TOKENS

MAX_ROUTED_TILE_WIDTH = 128  # wider tiles would be mostly empty at loads of about 100 tokens per expert
MAX_WORKSPACE_BYTES = 2**28
# By grid, the suffix of a route that multiplies 16-bit operands.
WIDENED_SUFFIXES = {"e2m1": "-emulated", "e4m3": "-widened", "int8": "-widened", "bf16": ""}
PRECOMPILED_CONFIGURATIONS: set[object] = set()


class CudaBackend:
    """Multiplies by one module's packed weights on a CUDA device.

    Args:
        packed: The weights. A stream is repacked if the slab kernels support its codes.
        resident: Whether to dequantize a stream once, here, and keep the tile in its stead.
        gpu: The device that holds `packed`.
    """

    def __init__(self, packed: PackedWeights, resident: bool, gpu: DeviceProperties) -> None:
        if packed.codebook.grid == "int8" and packed.padded_columns > portable.MAX_INT32_COLUMNS:
            gpu = replace(gpu, use_tuned_kernels=False)  # only the portable kernel bounds the length of its int32 sums
        self.packed = packed
        self.gpu = gpu
        self.resident = resident
        self.slab_kernels: SlabKernels | None = None
        grid_dtype = GRID_DTYPES[packed.codebook.grid]
        self.operand_dtype = grid_dtype if gpu.supports_fp8 or grid_dtype == torch.int8 else torch.bfloat16
        stream = packed.weights
        if not isinstance(stream, PackedStream):
            return
        with torch.cuda.device_of(stream.words):
            if gpu.use_tuned_kernels:
                from tessera.kernels.cuda.slabs import dispatch  # imports Gluon, which is experimental

                tile_dtype = grid_dtype if resident else self.operand_dtype
                self.slab_kernels = dispatch.SlabKernels.from_stream(packed, stream, tile_dtype, gpu)
                self.packed = self.slab_kernels.packed if self.slab_kernels else packed
            if resident:
                tile = packed.row_scales.new_empty(packed.row_scales.numel(), packed.padded_columns, dtype=grid_dtype)
                self.dequantize(0, tile)
                self.packed = replace(packed, weights=tile)
                self.slab_kernels = None
            if stream.words.is_cuda:
                self._precompile_kernels()

    def _precompile_kernels(self) -> None:
        """Launch all probe batches in parallel, unless a module with the same configuration already has."""
        packed = self.packed
        kernels = self.slab_kernels
        codes = kernels and tuple(tables.codes for tables in kernels.tables_by_width.values())
        shape = packed.expert_count, packed.padded_rows, packed.columns, packed.bias is None
        configuration = packed.codebook.grid, shape, codes, self.resident, self.gpu, packed.row_scales.device
        if configuration in PRECOMPILED_CONFIGURATIONS:
            return
        PRECOMPILED_CONFIGURATIONS.add(configuration)
        x = packed.row_scales.new_zeros(max(self.probe_token_counts), packed.columns, dtype=torch.bfloat16)
        choices = None if packed.expert_count == 1 else x.new_zeros(len(x), dtype=torch.int64)
        torch.cuda.synchronize()  # the threads launch on the default stream
        probes = [(x[:count], None if choices is None else choices[:count]) for count in self.probe_token_counts]
        compile_in_parallel([partial(self.multiply, *probe) for probe in probes])
        torch.cuda.synchronize()

    @property
    def max_direct_tokens(self) -> int:
        """The largest dense batch that does not take the GEMM on a dequantized tile."""
        if self.slab_kernels:
            is_large = self.packed.padded_rows * self.packed.padded_columns >= MIN_LARGE_WEIGHT_COUNT
            return MAX_DIRECT_TOKENS * (2 if is_large else 1)
        return MAX_SPLIT_K_TOKENS if isinstance(self.packed.weights, Tensor) else MAX_PORTABLE_DIRECT_TOKENS

    @property
    def probe_token_counts(self) -> tuple[int, ...]:
        """Batch sizes that together launch every kernel variant."""
        direct_counts = self.slab_kernels.tile_widths if self.slab_kernels else (1, 17, 33, 65)
        if self.packed.expert_count > 1:  # invert the choice of tile width in _build_batch
            widths = [width for width in direct_counts if width <= MAX_ROUTED_TILE_WIDTH]
            return tuple(sorted({1, *(max(width * self.packed.expert_count // 2, 1) for width in widths)}))
        min_gemm_tokens = self.max_direct_tokens + 1
        gemm_counts = [min_gemm_tokens]
        if self.gpu.use_hopper_kernels:
            from tessera.kernels.cuda.hopper import gemm

            gemm_counts = gemm.list_probe_token_counts(min_gemm_tokens, self.packed.padded_rows, self.gpu)
        return tuple(sorted({*direct_counts, self.max_direct_tokens, *gemm_counts}))

    def dequantize(self, first_row: int, tile: Tensor) -> None:
        """Fill `tile` [row count, padded columns] with the rows from `first_row` on, both in whole cells."""
        if self.slab_kernels:
            self.slab_kernels.dequantize(first_row, tile)
        else:
            portable.dequantize(self.packed, first_row, tile)

    def _build_batch(self, x: Tensor, choices: Tensor | None, select_tile_width: Callable[[int], int]) -> Batch:
        if choices is None:
            return build_dense_batch(len(x), select_tile_width(len(x)))
        # With tiles of twice the mean load, nearly every expert needs only one.
        expert_count = self.packed.expert_count
        tile_width = select_tile_width(min(triton.cdiv(2 * len(choices), expert_count), MAX_ROUTED_TILE_WIDTH))
        return build_routed_batch(choices, expert_count, tile_width, self.gpu)

    def _build_portable_batch(self, x: Tensor, choices: Tensor | None, max_tile_width: int) -> Batch:
        return self._build_batch(x, choices, lambda count: min(max(triton.next_power_of_2(count), 16), max_tile_width))

    def _multiply_split_k(
        self, x: Tensor, choices: Tensor | None, tile: Tensor | None, source: InputSource | None
    ) -> tuple[int, PartialSums]:
        """Multiply by `tile`, or else the packed weights, in a split-K kernel. Return the operand bits and product."""
        slab_kernels = self.slab_kernels if tile is None else None
        if slab_kernels:
            batch = self._build_batch(x, choices, slab_kernels.select_tile_width)
            operand_dtype, layout = slab_kernels.get_operand_format(batch.tile_width)
        else:
            batch = self._build_portable_batch(x, choices, 64 if tile is None else 128)
            operand_dtype = torch.bfloat16 if tile is None else self.operand_dtype
            layout = "row_major"
        # The GEMV widens E4M3 activations to FP16 in registers.
        activation_dtype = torch.float8_e4m3fn if operand_dtype == torch.float16 else operand_dtype
        activations, token_scales = transform_input(x, self.packed, batch, self.gpu, activation_dtype, layout, source)
        if slab_kernels:
            partial_sums = slab_kernels.multiply(activations, batch, x.dtype)
        else:
            partial_sums = portable.multiply_split_k(activations, tile, self.packed, batch, self.gpu)
        product = PartialSums(partial_sums, token_scales, self.packed, batch, x.dtype)
        return 8 * operand_dtype.itemsize, product

    def _iter_dequantized_tiles(self, max_bytes: float) -> Iterator[tuple[int, Tensor]]:
        """Yield (first row, tile) for row ranges of about `max_bytes`, which reuse one workspace.

        The workspace comes from torch's caching allocator, which gives each layer the block that the previous layer
        freed, and separates CUDA streams and graphs.
        """
        packed = self.packed
        if isinstance(packed.weights, Tensor):
            yield 0, packed.weights
            return
        row_count = packed.padded_rows
        pass_count = max(1, math.ceil(row_count * packed.padded_columns * self.operand_dtype.itemsize / max_bytes))
        rows_per_pass = triton.cdiv(row_count // CELL_SIZE, pass_count) * CELL_SIZE
        workspace = packed.row_scales.new_empty(rows_per_pass, packed.padded_columns, dtype=self.operand_dtype)
        for first_row in range(0, row_count, rows_per_pass):
            tile = workspace[: row_count - first_row]
            self.dequantize(first_row, tile)
            yield first_row, tile

    def _multiply_dequantized(self, x: Tensor, source: InputSource | None) -> tuple[int, PartialSums | Tensor]:
        """Multiply a large dense batch by dequantized tiles. Return the operand bits and the product."""
        if not self.gpu.use_hopper_kernels:
            _, tile = next(self._iter_dequantized_tiles(math.inf))
            return self._multiply_split_k(x, None, tile, source)
        from tessera.kernels.cuda.hopper import gemm  # imports Gluon

        batch = build_dense_batch(len(x), gemm.TILE_WIDTH)
        activations, token_scales = transform_input(x, self.packed, batch, self.gpu, self.operand_dtype, source=source)
        y = x.new_empty(len(x), self.packed.padded_rows)
        for first_row, tile in self._iter_dequantized_tiles(MAX_WORKSPACE_BYTES):
            gemm.multiply(activations, token_scales, tile, first_row, self.packed, self.gpu, y)
        return 8 * self.operand_dtype.itemsize, y

    def _format_route(self, is_routed: bool, is_large_batch: bool, operand_bits: int) -> str:
        """Return the route's name in contracts/routes.json."""
        if self.resident:
            route = "grouped-resident" if is_routed else "resident"
        elif is_large_batch:
            route = "decode"
        else:
            route = "grouped" if is_routed else "direct"
        if self.gpu.use_hopper_kernels:
            is_tuned = isinstance(self.packed.weights, Tensor) or self.slab_kernels is not None
        else:
            is_tuned = self.slab_kernels is not None and not is_large_batch
        prefix = "" if is_tuned else "portable-"
        suffix = WIDENED_SUFFIXES[self.packed.codebook.grid] if operand_bits == 16 else ""
        return prefix + route + suffix

    def multiply(self, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
        """Apply the linear operation.

        Args:
            x: [tokens, columns].
            choices: Expert indices, equally many for each token in order, or None for a dense module.

        Returns:
            The route's name, and [tokens or choices, spanned or padded rows] in the dtype of `x`.
        """
        route, product = self.start_multiply(x, choices)
        with torch.cuda.device_of(x):
            return route, transform_output(product, self.gpu)

    def start_multiply(
        self, x: Tensor, choices: Tensor | None, source: InputSource | None = None
    ) -> tuple[str, PartialSums | Tensor]:
        """Like `multiply`, but omit an output transform that is a kernel of its own. transform_input takes `source`."""
        if x.stride(1) != 1:
            x = x.contiguous()
        weights = self.packed.weights
        is_large_batch = choices is None and len(x) > self.max_direct_tokens
        is_e2m1_stream = isinstance(weights, PackedStream) and self.packed.codebook.grid == "e2m1"
        has_nvfp4_operands = isinstance(weights, Nvfp4Tile) or (is_e2m1_stream and is_large_batch)
        product: PartialSums | Tensor
        with torch.cuda.device_of(x):
            if has_nvfp4_operands and self.gpu.supports_nvfp4:
                operand_bits = 4
                packed = self.slab_kernels.restore_stored_order() if self.slab_kernels else self.packed
                product = blackwell.multiply(x, packed, self._build_portable_batch(x, choices, 128), self.gpu, source)
            elif is_large_batch:
                operand_bits, product = self._multiply_dequantized(x, source)
            else:
                tile = weights if isinstance(weights, Tensor) else None
                operand_bits, product = self._multiply_split_k(x, choices, tile, source)
        return self._format_route(choices is not None, is_large_batch, operand_bits), product
