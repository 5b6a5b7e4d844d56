"""The output transform of every split-K multiply: reduce the partial sums, then rotate and scale them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tessera.kernels.cuda.batch import Batch
from tessera.kernels.cuda.device import DeviceProperties, launch_dependents, launch_small_kernel, wait_for_prior_grid
from tessera.kernels.cuda.hadamard import apply_hadamard
from tessera.kernels.stack import PackedWeights

MAX_SPECIALIZED_SPLIT_COUNT = 8  # a kernel is compiled for each count up to this one


class KernelProduct(NamedTuple):
    """PartialSums as a kernel's argument. Assigning it to a variable would convert its constexprs to tensors."""

    sums: Any
    token_scales: Any
    row_scales: Any
    bias: Any
    padded_rows: Any
    split_count: Any
    ROTATED: tl.constexpr


class PartialSums(NamedTuple):
    """A product whose output transform is pending.

    Attributes:
        sums: [slots, splits, padded rows].
        token_scales: float32 [items] from transform_input, or None.
        packed: The module's weights.
        batch: Assigns each item its slot and expert. An item without a slot gives zeros.
        dtype: The result's type.
    """

    sums: Tensor
    token_scales: Tensor | None
    packed: PackedWeights
    batch: Batch
    dtype: torch.dtype

    def get_kernel_argument(self) -> KernelProduct:
        """Return the `product` that load_row_scales and reduce_partial_sums take."""
        packed = self.packed
        tensors = self.sums, self.token_scales, packed.row_scales, packed.bias
        split_count = self.sums.shape[1]
        splits = tl.constexpr(split_count) if split_count <= MAX_SPECIALIZED_SPLIT_COUNT else split_count
        return KernelProduct(*tensors, packed.padded_rows, splits, tl.constexpr(packed.codebook.rotated))


@triton.jit
def load_row_scales(product: KernelProduct, expert: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the scale and any bias of each `row`. They come from DRAM, so call this before wait_for_prior_grid."""
    scales = tl.load(product.row_scales + expert * product.padded_rows + row, mask, other=0)
    return (scales,) if product.bias is None else (scales, tl.load(product.bias + row, mask, other=0))


@triton.jit
def reduce_partial_sums(
    product: KernelProduct,
    row_scales: tl.tuple,
    item: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Return the float32 outputs of `item` for `row`, whole blocks of 64. `row_scales` is from load_row_scales."""
    sums = product.sums + slot * product.split_count * product.padded_rows + row
    token_scale = 1.0 if product.token_scales is None else tl.load(product.token_scales + item, slot >= 0, other=0)
    total = tl.full(row.shape, -0.0, tl.float32)  # unlike 0.0, an identity that the compiler removes
    for first_split in range(0, product.split_count, 4):
        for i in tl.static_range(4):  # four loads in flight, added in a fixed order
            split = first_split + i
            total += tl.load(sums + split * product.padded_rows, mask & (split < product.split_count) & (slot >= 0), 0)
    if product.ROTATED:
        total = apply_hadamard(total)
        token_scale *= 0.125
    result = total * (row_scales[0].to(tl.float32) * token_scale)
    if len(row_scales) > 1:
        result += row_scales[1]
    return result


@triton.jit
def transform_output_kernel(
    product: KernelProduct,
    choices: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    row_count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Write BLOCK_SIZE rows of one item of `y`."""
    launch_dependents(USE_PDL)
    item = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = row < product.padded_rows
    slot = item
    expert = 0
    if slots is not None:
        slot = tl.load(slots + item, cache_modifier=".cg").to(tl.int64)
        expert = tl.where(slot < 0, 0, tl.load(choices + item, cache_modifier=".cg")).to(tl.int64)
    row_scales = load_row_scales(product, expert, row, mask)
    wait_for_prior_grid(USE_PDL)
    result = reduce_partial_sums(product, row_scales, item, slot, row, mask)
    tl.store(y + item * row_count + row, result.to(y.dtype.element_ty), row < row_count)


def transform_output(product: PartialSums | Tensor, gpu: DeviceProperties) -> Tensor:
    """Reduce, rotate and scale `product` on `gpu`, to [items, spanned rows]. A tensor is complete, and is returned."""
    if isinstance(product, Tensor):
        return product
    packed = product.packed
    batch = product.batch
    y = product.sums.new_empty(batch.item_count, packed.spanned_rows, dtype=product.dtype)
    # Short programs finish sooner. But unless all of them fit beside the GEMV, they delay the next multiply's start.
    rows_per_program = 512 if batch.item_count <= 8 else 1024
    launch_small_kernel(
        transform_output_kernel,
        (batch.item_count, triton.cdiv(packed.padded_rows, rows_per_program)),
        gpu,
        product.get_kernel_argument(),
        batch.choices,
        batch.slots,
        y,
        packed.spanned_rows,
        BLOCK_SIZE=rows_per_program,
        num_warps=4,
        maxnreg=32,
    )
    return y


def allocate_partial_sums(result_dtype: torch.dtype, packed: PackedWeights, batch: Batch, split_count: int) -> Tensor:
    """Return an uninitialized [slots of `batch`, split_count, padded rows of `packed`] for transform_output.

    It is BF16 if `result_dtype` is, since a BF16 result has no more precision than that, and float32 otherwise.
    """
    dtype = result_dtype if result_dtype == torch.bfloat16 else torch.float32
    return packed.row_scales.new_empty(batch.slot_count, split_count, packed.padded_rows, dtype=dtype)
