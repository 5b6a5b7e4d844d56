"""A matrix's output error on held-out activations. It ranks candidates cheaply, and never counts as evidence."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tessera.format.inventory import Matrix
from tessera.gates.baselines import RtnQuantizer, quantize_unrotated_inputs
from tessera.gates.results import Record
from tessera.kernels import reference
from tessera.kernels.code import Grid


class OutputErrors(NamedTuple):
    """The output's relative squared error with exact activations, and with activations quantized as in serving."""

    exact: float
    served: float


class MethodErrors(Record):
    """The size and the `OutputErrors` of one quantization method. `activations` is the activations' grid."""

    method: str
    activations: str
    bytes: int
    error: float
    error_served: float


class UnitErrors(MethodErrors):
    """A method's result on one unit."""

    unit: str


class MeanErrors(MethodErrors):
    """A method's total bytes, its bits per weight, and the geometric mean of its units' errors."""

    bits: float


def _compute_output_errors(x: Tensor, weight: Tensor, dequantized: Tensor, served_output: Tensor) -> OutputErrors:
    expected = x @ weight.T
    squared_norm = expected.square().sum().clamp_min(1e-30)
    outputs = (x @ dequantized.T, served_output)
    return OutputErrors(*(((output - expected).square().sum() / squared_norm).item() for output in outputs))


def compute_trellis_errors(x: Tensor, weight: Tensor, coded: reference.CodedMatrix) -> OutputErrors:
    """Measure `coded`, the encoding of `weight`, on the activations `x`, [token_count, column_count]."""
    return _compute_output_errors(x, weight, reference.dequantize_weight(coded), reference.apply_linear(x, coded))


def compute_baseline_errors(
    x: Tensor, weight: Tensor, H: Tensor, quantizer: RtnQuantizer, grid: Grid
) -> Iterator[tuple[str, OutputErrors]]:
    """Yield the name and the errors of round-to-nearest and of GPTQ.

    Args:
        x: Held-out activations, [token_count, column_count].
        weight: float32 [row_count, column_count].
        H: The input Hessian, which may be padded.
        quantizer: The weights' format.
        grid: The activations' format.
    """
    inputs = quantize_unrotated_inputs(x, grid)
    columns = slice(weight.shape[1])
    methods = {"nearest": quantizer.round_to_nearest(weight), "GPTQ": quantizer.apply_gptq(weight, H[columns, columns])}
    for name, dequantized in methods.items():
        yield f"{quantizer}, {name}", _compute_output_errors(x, weight, dequantized, inputs @ dequantized.T)


def _compute_geometric_mean(values: Sequence[float]) -> float:
    return float(np.exp(np.log(np.maximum(values, 1e-30)).mean()))


def summarize_methods(rows: Sequence[UnitErrors], matrices: Mapping[str, Matrix]) -> list[MeanErrors]:
    """Aggregate `rows` by method and activation grid. `matrices` gives each unit's shape."""
    rows_by_method: dict[tuple[str, str], list[UnitErrors]] = {}
    for row in rows:
        rows_by_method.setdefault((row.method, row.activations), []).append(row)
    summary = []
    for (method, activations), units in rows_by_method.items():
        size_bytes = sum(row.bytes for row in units)
        weight_count = sum(matrices[row.unit].rows * matrices[row.unit].columns for row in units)
        summary.append(
            MeanErrors(
                method=method,
                activations=activations,
                bytes=size_bytes,
                bits=8 * size_bytes / weight_count,
                error=_compute_geometric_mean([row.error for row in units]),
                error_served=_compute_geometric_mean([row.error_served for row in units]),
            )
        )
    return summary
