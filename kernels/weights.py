"""The interface that every kind of quantized weight implements, and dequantization in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from tessera.kernels import reference
from tessera.kernels.code import CELL_SIZE, Grid, count_cells
from tessera.kernels.cpu import backend as cpu_backend
from tessera.kernels.footprint import Extent
from tessera.kernels.reference import CodedMatrix, TrellisDecoder

CHUNK_WEIGHTS = 2**20  # dequantized at a time, because the reference needs tens of bytes for each weight


class QuantizedWeight(Protocol):
    """An immutable [rows, columns] weight matrix: a `CodedMatrix`, a `Ladder` or a `ColumnMatrix`."""

    @property
    def rows(self) -> int:
        """The number of output features, without padding."""

    @property
    def columns(self) -> int:
        """The number of input features, without padding."""

    @property
    def grid(self) -> Grid:
        """The number format of the decoded values."""

    @property
    def extent(self) -> Extent:
        """The dimensions and rates that determine the size in bytes."""

    @property
    def input_scale(self) -> float:
        """The largest factor by which an input is multiplied before it is quantized."""

    @property
    def stages(self) -> Sequence["QuantizedWeight"]:
        """The single-stage weights that sum to this one. Except in a ladder, that is the weight itself."""

    def to(self, device: torch.device) -> Self:
        """Return this weight with its tensors on `device`."""

    def slice_rows(self, start: int, row_count: int) -> Self:
        """Return a view of up to `row_count` rows from row `start`. Both must be multiples of 64."""

    def dequantize(self, decoder: TrellisDecoder | None = None) -> Tensor:
        """Return float32 [rows, columns] on the weight's device. `decoder` replaces the reference ring decoder."""

    def decode_native_layout(self, decoder: TrellisDecoder | None = None) -> tuple[Tensor, ...]:
        """Return the tensors that `weights.decode_native_layout` describes. `decoder` is as in `dequantize`."""

    def apply_linear(self, x: Tensor) -> Tensor:
        """Return x W^T for float32 `x` [token_count, columns], with `x` quantized as it is when served."""


@dataclass(frozen=True)
class Ladder:
    """A residual-quantized weight: the sum of its `stages`. It implements `QuantizedWeight`."""

    rows: int
    columns: int
    stages: tuple[CodedMatrix, ...]

    @property
    def grid(self) -> Grid:
        return self.stages[0].grid

    @property
    def extent(self) -> Extent:
        return Extent(self.rows, self.columns, tuple(stage.extent.rate_sums[0] for stage in self.stages))

    @property
    def input_scale(self) -> float:
        return self.stages[0].input_scale

    def to(self, device: torch.device) -> Self:
        return replace(self, stages=tuple(stage.to(device) for stage in self.stages))

    def slice_rows(self, start: int, row_count: int) -> Self:
        stages = tuple(stage.slice_rows(start, row_count) for stage in self.stages)
        return replace(self, rows=stages[0].rows, stages=stages)

    def dequantize(self, decoder: TrellisDecoder | None = None) -> Tensor:
        first, *residuals = (stage.dequantize(decoder) for stage in self.stages)
        return sum(residuals, first)

    def decode_native_layout(self, decoder: TrellisDecoder | None = None) -> tuple[Tensor, ...]:
        raise ValueError(f"A ladder of {len(self.stages)} stages has no native layout. Dequantize it instead.")

    def apply_linear(self, x: Tensor) -> Tensor:
        first, *residuals = (stage.apply_linear(x) for stage in self.stages)
        return sum(residuals, first)


def _iterate_chunks(weight: QuantizedWeight) -> Iterator[QuantizedWeight]:
    """Slice `weight` into whole row blocks of about CHUNK_WEIGHTS weights."""
    row_count = CELL_SIZE * count_cells(CHUNK_WEIGHTS // weight.columns + 1)
    return (weight.slice_rows(start, row_count) for start in range(0, weight.rows, row_count))


def decode_on_device(matrix: CodedMatrix) -> Tensor:
    """Decode with Numba if `matrix` is on the CPU, and with the torch reference otherwise."""
    return cpu_backend.decode_grid_values(matrix) if matrix.words.is_cpu else reference.decode_grid_values(matrix)


def dequantize_into(output: Tensor, weight: QuantizedWeight) -> Tensor:
    """Dequantize `weight` chunk by chunk into `output`, [rows, columns] of any floating dtype, and return `output`."""
    start = 0
    for chunk in _iterate_chunks(weight):
        output[start : start + chunk.rows] = chunk.dequantize(decode_on_device)
        start += chunk.rows
    return output


def dequantize_together(matrices: Sequence[CodedMatrix]) -> list[Tensor]:
    """Dequantize `matrices`, which share a codebook and a column count, in one pass on their device, to float32."""
    first = matrices[0]
    row_scales = torch.cat([matrix.row_scales for matrix in matrices])
    scale_indices = [matrix.scale_indices for matrix in matrices if matrix.scale_indices is not None]
    concatenated = replace(
        first,
        rows=len(row_scales),
        rates=torch.cat([matrix.rates for matrix in matrices]),
        words=torch.cat([matrix.words for matrix in matrices]),
        row_scales=row_scales,
        column_scales=torch.ones_like(first.column_scales),
        scale_indices=torch.cat(scale_indices) if scale_indices else None,
    )
    parts = concatenated.dequantize(decode_on_device).split([len(matrix.row_scales) for matrix in matrices])
    return [
        part[: matrix.rows].mul_(matrix.column_scales[: matrix.columns].float())
        for part, matrix in zip(parts, matrices, strict=True)
    ]


def dequantize_weight(weight: QuantizedWeight) -> Tensor:
    """Dequantize `weight` chunk by chunk to float32 [rows, columns] on the CPU."""
    return dequantize_into(torch.empty(weight.rows, weight.columns, dtype=torch.float32, device="cpu"), weight)


def decode_native_layout(weight: QuantizedWeight) -> list[Tensor]:
    """Decode an unrotated, single-stage `weight` chunk by chunk to the layout of stock FP8, INT8 or NVFP4 kernels.

    Returns:
        float32 [rows] row scales, followed by uint8 tensors. On an 8-bit grid that is the [rows, columns] tile. On the
        E2M1 grid they are [rows, columns / 2] nibbles and [rows, columns / 16] E4M3 block scales.
    """
    chunks = (chunk.decode_native_layout(decode_on_device) for chunk in _iterate_chunks(weight))
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]
