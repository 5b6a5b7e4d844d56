"""The codebooks that the encoder writes into a checkpoint, and the measured distortion of each code.

benchmarks/tune_codes.py trains the pair tables (pairs.safetensors), and selects the multipliers and measures the
distortions (codes.json).
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from safetensors.numpy import load

from tessera.encoder.tables import BLOCK_SCALES, build_untrained_table
from tessera.format.rungs import PAIR_TABLE_SHAPE, Family, get_family
from tessera.kernels.code import Code, Codebook

CLASSIC_WINDOW_BITS = 14


class _TunedCode(NamedTuple):
    multiplier: int
    distortion: float


def _uses_classic_window(family: Family) -> bool:
    """Return whether `family` has a window of fixed length, as the families without a pair table do."""
    first_table_shape, _ = family.tables[0]
    return first_table_shape != PAIR_TABLE_SHAPE


def get_tuning_key(family: Family, state_bits: int) -> str:
    """Return the key of `family` in codes.json and pairs.safetensors.

    The classic window does not depend on `state_bits`, and `nvfp4` has the same codes whether it is rotated or not.
    """
    return f"{family.name}.{'plain' if _uses_classic_window(family) else state_bits}"


def compute_window_bits(family: Family, step_bits: int, state_bits: int) -> int:
    """Return L for a code of `family` that consumes `step_bits` per step, under a recipe with `state_bits`."""
    return max(CLASSIC_WINDOW_BITS, step_bits + 1) if _uses_classic_window(family) else step_bits + state_bits


@cache
def _load_tuned_codes() -> dict[str, dict[int, _TunedCode]]:
    """Return codes.json, by tuning key and rate."""
    stored = json.loads(files(__package__).joinpath("codes.json").read_text())
    return {key: {int(rate): _TunedCode(*pair) for rate, pair in by_rate.items()} for key, by_rate in stored.items()}


@cache
def _build_codebook(family: Family, state_bits: int) -> Codebook:
    key = get_tuning_key(family, state_bits)
    trained_tables = load(files(__package__).joinpath("pairs.safetensors").read_bytes())
    codes = {}
    for shape, rates in family.tables:
        is_trained = shape == PAIR_TABLE_SHAPE and key in trained_tables
        table = trained_tables[key] if is_trained else build_untrained_table(shape, family)
        _, values_per_step = shape
        for rate in rates:
            window_bits = compute_window_bits(family, rate * values_per_step // 2, state_bits)
            codes[rate] = Code(rate, window_bits, _load_tuned_codes()[key][rate].multiplier, table)
    block_scales = BLOCK_SCALES[family.rotated] if family.grid == "e2m1" else None
    return Codebook(family.grid, codes, family.rotated, block_scales)


def codebook(family: Family | str, state_bits: int) -> Codebook:
    """Return the cached codebook of a family.

    Args:
        family: A family, or the name of one under the default recipe, such as "fp8".
        state_bits: The trellis has 2^state_bits states: 8 at `quick` effort, and 10 at `best`.
    """
    return _build_codebook(get_family(family) if isinstance(family, str) else family, state_bits)


def get_distortions(family: Family, state_bits: int) -> dict[int, float]:
    """Return, by rate, the mean squared error of `codebook(family, state_bits)` on a Gaussian, over its variance."""
    return {rate: code.distortion for rate, code in _load_tuned_codes()[get_tuning_key(family, state_bits)].items()}
