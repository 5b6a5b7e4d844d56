"""E4M3 and E2M1 conversions in Triton, without FP8 or FP4 instructions."""

import triton
import triton.language as tl

from tessera.kernels import reference

E4M3_MAX = tl.constexpr(reference.E4M3_MAX)
BLOCK_SCALE_FACTORS = tl.constexpr(reference.BLOCK_SCALE_FACTORS)
FACTOR_COUNT = tl.constexpr(len(reference.BLOCK_SCALE_FACTORS))


@triton.jit
def round_to_minifloat(value: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tl.tensor:
    """Round the float32 `value` to a format with MANTISSA_BITS whose smallest normal number is 2^MIN_EXPONENT.

    Adding 1.5 * 2^23 ULPs of that format rounds off all bits below one ULP.
    """
    exponent = tl.maximum(value.to(tl.int32, bitcast=True) & 0x7F800000, (127 + MIN_EXPONENT) << 23)
    rounding_bias = (exponent + ((23 - MANTISSA_BITS) << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return (value + rounding_bias) - rounding_bias


@triton.jit
def round_to_e4m3(value: tl.tensor) -> tl.tensor:
    """Round the float32 `value` to E4M3 precision, without saturation."""
    return round_to_minifloat(value, 3, -6)


@triton.jit
def round_to_e2m1(value: tl.tensor) -> tl.tensor:
    """Round the float32 `value` to E2M1, with saturation."""
    return round_to_minifloat(tl.clamp(value, -6.0, 6.0, tl.PropagateNan.ALL), 1, 0)


@triton.jit
def invert_scales(scales: tl.tensor) -> tl.tensor:
    """Return 1 / `scales`, or 1 for a scale that has underflowed to zero."""
    return 1 / tl.where(scales > 0, scales, 1.0)


@triton.jit
def compute_block_errors(blocks: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Return [n, 1], the squared error of rounding `blocks` [n, 16] to E2M1 values times `scales` [n, 1]."""
    errors = round_to_e2m1(blocks * invert_scales(scales)) * scales - blocks
    return tl.sum(errors * errors, 1, keep_dims=True)


@triton.jit
def quantize_nvfp4(row: tl.tensor, SEARCH_SCALES: tl.constexpr) -> tl.tuple:
    """Quantize `row` [16 n] as reference.round_to_nvfp4 does.

    Return E2M1 values [n, 16] and E4M3 block scales [n, 1]. All are float32.
    """
    blocks = row.reshape(row.shape[0] // 16, 16)
    absmax = tl.max(tl.abs(blocks), 1, keep_dims=True)
    scales = round_to_e4m3(tl.minimum(tl.div_rn(absmax, 6.0), E4M3_MAX))
    if SEARCH_SCALES:
        min_errors = compute_block_errors(blocks, scales)
        for i in tl.static_range(FACTOR_COUNT):
            candidates = round_to_e4m3(tl.minimum(absmax * BLOCK_SCALE_FACTORS[i], E4M3_MAX))
            errors = compute_block_errors(blocks, candidates)
            scales = tl.where(errors < min_errors, candidates, scales)
            min_errors = tl.minimum(errors, min_errors)
        ratios = blocks * invert_scales(scales)
    else:  # unrotated 16-bit inputs often produce ties, which only an exact division rounds as the reference does
        ratios = tl.div_rn(blocks, tl.where(scales > 0, scales, 1.0))
    return round_to_e2m1(ratios), scales


@triton.jit
def widen_minifloat(code: tl.tensor, BITS: tl.constexpr, MANTISSA_BITS: tl.constexpr) -> tl.tensor:
    """Convert `code`, the bit pattern of a float of BITS bits, to float32.

    The same fields, read as FP16, differ only by the exponent bias.
    """
    sign = code.to(tl.uint16) >> BITS - 1
    magnitude = code.to(tl.uint16) & (1 << BITS - 1) - 1
    fp16 = (sign << 15 | magnitude << 10 - MANTISSA_BITS).to(tl.float16, bitcast=True)
    return fp16.to(tl.float32) * (1 << 16 - (1 << BITS - 2 - MANTISSA_BITS))


@triton.jit
def pack_e2m1(values: tl.tensor) -> tl.tensor:
    """Pack E2M1 `values` [m, 2 n] into uint8 [m, n], low nibble first. This is the inverse of widen_minifloat."""
    fp16_bits = (values.to(tl.float32) * 2.0**-14).to(tl.float16).to(tl.uint16, bitcast=True)
    nibbles = fp16_bits >> 12 & 8 | fp16_bits >> 9 & 7
    low, high = nibbles.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return (low | high << 4).to(tl.uint8)
