"""RMSNorm and SwiGLU kernels with programmatic dependent launch (see device.py), for use between multiplies.

After an ordinary kernel completes, a multiply still has to launch and fill its lookup tables. After one of these
kernels, both overlap with the end of the previous multiply. As an InputSource, either also runs within the next
multiply's input transform, on the previous multiply's partial sums. It then rounds where the separate kernels do.
"""

from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, launch_small_kernel, wait_for_prior_grid
from tessera.kernels.cuda.partial_sums import KernelProduct, PartialSums, load_row_scales, reduce_partial_sums

SWIGLU_BLOCK_SIZE = 1024


class InputSource(NamedTuple):
    """A computation that transform_input runs in place of loading its input.

    Attributes:
        kind: Selects compute_normalized_inputs or compute_gated_inputs. The function itself cannot be a kernel's
            argument, since vLLM installs a hook for which Triton 3.6 serializes the arguments as JSON.
        arguments: That function's arguments before `token`.
    """

    kind: Literal["norm", "gate"]
    arguments: tuple[Any, ...]


@triton.jit
def normalize_row(
    row: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    new_residual: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    epsilon: tl.tensor,
    column_count: tl.tensor,
) -> tl.tensor:
    """Add any `residual` at `offset` to `row`, and store that sum in `new_residual`. Return its float32 RMSNorm."""
    row = row.to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offset, mask, other=0).to(tl.float32)
        tl.store(new_residual + offset, row.to(new_residual.dtype.element_ty), mask)
    return row * tl.rsqrt(tl.sum(row * row) / column_count + epsilon) * weights.to(tl.float32)


@triton.jit
def add_rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    new_residual: tl.tensor,
    epsilon: tl.tensor,
    COLUMN_COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """For one token, store x + residual in `new_residual` and its RMSNorm in `y`."""
    launch_dependents(USE_PDL)
    column = tl.arange(0, BLOCK_SIZE)
    offset = tl.program_id(0).to(tl.int64) * COLUMN_COUNT + column
    mask = column < COLUMN_COUNT
    weights = tl.load(weight + column, mask)
    wait_for_prior_grid(USE_PDL)
    row = tl.load(x + offset, mask, other=0)
    row = normalize_row(row, weights, residual, new_residual, offset, mask, epsilon, COLUMN_COUNT)
    tl.store(y + offset, row.to(y.dtype.element_ty), mask)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, gpu: DeviceProperties
) -> tuple[Tensor, Tensor]:
    """Add a residual and apply RMSNorm.

    Args:
        x: [..., columns].
        residual: The same shape, or None to add nothing.
        weight: The norm's gain, contiguous [columns].
        epsilon: Added to the mean square.
        gpu: The current device.

    Returns:
        The RMSNorm of x + residual, and that sum, both in the shape and dtype of `x`.
    """
    y = x.new_empty(x.shape)
    new_residual = x if residual is None else x.new_empty(x.shape)
    block_size = triton.next_power_of_2(x.shape[-1])
    launch_small_kernel(
        add_rms_norm_kernel,
        (x.shape[:-1].numel(),),
        gpu,
        x.contiguous(),
        None if residual is None else residual.contiguous(),
        weight,
        y,
        new_residual,
        epsilon,
        COLUMN_COUNT=x.shape[-1],
        BLOCK_SIZE=block_size,
        num_warps=min(max(block_size // 512, 1), 32),
    )
    return y, new_residual


@triton.jit
def compute_normalized_inputs(
    product: KernelProduct,
    weight: tl.tensor,
    residual: tl.tensor,
    new_residual: tl.tensor,
    epsilon: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    column_count: tl.tensor,
    DTYPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """Return the RMSNorm of `product` plus `residual` for `token`, in DTYPE. `column` must cover the whole row."""
    mask = column < column_count
    padded_mask = column < product.padded_rows
    row_scales = load_row_scales(product, 0, column, padded_mask)
    weights = tl.load(weight + column, mask, other=0)
    wait_for_prior_grid(USE_PDL)
    row = reduce_partial_sums(product, row_scales, token, token, column, padded_mask).to(DTYPE)
    offset = token * column_count + column
    return normalize_row(row, weights, residual, new_residual, offset, mask, epsilon, column_count).to(DTYPE)


def create_norm_source(
    product: PartialSums, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[InputSource, Tensor]:
    """Return `add_rms_norm` of the dense `product` as a source, and the tensor in which that will store the sum."""
    new_residual = residual.new_empty(residual.shape)
    arguments = product.get_kernel_argument(), weight, residual.contiguous(), new_residual, epsilon
    return InputSource("norm", arguments), new_residual


@triton.jit
def compute_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Return SiLU(gate) * up in float32."""
    gate = gate.to(tl.float32)
    return gate * tl.sigmoid(gate) * up.to(tl.float32)


@triton.jit
def apply_swiglu_kernel(
    x: tl.tensor, y: tl.tensor, COLUMN_COUNT: tl.constexpr, BLOCK_SIZE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """Write BLOCK_SIZE columns of one token of `y` [tokens, COLUMN_COUNT]."""
    launch_dependents(USE_PDL)
    start = tl.program_id(0).to(tl.int64) * COLUMN_COUNT
    column = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    wait_for_prior_grid(USE_PDL)
    gate = tl.load(x + 2 * start + column, column < COLUMN_COUNT, other=0)
    up = tl.load(x + 2 * start + COLUMN_COUNT + column, column < COLUMN_COUNT, other=0)
    tl.store(y + start + column, compute_swiglu(gate, up).to(y.dtype.element_ty), column < COLUMN_COUNT)


def apply_swiglu(x: Tensor, gpu: DeviceProperties) -> Tensor:
    """Return SiLU(gate) * up as [..., columns], where `x` [..., 2 * columns] is gate followed by up."""
    column_count = x.shape[-1] // 2
    y = x.new_empty(*x.shape[:-1], column_count)
    launch_small_kernel(
        apply_swiglu_kernel,
        (x.shape[:-1].numel(), triton.cdiv(column_count, SWIGLU_BLOCK_SIZE)),
        gpu,
        x.contiguous(),
        y,
        COLUMN_COUNT=column_count,
        BLOCK_SIZE=SWIGLU_BLOCK_SIZE,
        num_warps=4,
    )
    return y


@triton.jit
def compute_gated_inputs(
    product: KernelProduct,
    token: tl.tensor,
    column: tl.tensor,
    column_count: tl.tensor,
    DTYPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> tl.tensor:
    """Return the SwiGLU of `product` at `column` of `token`, in DTYPE. Its up rows follow its gate rows."""
    mask = column < column_count
    up_row = column_count + column
    gate_scales = load_row_scales(product, 0, column, mask)
    up_scales = load_row_scales(product, 0, up_row, mask)
    wait_for_prior_grid(USE_PDL)
    gate = reduce_partial_sums(product, gate_scales, token, token, column, mask)
    up = reduce_partial_sums(product, up_scales, token, token, up_row, mask)
    return compute_swiglu(gate.to(DTYPE), up.to(DTYPE)).to(DTYPE)


def create_swiglu_source(product: PartialSums) -> InputSource:
    """Return `apply_swiglu` of the dense `product` as a source. Its gate and up must each be whole blocks of rows."""
    return InputSource("gate", (product.get_kernel_argument(),))
