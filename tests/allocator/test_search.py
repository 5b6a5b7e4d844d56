"""The search for a KL target, replayed on the measured KL of SmolLM2-135M."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tessera.allocator.search import MAX_PROBE_COUNT, Probe, SizeSearch

benchmark = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "target_kl.py")))
CURVES = {row["family"]: row for row in benchmark.read_rows("curves.jsonl")}


def run_search(family, target_kl):
    curve = CURVES[family]
    served_kl = benchmark.interpolate_served_kl(curve)
    search = SizeSearch(curve["encoded_bytes"], curve["predicted_kl"], target_kl)
    while (size := search.propose_size()) is not None:
        search.probes.append(Probe(size, np.interp(size, curve["encoded_bytes"], served_kl)))
    return search


@pytest.mark.parametrize("factor", [0.64, 1, 2])
@pytest.mark.parametrize(("family", "target_kl"), [("bf16", 0.003), ("bf16", 0.2), ("fp8", 0.04), ("fp8", 0.1)])
def test_the_selected_size_meets_the_target_within_3_percent_of_the_minimum(family, target_kl, factor):
    served_kl = factor * benchmark.interpolate_served_kl(CURVES[family])
    probe_count, is_met, size_ratio = benchmark.replay_search(
        CURVES[family], served_kl, target_kl, np.random.default_rng(0)
    )
    assert is_met
    assert probe_count <= MAX_PROBE_COUNT
    assert size_ratio < 1.03


def test_a_target_between_the_served_and_the_predicted_floor_is_met():
    assert min(CURVES["fp8"]["predicted_kl"]) > 0.016
    search = run_search("fp8", 0.016)
    assert 0.014 < search.probes[search.select_probe()].kl <= 0.016


@pytest.mark.parametrize(("family", "target_kl", "max_bits"), [("fp8", 0.005, 6.1), ("nvfp4", 0.03, 4.1)])
def test_a_target_below_the_floor_takes_one_probe_at_saturation(family, target_kl, max_bits):
    search = run_search(family, target_kl)
    (probe,) = search.probes
    assert search.is_saturated
    assert probe.kl > target_kl
    assert 8 * probe.encoded_bytes / CURVES[family]["weights"] < max_bits


def test_a_target_that_the_smallest_plan_meets_selects_that_plan():
    search = run_search("fp8", 100)
    assert [probe.encoded_bytes for probe in search.probes] == CURVES["fp8"]["encoded_bytes"][:1]
