"""Time the kernels between two attention calls of Llama-3-8B on a GPU, fused and separate.

`matmul.py` describes the timer and the weights.
"""

import argparse
from functools import partial

import torch
from matmul import CUDA, build_copies, build_random_matrix, measure_microseconds
from matmul_peers import generate_bf16

from tessera.format.rungs import Rung
from tessera.kernels.chain import RmsNorm, multiply_chain
from tessera.kernels.cuda.device import get_device_properties
from tessera.kernels.linear import CodedLinear

HIDDEN_SIZE = 4096
SHAPES = (4096, 4096), (28672, 4096), (4096, 14336), (6144, 4096)


def build_layers(rung):
    """Return copies of the four modules."""
    matrices = [build_random_matrix(rung, *shape) for shape in SHAPES]
    layer_bytes = sum(matrix.words.nbytes for matrix in matrices)
    return build_copies(lambda: [CodedLinear([matrix], "streamed", CUDA) for matrix in matrices], layer_bytes)


def measure_chain(layers, batch_size, is_fused):
    """Return the microseconds for one of `layers`. An ordinary kernel follows each, in place of the attention."""
    x = generate_bf16(batch_size, HIDDEN_SIZE)
    norm = RmsNorm(torch.ones_like(x[0]), 1e-5)
    run_chain = partial(multiply_chain, x, x, links=[norm, None, norm], gpu=get_device_properties(CUDA))
    # A bound method is not a module, so it is not fused.
    chains = layers if is_fused else [[module.forward for module in modules] for modules in layers]
    return measure_microseconds([partial(run_chain, modules) for modules in chains], separate=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rung", type=Rung.parse, default="fp8@4")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64, 256])
    options = parser.parse_args()
    layers = build_layers(options.rung)
    for batch_size in options.batches:
        separate, fused = (measure_chain(layers, batch_size, is_fused) for is_fused in (False, True))
        print(f"Batch {batch_size}: {separate} microseconds separately, {fused} fused", flush=True)
