"""The CPU backend. A CPU has no FP8 or FP4 matmul, so every family is multiplied as exact BF16 values."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tessera.kernels import columns
from tessera.kernels.code import CELL_SIZE, GRID_BYTES, SCALE_BLOCK_SIZE, Codebook, count_cells
from tessera.kernels.cpu import loops
from tessera.kernels.cpu.loops import Array
from tessera.kernels.cpu.threads import set_numba_thread_count
from tessera.kernels.reference import GRID_DTYPES, CodedMatrix
from tessera.kernels.stack import Nvfp4Tile, PackedStream, PackedWeights, build_cell_entries, flatten_codebook

MAX_DIRECT_TOKENS = 6  # larger batches use torch's GEMM on a decoded tile
WORKSPACE_WEIGHTS = 2**23  # decoded at a time
# With these instructions, two BF16 matmuls take under half the time of one in float32. Without them, far longer.
HAS_FAST_BF16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
E4M3_VALUES = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).bfloat16()
E2M1_VALUES = E4M3_VALUES.new_tensor(columns.E2M1_VALUES)
# For each codebook, and so for each load, the kinds of module of which one has been multiplied whole in a check.
CHECKED_MODULE_KINDS: WeakKeyDictionary[Codebook, set[object]] = WeakKeyDictionary()


class _StreamArrays(NamedTuple):
    """The arguments that describe a stream to `loops.decode_tile` and `loops.multiply_stream`."""

    words: Array
    entries: Array
    table: Array
    codes: Array


def view_as_unsigned(tensor: Tensor) -> Array:
    """View `tensor` as an unsigned NumPy array, which is how the Numba loops take every dtype but float32."""
    return tensor.view({1: torch.uint8, 2: torch.uint16, 4: torch.uint32}[tensor.itemsize]).numpy()


def _look_up_bytes(indices: Tensor, table: Tensor) -> Tensor:
    """Return table[indices], for two-dimensional `indices` of one byte each."""
    values = table.new_empty(indices.shape)
    loops.look_up_bytes(view_as_unsigned(indices), view_as_unsigned(table), view_as_unsigned(values))
    return values


def _look_up_nibbles(packed_indices: Tensor, table: Tensor) -> Tensor:
    """Look both nibbles of each byte of `packed_indices` up in the bfloat16 `table`, with the low nibble first."""
    pair_table = torch.cartesian_prod(table, table).flip(1)
    return _look_up_bytes(packed_indices, pair_table.view(torch.int32)[:, 0]).view(torch.bfloat16)


def _apply_block_scales(values: Tensor, block_scales: Tensor) -> Tensor:
    return values.view(len(values), -1, SCALE_BLOCK_SIZE).mul_(block_scales[..., None]).flatten(1)


def _get_stream_arrays(words: Tensor, entries: Tensor, codebook: Codebook) -> _StreamArrays:
    flat_codebook = flatten_codebook(codebook, words.device)
    table = view_as_unsigned(flat_codebook.values)
    codes = view_as_unsigned(flat_codebook.codes)
    return _StreamArrays(view_as_unsigned(words), entries.numpy(), table, codes)


def _decode_resident_tile(packed: PackedWeights, stream: PackedStream) -> Tensor:
    """Decode the `stream` of `packed`, which has no block scales, to [expert_count * R, C] in the grid's dtype."""
    grid = packed.codebook.grid
    arrays = _get_stream_arrays(stream.words, stream.entries, packed.codebook)
    # Unlike torch, NumPy asks for huge pages, which avoids most page faults.
    tile = np.empty((packed.row_scales.numel(), packed.padded_columns), f"u{GRID_BYTES[grid]}")
    if tile.itemsize == 1:
        table = view_as_unsigned(flatten_codebook(packed.codebook, stream.words.device).grid_values)
        loops.decode_byte_tile(*arrays._replace(table=table.astype(np.uint16)), tile)
    else:
        loops.decode_tile(*arrays, tile)
    return torch.from_numpy(tile).view(GRID_DTYPES[grid])


def decode_grid_values(matrix: CodedMatrix) -> Tensor:
    """Decode `matrix` to float32 [R, C], bit-identical to `reference.decode_grid_values`."""
    set_numba_thread_count()
    values = matrix.row_scales.new_empty(len(matrix.row_scales), len(matrix.column_scales))
    arrays = _get_stream_arrays(matrix.words, build_cell_entries(matrix.rates), matrix.codebook)
    loops.decode_tile(*arrays, view_as_unsigned(values))
    return values.float()


class CpuBackend:
    """Implements `linear.KernelBackend` with Numba loops and torch's GEMM.

    Args:
        packed: The module's weights, on the CPU.
        resident: Whether to replace a compressed stream with its decoded tile now.
    """

    probe_token_counts = (1, MAX_DIRECT_TOKENS + 1)
    computes_last_blocks_only = False  # the other rows of the output are then undefined

    def __init__(self, packed: PackedWeights, resident: bool) -> None:
        self.packed = packed
        set_numba_thread_count()
        if resident and isinstance(packed.weights, PackedStream):
            self.packed = replace(packed, weights=_decode_resident_tile(packed, packed.weights))

    def run_check(self, check: Callable[[Self], object]) -> Self:
        """Apply the load-time `check`, which compares the last row block of each member, and return this backend.

        The first module of each shape and format is multiplied whole. Later ones compute only the compared rows.
        """
        packed = self.packed
        checked_kinds = CHECKED_MODULE_KINDS.setdefault(packed.codebook, set())
        kind = type(packed.weights), packed.member_rows, packed.columns
        probe = copy(self)
        probe.computes_last_blocks_only = kind in checked_kinds
        check(probe)
        checked_kinds.add(kind)
        return self

    def _split_rows(self, start: int, stop: int) -> list[slice]:
        """Split an expert's rows, from `start` to `stop`, into whole row blocks that fit WORKSPACE_WEIGHTS."""
        if self.computes_last_blocks_only:
            member_ends = accumulate(CELL_SIZE * count_cells(row_count) for row_count in self.packed.member_rows)
            return [slice(start + end - CELL_SIZE, start + end) for end in member_ends]
        step = max(1, WORKSPACE_WEIGHTS // (CELL_SIZE * self.packed.padded_columns)) * CELL_SIZE
        return [slice(first_row, min(first_row + step, stop)) for first_row in range(start, stop, step)]

    @property
    def _grid_id(self) -> int:
        return loops.GRID_IDS[self.packed.codebook.grid]

    def _slice_stream(self, stream: PackedStream, rows: slice) -> _StreamArrays:
        entries = stream.entries[rows.start // CELL_SIZE : rows.stop // CELL_SIZE]
        return _get_stream_arrays(stream.words, entries, self.packed.codebook)

    def dequantize_rows(self, rows: slice) -> Tensor:
        """Return the tile's `rows`, whole row blocks, as bfloat16 [row_count, C] with block scales applied."""
        weights = self.packed.weights
        if isinstance(weights, Tensor) and weights.dtype == torch.bfloat16:
            return weights[rows]
        if isinstance(weights, Nvfp4Tile):
            values = _look_up_nibbles(weights.nibbles[rows], E2M1_VALUES)
            return _apply_block_scales(values, _look_up_bytes(weights.scales[rows], E4M3_VALUES))
        values = torch.empty(rows.stop - rows.start, self.packed.padded_columns, dtype=torch.bfloat16, device="cpu")
        if isinstance(weights, Tensor):
            loops.widen_tile(view_as_unsigned(weights[rows]), self._grid_id, view_as_unsigned(values))
            return values
        loops.decode_tile(*self._slice_stream(weights, rows), view_as_unsigned(values))
        if weights.scale_indices is None:
            return values
        scale_table = values.new_tensor(self.packed.codebook.block_scales)
        return _apply_block_scales(values, _look_up_nibbles(weights.scale_indices[rows], scale_table))

    def _multiply_direct(self, activations: Tensor, rows: slice) -> Array:
        """Return float32 [token_count, row_count]: a GEMV of the tile's `rows` with each bfloat16 activation."""
        weights = self.packed.weights
        x = activations.float().numpy()
        sums = np.empty((len(activations), rows.stop - rows.start), np.float32)
        if isinstance(weights, PackedStream) and weights.scale_indices is None:
            loops.multiply_stream(x, *self._slice_stream(weights, rows), sums)
        elif isinstance(weights, Tensor) and weights.itemsize == 1:
            loops.multiply_byte_tile(x, view_as_unsigned(weights[rows]), self._grid_id, sums)
        else:
            loops.multiply_tile(x, view_as_unsigned(self.dequantize_rows(rows)), sums)
        return sums

    def _transform_input(self, x: Tensor, expert_index: int) -> tuple[Tensor, Array]:
        """Scale, rotate and quantize `x` to bfloat16 [token_count, C], and return its float32 token scales too."""
        packed = self.packed
        activations = x.new_empty(len(x), packed.padded_columns, dtype=torch.bfloat16)
        token_scales = np.empty(len(x), np.float32)
        loops.transform_input(
            x.float().contiguous().numpy(),
            packed.column_scales[expert_index].float().numpy(),
            packed.codebook.rotated,
            self._grid_id,
            view_as_unsigned(activations),
            token_scales,
        )
        return activations, token_scales

    def _multiply_expert(self, x: Tensor, expert_index: int) -> Tensor:
        """Map `x` [token_count, columns] to [token_count, spanned_rows] with one expert's weights."""
        packed = self.packed
        start = expert_index * packed.padded_rows
        activations, token_scales = self._transform_input(x, expert_index)
        bias = np.zeros(packed.padded_rows, np.float32) if packed.bias is None else packed.bias.numpy()
        output = x.new_empty(len(x), packed.spanned_rows)
        for rows in self._split_rows(start, start + packed.padded_rows):
            y = x.new_empty(len(x), min(rows.stop, start + packed.spanned_rows) - rows.start, dtype=torch.float32)
            row_scales = packed.row_scales.view(-1)[rows].float().numpy()
            epilogue = token_scales, row_scales, bias[rows.start - start :], packed.codebook.rotated, y.numpy()
            if len(x) <= MAX_DIRECT_TOKENS:
                loops.transform_output(self._multiply_direct(activations, rows), *epilogue)
            elif HAS_FAST_BF16:
                # torch accumulates in float32 but rounds its result to BF16. A second GEMM recovers the remainder.
                tile = self.dequantize_rows(rows).T
                high = activations @ tile
                low = torch.addmm(high, activations, tile, beta=-1)
                loops.transform_split_output(view_as_unsigned(high), view_as_unsigned(low), *epilogue)
                del low
            else:
                loops.transform_output((activations.float() @ self.dequantize_rows(rows).float().T).numpy(), *epilogue)
            if y.shape == output.shape:
                return y.to(x.dtype)
            output[:, rows.start - start : rows.stop - start] = y
        return output

    @torch.autocast("cpu", enabled=False)
    def multiply(self, x: Tensor, choices: Tensor | None) -> tuple[str, Tensor]:
        """Return the route's name and the product of `x` with the experts in `choices`; see `KernelBackend`."""
        set_numba_thread_count()
        is_streamed = isinstance(self.packed.weights, PackedStream)
        if choices is None:
            streamed_route = "cpu-direct" if len(x) <= MAX_DIRECT_TOKENS else "cpu-decode"
            return streamed_route if is_streamed else "cpu-resident", self._multiply_expert(x, 0)

        choices_per_token = len(choices) // len(x)
        y = x.new_zeros(len(choices), self.packed.spanned_rows)
        for expert_index in choices.unique().tolist():
            if 0 <= expert_index < self.packed.expert_count:
                choice_indices = (choices == expert_index).nonzero()[:, 0]
                y[choice_indices] = self._multiply_expert(x[choice_indices // choices_per_token], expert_index)
        return "cpu-grouped" if is_streamed else "cpu-grouped-resident", y
