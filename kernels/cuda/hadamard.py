"""The Hadamard rotation that the input and output transforms share."""

import triton
import triton.language as tl


@triton.jit
def apply_hadamard(row: tl.tensor) -> tl.tensor:
    """Return 8 times the orthonormal Hadamard transform of each 64 elements of `row`, by butterflies within a warp."""
    for stage in tl.static_range(6):
        pairs = row.reshape(row.shape[0] >> stage + 1, 2, 1 << stage)
        bits = pairs.to(tl.uint32, bitcast=True)
        # The sum minus one term is the other term. This compiles to a shuffle, or to nothing within a thread.
        swapped = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        row = (swapped + pairs * (1.0 - 2.0 * tl.arange(0, 2))[None, :, None]).reshape(row.shape[0])
    return row
