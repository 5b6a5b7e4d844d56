"""Select each code's multiplier by random search, train the pair tables, and measure every code's distortion.

Writes codes.json and pairs.safetensors in tessera/encoder. It takes about 20 minutes on two cores.
With --families, the other families keep their codes.
"""

import argparse
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from tessera import encoder
from tessera.encoder.codebook import codebook, compute_window_bits, get_tuning_key
from tessera.encoder.rings import quantize_rings
from tessera.encoder.tables import BLOCK_SCALES, TILE_RMS, build_untrained_table, round_to_grid
from tessera.format.rungs import BF16, FAMILIES, FP8, INT8, NVFP4, PAIR_TABLE_SHAPE, PLAIN_FAMILIES
from tessera.kernels.code import RING_WEIGHTS, Code, Codebook
from tessera.kernels.reference import decode_rings
from tessera.kernels.viterbi.search import pack_rings, search_trellis
from tessera.kernels.viterbi.tables import build_search_tables

SEARCH_ROUNDS = ((32, 64), (6, 512))  # the number of multipliers to keep, and of new rings to rank them on
RATE_FRACTIONS = {4: 0.03, 5: 0.06, 6: 0.14, 7: 0.2, 8: 0.41, 9: 0.16}  # of cells, in plans of 3 to 4 bits
ITERATION_COUNT = 150
RINGS_PER_ITERATION = 3000
MOMENTUM = 0.8
PAIR_RATE = 8  # a rate whose code uses the pair table, which all such codes share
TRAINED_FAMILIES = (BF16, FP8, INT8)


def measure_distortion(code, family, rings):
    """Return the mean squared error of `code`, on the grid of `family`, for unit Gaussian `rings` [n, 16, 16]."""
    tile_rms = TILE_RMS[family.grid]
    block_scales = BLOCK_SCALES[True] if family.grid == "e2m1" else None
    rates = torch.full((len(rings),), code.rate, dtype=torch.uint8)
    trial_codebook = Codebook(family.grid, {code.rate: code}, block_scales=block_scales)
    _, decoded, _ = quantize_rings(rings * tile_rms, rates, trial_codebook)
    build_search_tables.cache_clear()
    return (decoded / tile_rms - rings).square().mean().item()


def select_multiplier(code, family):
    """Return `code` with the random odd multiplier that has the least distortion on the grid of `family`."""
    initial_count, _ = SEARCH_ROUNDS[0]
    multipliers = torch.randint(2**code.window_bits, (initial_count,)) | 1
    candidates = [replace(code, multiplier=multiplier) for multiplier in multipliers.tolist()]
    for candidate_count, ring_count in SEARCH_ROUNDS:
        rings = torch.randn(ring_count, 16, 16)
        candidates = sorted(candidates[:candidate_count], key=partial(measure_distortion, family=family, rings=rings))
    return candidates[0]


def fit_pair_table(codes, family, iteration_count):
    """Run Lloyd's algorithm with momentum: each row moves toward the mean of the targets that were quantized to it.

    Args:
        codes: The codes by rate, with the initial table.
        family: Gives the grid that the returned table is rounded to.
        iteration_count: The step size decays linearly to zero over the second half.
    """
    table = torch.from_numpy(codes[PAIR_RATE].table).clone()
    index_table = np.arange(len(table), dtype="f4")[:, None].repeat(2, 1)  # decodes to each pair's row index
    velocity = torch.zeros_like(table)
    for iteration in range(iteration_count):
        trial_codebook = Codebook(
            family.grid, {rate: replace(codes[rate], table=round_to_grid(table, family)) for rate in RATE_FRACTIONS}
        )
        residual_sums = torch.zeros_like(table)
        weight_sums = torch.full((len(table),), 3.0 * 2**8)  # a prior that damps the rows with few targets
        for rate, fraction in RATE_FRACTIONS.items():
            rings = torch.randn(int(RINGS_PER_ITERATION * fraction), RING_WEIGHTS) * TILE_RMS[family.grid]
            index_code = replace(codes[rate], table=index_table)
            fields, _ = search_trellis(rings, torch.full((len(rings),), rate, dtype=torch.uint8), trial_codebook)
            row_indices = decode_rings(pack_rings(fields, index_code), index_code)[:, ::2].long().flatten()
            residual_sums.index_add_(0, row_indices, rings.view(-1, 2) - table[row_indices], alpha=2**rate)
            weight_sums += row_indices.bincount(minlength=len(table)) * 2**rate
        velocity = MOMENTUM * velocity + residual_sums / weight_sums[:, None]
        table += velocity * min(1, 2 * (1 - iteration / iteration_count))
        build_search_tables.cache_clear()
    return round_to_grid(table, family)


def tune_codes(family, state_bits, initial_codes):
    """Return the tuned codes of `family` by rate, for a trellis of 2^state_bits states.

    `initial_codes` is None, or the tuned codes of `bf16`, whose pair table then needs less training.
    """
    codes = {}
    for shape, rates in family.tables:
        table = build_untrained_table(shape, family)
        for rate in rates:
            codes[rate] = Code(rate, compute_window_bits(family, rate * shape[1] // 2, state_bits), 1, table)
            if initial_codes and shape == PAIR_TABLE_SHAPE:
                initial_table = initial_codes[rate].table * TILE_RMS[family.grid]
                codes[rate] = replace(initial_codes[rate], table=initial_table)
            elif family.rotated:
                codes[rate] = select_multiplier(codes[rate], family)
    if family in TRAINED_FAMILIES:
        pair_table = fit_pair_table(codes, family, ITERATION_COUNT // 4 if initial_codes else ITERATION_COUNT)
        codes |= {rate: replace(code, table=pair_table) for rate, code in codes.items() if code.values_per_step == 2}
    return codes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    family_names = parser.parse_args().families
    codes_path = Path(encoder.__file__).with_name("codes.json")
    tables_path = codes_path.with_name("pairs.safetensors")
    results = json.loads(codes_path.read_text())
    pair_tables = load_file(tables_path)
    bf16_codes = {state_bits: codebook(BF16, state_bits).codes for state_bits in (8, 10)}
    cases = [(family, state_bits) for state_bits in (8, 10) for family in (BF16, FP8, NVFP4)]
    cases += [
        (PLAIN_FAMILIES["bf16"], 8),
        (PLAIN_FAMILIES["fp8"], 8),
        (INT8, 8),
        (INT8, 10),
        (PLAIN_FAMILIES["int8"], 8),
    ]
    torch.manual_seed(0)
    for family, state_bits in cases:
        if family.name not in family_names:
            continue
        key = get_tuning_key(family, state_bits)
        codes = tune_codes(family, state_bits, bf16_codes[state_bits] if family in (FP8, INT8) else None)
        if family == BF16:
            bf16_codes[state_bits] = codes
        if family in TRAINED_FAMILIES:
            pair_tables[key] = codes[PAIR_RATE].table
        rings = torch.randn(2048 if family.rotated else 512, 16, 16)
        distortions = {rate: measure_distortion(code, family, rings) for rate, code in codes.items()}
        results[key] = {rate: (codes[rate].multiplier, float(f"{distortions[rate]:.4g}")) for rate in codes}
        gaps = (f"{rate / 2:g}: {10 * math.log10(distortions[rate] * 2**rate):.2f}" for rate in codes)
        print(key, "dB above the bound:", *gaps)
    codes_path.write_text(json.dumps(results) + "\n")
    save_file(pair_tables, tables_path)
