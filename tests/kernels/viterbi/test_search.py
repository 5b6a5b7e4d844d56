"""The pruned Viterbi search, in Numba and in Triton."""

import itertools
import math

import numpy as np
import pytest
import torch

from tessera.encoder.codebook import codebook, get_distortions
from tessera.encoder.tables import TILE_RMS
from tessera.format.rungs import BF16, FAMILIES, FP8, PLAIN_FAMILIES
from tessera.kernels.code import Code, Codebook
from tessera.kernels.reference import decode_rings, to_ring_order
from tessera.kernels.viterbi import cuda
from tessera.kernels.viterbi.search import pack_rings, search_trellis
from tessera.kernels.viterbi.tables import build_search_tables

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def search_with_triton(rings, rates, search_codebook, row_weights=None):
    """Run the Triton kernel on the GPU if there is one, and otherwise in Triton's interpreter."""
    if row_weights is None:
        row_weights = torch.ones(len(rings), 16)
    inputs = [tensor.to(TRITON_DEVICE) for tensor in (rings, row_weights, rates)]
    tables = build_search_tables(search_codebook, search_codebook.codes[int(rates[0])].state_bits)
    return [output.cpu() for output in cuda.search_rings(*inputs, tables)]


ALL_BACKENDS = pytest.mark.parametrize("search", [search_trellis, search_with_triton], ids=["numba", "triton"])
# Triton's interpreter is slow, so CI runs it only in the test of optimality.
SLOW_TRITON = pytest.param(search_with_triton, marks=pytest.mark.slow, id="triton")
NUMBA_IN_CI = pytest.mark.parametrize("search", [pytest.param(search_trellis, id="numba"), SLOW_TRITON])


def sample_rings(ring_count, rate):
    """Return Gaussian rings, seeded by `rate`, and `rate` for each of them."""
    rings = torch.randn(ring_count, 256, generator=torch.Generator().manual_seed(rate))
    return rings, torch.full((ring_count,), rate, dtype=torch.uint8)


def search_exhaustively(ring, code, tail_biting_states, weights=(1,) * 256):
    """Return the minimum squared error of a tail-biting path through one of `tail_biting_states`, without pruning."""
    windows = np.arange(2**code.window_bits)
    state_count = 2**code.state_bits
    points = code.table[((windows * code.multiplier % 2**code.window_bits) << code.index_bits) >> code.window_bits]
    costs = np.where(np.arange(state_count) == np.array(tail_biting_states)[:, None], 0, np.inf)
    targets = ring.numpy().reshape(-1, code.values_per_step)
    for target, weight in zip(targets, weights[:: code.values_per_step], strict=True):
        edge_costs = costs[:, windows >> code.step_bits] + weight * np.square(points - target).sum(1)
        costs = edge_costs.reshape(len(costs), 2**code.step_bits, state_count).min(1)
    return costs[range(len(costs)), tail_biting_states].min()


def get_tail_biting_state(fields, code):
    stream = 0
    for field in fields[: 256 // code.values_per_step].tolist():
        stream = stream << code.step_bits | field
    return stream % 2**code.state_bits


def assert_round_trip(fields, code, decoded):
    assert torch.equal(decode_rings(pack_rings(fields, code), code), decoded)


@ALL_BACKENDS
def test_search_is_optimal_when_no_edge_is_pruned(search):
    table = torch.randn(32, 2, generator=torch.Generator().manual_seed(0)).bfloat16().float().numpy()
    code = Code(1, 5, 11, table)  # two edges into each of 16 states
    rings, rates = sample_rings(3, 1)
    row_weights = torch.rand(3, 16, generator=torch.Generator().manual_seed(0)) + 0.5
    fields, decoded = search(rings, rates, Codebook("bf16", {1: code}), row_weights)
    element_weights = to_ring_order(row_weights[:, :, None].expand(3, 16, 16)).numpy()
    for ring, weights, ring_fields, values in zip(rings, element_weights, fields, decoded, strict=True):
        error = (ring - values).square().numpy() @ weights
        state = get_tail_biting_state(ring_fields, code)
        assert error == pytest.approx(search_exhaustively(ring, code, [state], weights), rel=1e-5)
        assert error <= 1.01 * search_exhaustively(ring, code, range(16), weights)


@NUMBA_IN_CI
@pytest.mark.parametrize("rate", [3, 8, 12])
def test_pruned_search_is_within_3_percent_of_exhaustive_search(search, rate):
    bf16_codebook = codebook("bf16", 8)
    code = bf16_codebook.codes[rate]
    rings, rates = sample_rings(3, rate)
    fields, decoded = search(rings, rates, bf16_codebook)
    min_error = sum(
        search_exhaustively(ring, code, [get_tail_biting_state(ring_fields, code)])
        for ring, ring_fields in zip(rings, fields, strict=True)
    )
    assert min_error * 0.9999 <= (rings - decoded).square().sum() <= min_error * 1.03
    assert_round_trip(fields, code, decoded)


@pytest.mark.parametrize(("family", "state_bits"), list(itertools.product([FP8, BF16], (8, 10))))
def test_every_code_round_trips_and_has_its_recorded_distortion(family, state_bits):
    family_codebook = codebook(family, state_bits)
    for rate, code in family_codebook.codes.items():
        rings, rates = sample_rings(128, rate)
        rings = rings.clamp(-4, 4)  # one sample beyond a table's range would dominate the mean of so few
        fields, decoded = search_trellis(rings, rates, family_codebook)
        assert_round_trip(fields, code, decoded)
        ratio = (rings - decoded).square().mean().item() / get_distortions(family, state_bits)[rate]
        assert abs(10 * math.log10(ratio)) < 0.25, rate


@pytest.mark.parametrize("rate", [2, 8, 26, 32])
def test_classic_window_round_trips_with_any_state_count(rate):
    family = PLAIN_FAMILIES["bf16"]
    plain_codebook = codebook(family, 8)
    rings, rates = sample_rings(4, rate)
    fields, decoded = search_trellis(rings, rates, plain_codebook)
    assert_round_trip(fields, plain_codebook.codes[rate], decoded)
    assert (rings - decoded).square().mean() < 2 * get_distortions(family, 8)[rate]


@NUMBA_IN_CI
def test_mixed_rates_in_one_call_match_separate_calls(search):
    bf16_codebook = codebook("bf16", 8)
    rates = torch.tensor([9, 32, 5], dtype=torch.uint8)
    rings, _ = sample_rings(3, 0)
    rings[0, :3] = torch.tensor([1e4, -50, 0])
    fields, decoded = search(rings, rates, bf16_codebook)
    for index, rate in enumerate(rates.tolist()):
        single = slice(index, index + 1)
        assert torch.equal(search(rings[single], rates[single], bf16_codebook)[0], fields[single])
        assert_round_trip(fields[single], bf16_codebook.codes[rate], decoded[single])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "state_bits"), [*itertools.product(FAMILIES, (8, 10)), (PLAIN_FAMILIES["bf16"], 8)])
def test_gpu_search_is_deterministic_and_matches_cpu_error(family, state_bits):
    family_codebook = codebook(family, state_bits)
    rings, _ = sample_rings(len(family_codebook.codes) * 256, 0)
    rings = rings * TILE_RMS[family_codebook.grid]
    rates = torch.tensor(list(family_codebook.codes), dtype=torch.uint8).repeat(256)
    fields, decoded = search_trellis(rings.cuda(), rates.cuda(), family_codebook)
    assert torch.equal(fields, search_trellis(rings.cuda(), rates.cuda(), family_codebook)[0])
    _, cpu_decoded = search_trellis(rings, rates, family_codebook)
    for rate, code in family_codebook.codes.items():
        mask = rates == rate
        assert_round_trip(fields[mask], code, decoded[mask])
        gpu_error, cpu_error = ((values.cpu() - rings)[mask].square().sum().item() for values in (decoded, cpu_decoded))
        assert gpu_error == pytest.approx(cpu_error, rel=0.01)
