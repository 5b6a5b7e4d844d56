"""Other libraries' matrix multiplications, to time beside Tessera's.

Each builder takes a weight, and returns a function of x that owns a copy of it in the peer's format. The 4-bit and FP8
peers are called as vLLM 0.26 calls them, and their times include any quantization of the activations.
"""

import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

type Linear = Callable[[Tensor], Tensor]
type Experts = Callable[[Tensor, Tensor], Tensor]

GROUP_SIZE = 128
TOLERANCE = 0.04  # relative error. E4M3 activations give 2.7%
MARLIN_UNUSED = (None,) * 5  # activation and global scales, zero points, and the two tensors of activation reordering
MARLIN_FLAGS = True, False, True, False  # full K, no atomics, float32 reduction, no float zero points


@dataclass(frozen=True)
class Int4Weight:
    """A weight with a scale for each GROUP_SIZE columns of a row.

    Attributes:
        words: int32 [rows, columns / 8]. Each nibble is a value plus 8, and the low nibble comes first.
        scales: bfloat16 [rows, columns / GROUP_SIZE].
    """

    words: Tensor
    scales: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), 8 * self.words.shape[1]

    def dequantize(self) -> Tensor:
        """Return bfloat16 [rows, columns]."""
        packed = self.words.view(torch.uint8)
        values = torch.stack([packed & 15, packed >> 4], -1).bfloat16() - 8
        return values.view(self.shape) * self.scales.repeat_interleave(GROUP_SIZE, 1)[:, : self.shape[1]]


def generate_int4_weight(row_count: int, column_count: int) -> Int4Weight:
    """Return a random weight on the GPU. Its scales are powers of two, so that every peer represents it exactly."""
    words = torch.randint(-(2**31), 2**31, (row_count, column_count // 8), dtype=torch.int32, device="cuda")
    exponents = torch.randint(-4, 0, (row_count, math.ceil(column_count / GROUP_SIZE)), device="cuda")
    return Int4Weight(words, exponents.bfloat16().exp2())


def generate_bf16(*shape: int) -> Tensor:
    """Return standard normal bfloat16 values of `shape`, on the GPU."""
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def check_output(case: str, actual: Tensor, expected: Tensor) -> bool:
    """Return whether a peer's output `actual` is within TOLERANCE of `expected`. If not, report `case` as skipped."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    is_correct = error <= TOLERANCE
    if not is_correct:
        print(f"Skipped {case}: it differs from its dequantized weights' product by {error:.1%}.", file=sys.stderr)
    return is_correct


@cache
def load_vllm_ops(namespace: str = "_C") -> tuple[Any, int]:
    """Return vLLM's ops in `namespace`, and its type id for 4-bit weights. Raise ImportError without vLLM."""
    importlib.import_module(f"vllm.{namespace}_stable_libtorch")
    return getattr(torch.ops, namespace), importlib.import_module("vllm.scalar_type").scalar_types.uint4b8.id


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` in E4M3 and its float32 [token_count, 1] scales, from vLLM's kernel."""
    quantized_x = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    token_scales = x.new_empty(len(x), 1, dtype=torch.float32)
    load_vllm_ops()[0].dynamic_per_token_scaled_fp8_quant(quantized_x, x, token_scales, None)
    return quantized_x, token_scales


def build_cublas(weight: Int4Weight) -> Linear:
    values = weight.dequantize()
    return lambda x: torch.nn.functional.linear(x, values)


def pack_marlin(weight: Int4Weight) -> tuple[Tensor, Tensor]:
    """Return the words and the scales of `weight` in Marlin's layout."""
    ops, _ = load_vllm_ops()
    row_count, column_count = weight.shape
    words = ops.gptq_marlin_repack(
        weight.words.T.contiguous(), weight.words.new_empty(0), column_count, row_count, 4, False
    )
    return words, weight.scales.T.reshape(-1, 8, 8).mT.reshape(-1, row_count)


def allocate_marlin_locks(programs_per_sm: int) -> Tensor:
    """Return Marlin's workspace, which has one lock for each program."""
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    return torch.zeros(programs_per_sm * sm_count, dtype=torch.int32, device="cuda")


def build_marlin(weight: Int4Weight) -> Linear:
    ops, int4_id = load_vllm_ops()
    words, scales = pack_marlin(weight)
    locks = allocate_marlin_locks(1)
    return lambda x: ops.marlin_gemm(
        x, None, words, None, scales, *MARLIN_UNUSED, locks, int4_id, len(x), *weight.shape, *MARLIN_FLAGS
    )


def build_machete(weight: Int4Weight) -> Linear:
    ops, int4_id = load_vllm_ops()
    words = ops.machete_prepack_B(weight.words.T, torch.bfloat16, int4_id, torch.bfloat16)
    scales = weight.scales.T.contiguous()
    return lambda x: ops.machete_mm(x, words, int4_id, None, scales, None, GROUP_SIZE, None, None, None)


def build_cutlass_w4a8(weight: Int4Weight) -> Linear:
    ops, _ = load_vllm_ops()
    signed_words = (weight.words.view(torch.uint8) ^ 0x88).view(torch.int32)
    words = ops.cutlass_encode_and_reorder_int4b(signed_words.T)
    scales = ops.cutlass_pack_scale_fp8(weight.scales.T.contiguous().to(torch.float8_e4m3fn))
    row_scales = torch.ones(len(weight.words), 1, device="cuda")

    def multiply(x: Tensor) -> Tensor:
        quantized_x, token_scales = quantize_fp8(x)
        return ops.cutlass_w4a8_mm(quantized_x, words, scales, GROUP_SIZE, row_scales, token_scales, None, None)

    return multiply


def build_humming_w4a8(weight: Int4Weight) -> Linear:
    from humming.layer import HummingLayer

    with torch.device("cuda"):
        layer = HummingLayer(
            *weight.shape,
            weight_config={"dtype": "int4", "group_size": GROUP_SIZE},
            input_config={"dtype": "float8e4m3"},
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
        )
    layer.load_from_tensors({"weight": weight.words, "weight_scale": weight.scales})
    layer.transform()
    return layer.forward


def build_vllm_fp8(weight: Int4Weight) -> Linear:
    ops, _ = load_vllm_ops()
    values = weight.dequantize().to(torch.float8_e4m3fn).T
    row_scales = torch.ones(len(weight.words), 1, device="cuda")

    def multiply(x: Tensor) -> Tensor:
        quantized_x, token_scales = quantize_fp8(x)
        y = x.new_empty(len(x), len(row_scales))
        ops.cutlass_scaled_mm(y, quantized_x, values, token_scales, row_scales, None)
        return y

    return multiply


def build_marlin_experts(weights: list[Int4Weight]) -> Experts:
    """Return Marlin's MoE kernel, with its sorting, for `weights`, one for each expert.

    It maps x [token_count, columns] and int32 choices [token_count, k] to [token_count * k, rows].
    """
    ops, int4_id = load_vllm_ops("_moe_C")
    words, scales = map(torch.stack, zip(*map(pack_marlin, weights), strict=True))
    locks = allocate_marlin_locks(4)
    expert_count = len(weights)

    def multiply(x: Tensor, choices: Tensor) -> Tensor:
        item_count = choices.numel()
        tile_width = next((width for width in (8, 16, 32, 48) if item_count / expert_count < 0.9 * width), 64)
        slot_count = min(item_count * tile_width, item_count + expert_count * (tile_width - 1))
        routing = [choices.new_empty(length) for length in (slot_count, math.ceil(slot_count / tile_width), 1)]
        ops.moe_align_block_size(choices, expert_count, tile_width, *routing, None)
        y = x.new_empty(item_count, weights[0].shape[0])
        unused_router_weights = torch.empty_like(choices, dtype=torch.float32)
        operands = x, y, words, None, scales, *MARLIN_UNUSED, locks, *routing, unused_router_weights
        sizes = tile_width, choices.shape[1], False, int4_id, len(x), *weights[0].shape
        return ops.moe_wna16_marlin_gemm(*operands, *sizes, *MARLIN_FLAGS, -1, -1, -1)  # -1: automatic tile sizes

    return multiply


def build_bf16_experts(weights: Tensor, x: Tensor, choices: Tensor) -> Callable[[], Tensor]:
    """Return a call of torch's grouped GEMM alone. The tokens are gathered beforehand, and are never scattered back.

    Args:
        weights: bfloat16 [expert_count, row_count, column_count].
        x: bfloat16 [token_count, column_count].
        choices: Expert indices, [token_count, k].
    """
    sorted_experts, order = choices.flatten().sort()
    gathered_x = x[order // choices.shape[1]]
    end_offsets = torch.bincount(sorted_experts, minlength=len(weights)).cumsum(0).int()
    return lambda: torch._grouped_mm(gathered_x, weights.mT, end_offsets)


# Each peer's builder, and its bytes per weight.
PEERS = {
    "cublas-bf16": (build_cublas, 2.0),
    "vllm-fp8": (build_vllm_fp8, 1.0),
    "marlin": (build_marlin, 0.5),
    "machete": (build_machete, 0.5),
    "cutlass-w4a8": (build_cutlass_w4a8, 0.5),
    "humming-w4a8": (build_humming_w4a8, 0.5),
}
INT4_PEERS = ["marlin-experts", *(name for name, (_, bytes_per_weight) in PEERS.items() if bytes_per_weight == 0.5)]
