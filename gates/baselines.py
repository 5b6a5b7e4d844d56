"""Round-to-nearest (RTN) and GPTQ on common scalar formats: the baselines that a rung is compared with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tessera.format.inventory import Matrix
from tessera.kernels.code import SCALE_BLOCK_SIZE, Grid
from tessera.kernels.reference import E4M3_MAX, quantize_activations, round_to_e2m1

# 0 means one group per row. Groups of 32 would spend a whole bit on scales, which is better spent on levels.
GROUP_SIZES = (0, 256, 128, 64)
MAX_INTEGER_BITS = 23
GPTQ_DAMPING = 0.01  # as a fraction of the Hessian's mean diagonal
E2M1_MAX = 6


def _compute_nvfp4_global_scale(x: Tensor) -> Tensor:
    return (x.abs().max() / (E2M1_MAX * E4M3_MAX)).clamp_min(1e-30)


@dataclass(frozen=True)
class RtnQuantizer:
    """Asymmetric integers of `bits` bits, with a 16-bit scale and offset for each `group_size` weights of a row."""

    bits: int
    group_size: int

    def __str__(self) -> str:
        return f"int{self.bits}, " + (f"groups of {self.group_size}" if self.group_size else "by row")

    def _count_matrix_bytes(self, row_count: int, column_count: int) -> int:
        group_count = row_count * -(-column_count // (self.group_size or column_count))
        return -(-row_count * column_count * self.bits // 8) + 4 * group_count

    def count_bytes(self, matrices: Iterable[Matrix]) -> int:
        """Return the size of `matrices` in this format, scales included."""
        return sum(self._count_matrix_bytes(matrix.rows, matrix.columns) for matrix in matrices)

    def _fit_groups(self, groups: Tensor, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Fit a grid to each group along the last axis of `groups`, and return the function that rounds to it."""
        low, high = groups.aminmax(dim=-1, keepdim=True)
        step = ((high - low) / (2**self.bits - 1)).clamp_min(torch.finfo(weight.dtype).tiny)
        return lambda x: torch.addcmul(low, ((x - low) / step).round().clamp(0, 2**self.bits - 1), step)

    def round_to_nearest(self, weight: Tensor) -> Tensor:
        """Quantize and dequantize `weight`, float32 [row_count, column_count]."""
        row_count, column_count = weight.shape
        group_size = self.group_size or column_count
        padded = pad(weight[None], (0, -column_count % group_size), mode="replicate")
        groups = padded.reshape(row_count, -1, group_size)
        return self._fit_groups(groups, weight)(groups).view(row_count, -1)[:, :column_count]

    def apply_gptq(self, weight: Tensor, H: Tensor) -> Tensor:
        """Quantize and dequantize column by column, feeding each column's error into the later ones.

        Args:
            weight: float32 [row_count, column_count].
            H: The input Hessian, [column_count, column_count].
        """
        damped = H + (GPTQ_DAMPING * H.diagonal().mean() + 1e-30) * torch.eye(len(H), device=H.device)
        U = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
        U = U / U.diagonal()
        errors = torch.zeros_like(weight)
        group_size = self.group_size or len(H)
        for start in range(0, len(H), group_size):
            group = slice(start, start + group_size)
            targets = weight[:, group] + errors[:, :start] @ U[:start, group]
            round_to_grid = self._fit_groups(targets, weight)
            for column in range(start, start + targets.shape[1]):
                target = targets[:, column - start, None] + errors[:, start:column] @ U[start:column, column, None]
                errors[:, column, None] = weight[:, column, None] - round_to_grid(target)
        return weight - errors


@dataclass(frozen=True)
class Nvfp4Quantizer(RtnQuantizer):
    """Stock NVFP4: E2M1 values, an E4M3 scale for each 16 weights, and a float32 scale for the matrix."""

    bits: int = 4
    group_size: int = SCALE_BLOCK_SIZE

    def __str__(self) -> str:
        return "stock NVFP4"

    def _count_matrix_bytes(self, row_count: int, column_count: int) -> int:
        return 9 * row_count * -(-column_count // SCALE_BLOCK_SIZE) + 4

    def _fit_groups(self, groups: Tensor, weight: Tensor) -> Callable[[Tensor], Tensor]:
        global_scale = _compute_nvfp4_global_scale(weight)
        scales = (groups.abs().amax(-1, keepdim=True) / (E2M1_MAX * global_scale)).clamp_max(E4M3_MAX)
        scales = scales.to(torch.float8_e4m3fn).float() * global_scale
        return lambda x: round_to_e2m1(torch.where(scales > 0, x / scales, 0)) * scales


def quantize_unrotated_inputs(x: Tensor, grid: Grid) -> Tensor:
    """Quantize and dequantize the activations `x`, [..., column_count], to `grid` as a stock runtime does."""
    global_scale = _compute_nvfp4_global_scale(x) if grid == "e2m1" else 1
    padded = pad(x.flatten(0, -2), (0, -x.shape[-1] % SCALE_BLOCK_SIZE))
    values, scales = quantize_activations(padded / global_scale, grid)
    return (values.float() * scales * global_scale)[:, : x.shape[-1]].reshape(x.shape)


def select_rtn_quantizer(matrices: Iterable[Matrix], min_bytes: int) -> RtnQuantizer:
    """Return the smallest integer format in which `matrices` take at least `min_bytes`.

    Padding can make a tiny unit larger than it is in every format. The largest format is then returned.
    """
    matrices = list(matrices)
    quantizers = [RtnQuantizer(bits, size) for bits in range(1, MAX_INTEGER_BITS + 1) for size in GROUP_SIZES]
    sizes = {quantizer: quantizer.count_bytes(matrices) for quantizer in quantizers}
    candidates = (quantizer for quantizer in quantizers if sizes[quantizer] >= min_bytes)
    return min(candidates, key=sizes.__getitem__, default=quantizers[-1])
