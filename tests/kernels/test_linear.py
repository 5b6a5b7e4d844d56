"""CodedLinear and CodedExperts. Tests that take `device` run on the CPU, in Triton's interpreter and on a GPU."""

import json
from copy import deepcopy
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

from support.kernel_units import (
    CODEBOOKS,
    build_activations,
    build_matrix,
    build_random_codebook,
    compute_reference_product,
    compute_relative_error,
)
from tessera.kernels import footprint, reference
from tessera.kernels.linear import CodedExperts, CodedLinear, run_linear

CPU = torch.device("cpu")
ALL_GRIDS = pytest.mark.parametrize("grid", CODEBOOKS)
ALL_MODES = pytest.mark.parametrize("mode", ["streamed", "resident"])
ROUTE_CONTRACT = json.loads(files("tessera").joinpath("contracts/routes.json").read_text())
ROUTES = {route["name"]: route for route in ROUTE_CONTRACT["routes"]}
FAMILY_NAMES = {"e2m1": "nvfp4", "e4m3": "fp8", "int8": "int8", "bf16": "bf16"}
# An activation halfway between two grid values may round either way, and Hopper accumulates FP8 products in 14 bits.
TOLERANCES = {"e2m1": 3e-3, "e4m3": 3e-3, "int8": 1e-3, "bf16": 3e-4}


def assert_routes_match_contract(layer, grid):
    assert layer.routes
    for name in layer.routes:
        assert ROUTES[name]["mode"] == layer.mode
        assert FAMILY_NAMES[grid] in ROUTES[name]["families"]
        assert not (ROUTES[name]["native"] and ("portable" in name or "widened" in name or "emulated" in name))


def assert_matches_reference(y, x, members, bias=None):
    assert compute_relative_error(y, compute_reference_product(x, members, bias)) < TOLERANCES[members[0].grid]


@ALL_GRIDS
def test_every_rate_decodes_exactly(device, grid):
    matrix = build_matrix(grid, 192, 448)
    tile = CodedLinear([matrix], "resident", device).backend.packed.weights
    actual_tensors = (tile.nibbles, tile.scales) if grid == "e2m1" else (tile,)
    expected_tensors = reference.decode_nvfp4(matrix) if grid == "e2m1" else (reference.decode_tile(matrix),)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_codebook_with_unusual_table_shapes_matches_reference(device):
    matrix = build_matrix(build_random_codebook("bf16", [(3, 4, 9), (5, 2, 4), (40, 1, 12)]), 64, 192)
    x = build_activations(2, 192)
    assert_matches_reference(CodedLinear([matrix], "streamed", device)(x.to(device)), x, [matrix])


@ALL_GRIDS
def test_unrotated_matrix_rounds_ties_like_reference(device, grid):
    code_shapes = [(4, 2, 11), (7, 2, 11)] if grid == "e2m1" else [(2, 1, 14), (8, 1, 14), (16, 1, 14)]
    matrix = build_matrix(build_random_codebook(grid, code_shapes, rotated=False), 100, 192)
    matrix = replace(matrix, column_scales=torch.ones_like(matrix.column_scales))
    layer = CodedLinear([matrix], "streamed", device)
    for token_count in (2, 9) if device.type == "cpu" else (2, 40, 300):
        x = (build_activations(token_count, 192) * 8).round()
        assert_matches_reference(layer(x.to(device)), x, [matrix])


@ALL_GRIDS
@ALL_MODES
def test_padded_members_with_different_rates_and_a_bias(device, grid, mode):
    members = [
        build_matrix(grid, 100, 172, seed=1),
        build_matrix(grid, 7, 172, [3, 4], seed=2),
        build_matrix(grid, 65, 172, [6, 8], seed=3),
    ]
    bias = build_activations(172)
    layer = CodedLinear(members, mode, device, bias)
    assert not layer.routes
    for token_count in (1, 3, 9) if device.type == "cpu" else (1, 3, 9, 24, 30, 64, 65, 200, 300):
        x = build_activations(token_count, 172)
        assert_matches_reference(layer(x.to(device)), x, members, bias)
    assert_routes_match_contract(layer, grid)
    route_kinds = {kind for kind in ("direct", "decode", "resident") for name in layer.routes if kind in name}
    assert route_kinds == ({"direct", "decode"} if mode == "streamed" else {"resident"})


@ALL_GRIDS
def test_input_wider_than_one_triton_program(device, grid):
    column_count = 33000 if device.type == "cuda" else 4200
    matrix = build_matrix(grid, 3, column_count)
    x = build_activations(1, column_count)
    x[0, -1] = 500
    assert_matches_reference(CodedLinear([matrix], "streamed", device)(x.to(device)), x, [matrix])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_and_leading_axes_are_preserved(device, dtype):
    matrix = build_matrix("bf16", 64, 128)
    x = build_activations(2, 2, 256, dtype=dtype)
    layer = CodedLinear([matrix], "streamed", device)
    for columns in slice(128), slice(None, None, 2):
        y = layer(x.to(device)[..., columns])
        expected = compute_reference_product(x[..., columns].reshape(4, 128), [matrix])
        assert (y.dtype, y.shape) == (dtype, (2, 2, 64))
        assert compute_relative_error(y.view(4, 64), expected) < torch.finfo(dtype).eps
    assert layer(x[:, :0, :128].to(device)).shape == (2, 0, 64)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:All-NaN")
@ALL_GRIDS
def test_zero_or_nan_token_does_not_affect_other_tokens(device, grid):
    matrix = build_matrix(grid, 64, 128)
    x = build_activations(3, 128)
    x[0] = 0
    x[1, 5] = torch.nan
    y = CodedLinear([matrix], "streamed", device)(x.to(device))
    assert not y[0].any()
    assert y[1].isnan().all()
    assert_matches_reference(y[2:], x[2:], [matrix])


@ALL_GRIDS
@ALL_MODES
def test_held_bytes_equal_the_footprint(device, grid, mode):
    experts = [[build_matrix(grid, 70, 130, seed=seed), build_matrix(grid, 5, 130, seed=seed)] for seed in range(2)]
    extents = [
        [footprint.Extent(member.rows, member.columns, (int(member.rates.sum()),)) for member in members]
        for members in experts
    ]
    assert CodedLinear(experts[0], mode, device).held_bytes == footprint.module_bytes(extents[:1], grid, mode)
    assert CodedExperts(experts, mode, device).held_bytes == footprint.module_bytes(extents, grid, mode)


@ALL_GRIDS
@ALL_MODES
def test_experts_with_uneven_token_counts_and_different_column_scales(device, grid, mode):
    experts = [[build_matrix(grid, 40, 100, seed=2 * expert + member) for member in range(2)] for expert in range(6)]
    experts[3] = [replace(member, column_scales=-2 * member.column_scales) for member in experts[3]]
    layer = CodedExperts(experts, mode, device)
    for token_count in (9,) if device.type == "cpu" else (1, 9, 20, 33, 40, 700):
        choices = torch.stack([torch.full((token_count,), 3), torch.arange(token_count) % 3 * 2], 1)
        choices[token_count // 2 :: 9, 1] = -1
        choices[1::9, 1] = 6
        for x in build_activations(token_count, 100), build_activations(token_count, 2, 100):
            x_by_choice = x.view(token_count, -1, 100).expand(-1, 2, -1)
            expected = torch.zeros(token_count, 2, 80)
            for expert in set(choices.flatten().tolist()) - {-1, 6}:
                expected[choices == expert] = compute_reference_product(x_by_choice[choices == expert], experts[expert])
            assert compute_relative_error(layer(x.to(device), choices.to(device)), expected) < TOLERANCES[grid]
    assert_routes_match_contract(layer, grid)


def test_input_of_wrong_width_dtype_or_device_is_rejected():
    layer = CodedLinear([build_matrix("bf16", 64, 128)], "streamed", CPU)
    for x in torch.zeros(2, 64), torch.zeros(2, 128, dtype=torch.float64), torch.zeros(2, 128, device="meta"):
        with pytest.raises(ValueError, match="Expected x"):
            layer(x)


def test_choices_of_wrong_shape_or_dtype_are_rejected():
    layer = CodedExperts([[build_matrix("bf16", 64, 128)]], "streamed", CPU)
    for choices in torch.zeros(3, 1, dtype=torch.int64), torch.zeros(2, dtype=torch.int64), torch.zeros(2, 1):
        with pytest.raises(ValueError, match="choices must"):
            layer(torch.zeros(2, 128), choices)


@ALL_GRIDS
def test_module_does_not_alias_its_source_tensors(grid):
    matrix = build_matrix(grid, 64, 128)
    x = build_activations(2, 128)
    bias = torch.ones(64)
    layer = CodedLinear([matrix], "streamed", CPU, bias)
    expected = compute_reference_product(x, [matrix], bias)
    for tensor in bias, *(value for value in vars(matrix).values() if isinstance(value, torch.Tensor)):
        tensor.zero_()
    assert compute_relative_error(layer(x), expected) < 3e-3


def test_deep_copy_works_after_the_original_is_freed():
    matrix = build_matrix("bf16", 64, 128)
    x = build_activations(2, 128)
    layer = deepcopy(CodedLinear([matrix], "streamed", CPU))
    assert_matches_reference(layer(x), x, [matrix])
    assert layer.routes == {"cpu-direct": 1}


def test_one_compiled_graph_serves_every_batch_size_and_counts_routes():
    dense = CodedLinear([build_matrix("e4m3", 100, 128)], "streamed", CPU)
    experts = CodedExperts([[build_matrix("e4m3", 64, 100, seed=seed)] for seed in range(2)], "resident", CPU)

    def run_model(x):
        return experts(dense(x), (x[:, :2] > 0).long()).sum(1)

    run_compiled = torch.compile(run_model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for token_count in 3, 40:
            x = build_activations(token_count, 128)
            assert torch.equal(run_compiled(x), run_model(x))
    assert dense.routes == {"cpu-direct": 2, "cpu-decode": 2}
    torch.library.opcheck(run_linear, (build_activations(3, 128), None, dense.handle, dense.rows))


def test_result_is_independent_of_default_dtype_and_autocast():
    matrix = build_matrix("bf16", 64, 128)
    x = build_activations(20, 128)
    expected = CodedLinear([matrix], "resident", CPU)(x)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            assert torch.equal(CodedLinear([matrix], "resident", CPU)(x), expected)
    finally:
        torch.set_default_dtype(torch.float32)
