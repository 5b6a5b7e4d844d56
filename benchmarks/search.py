"""Speed and distortion of the Viterbi search on Gaussian rings, with the pass that selects the tail-biting state."""

import argparse
import math
import statistics
import time

import numba
import torch

from tessera.encoder.codebook import codebook
from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.format.rungs import Rung
from tessera.kernels.code import RING_WEIGHTS
from tessera.kernels.viterbi.search import search_trellis


def measure_nvfp4_error(effort, device, dimension=1024):
    """Return the mean squared error of a Gaussian [dimension, dimension] unit, encoded at `effort` on `device`.

    The unit takes 3.75 bits per weight, and 0.25 more for the block scales.
    """
    recipe = build_recipe(effort)
    identity = torch.eye(dimension, device=device)
    accumulator = HessianAccumulator([dimension], dimension, recipe.stripe_cells, device)
    accumulator.add_batch(identity, [identity])
    hessian = accumulator.compute_factors(dimension)
    weight = torch.randn(dimension, dimension, generator=torch.Generator().manual_seed(0))
    (encoded,) = encode_groups([Group([weight], hessian)], [Rung.parse("nvfp4@3.75")], recipe, "00" * 32)
    return encoded.relative_error


def measure_search(rings, state_bits, rate):
    """Return the distortion in dB above the rate-distortion bound, and the weights searched per second.

    Args:
        rings: Standard normal values, [ring_count, RING_WEIGHTS].
        state_bits: The trellis has 2^state_bits states.
        rate: Half bits per weight.
    """
    rates = torch.full((len(rings),), rate, dtype=torch.uint8, device=rings.device)
    durations = []
    for _ in range(4):  # the first pass compiles the kernel
        start_time = time.perf_counter()
        _, decoded = search_trellis(rings, rates, codebook("bf16", state_bits))
        decoded[0, 0].item()  # synchronizes with the GPU
        durations.append(time.perf_counter() - start_time)
    gap_db = 10 * math.log10((decoded - rings).square().mean().item() * 2**rate)
    return gap_db, rings.numel() / statistics.median(durations[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rings", type=int, help="default: 4096 on a CPU, 131072 on a GPU")
    options = parser.parse_args()
    is_gpu = options.device == "cuda"
    rings = torch.randn(options.rings or (2**17 if is_gpu else 2**12), RING_WEIGHTS, device=options.device)
    worker_count = 1 if is_gpu else numba.get_num_threads()
    print(torch.cuda.get_device_name() if is_gpu else f"{worker_count} cores; speeds are for each core")
    print("states  bits  dB above the bound  million weights a second")
    for state_bits in (8, 10):
        for rate in (4, 6, 8, 10, 14):
            gap_db, speed = measure_search(rings, state_bits, rate)
            print(f"{2**state_bits:6}  {rate / 2:4}  {gap_db:18.2f}  {speed / worker_count / 1e6:24.1f}")
    for effort in ("quick", "best"):
        print(f"nvfp4@3.75 at {effort} effort: {measure_nvfp4_error(effort, torch.device(options.device)):.5f}")
