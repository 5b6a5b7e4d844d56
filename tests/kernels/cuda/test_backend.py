"""Tests of the CUDA backend that need a GPU: full-size launches, overlapping kernels and CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from triton.experimental import gluon

from support.kernel_units import (
    CODEBOOKS,
    build_activations,
    build_matrix,
    compute_reference_product,
    compute_relative_error,
)
from tessera.kernels import linear, reference
from tessera.kernels.cuda import backend, device
from tessera.kernels.cuda.hopper import wgmma
from tessera.kernels.cuda.slabs import primitives
from tessera.kernels.cuda.slabs.layout import repack_stream, restore_stream
from tessera.kernels.linear import CodedExperts, CodedLinear
from tessera.kernels.stack import pack_matrices

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
MODES = ["streamed", "resident"]


@pytest.fixture(params=[90, 80, 86, 89], ids="sm{}".format)
def architecture(request, monkeypatch):
    """Build modules with the configuration of each architecture, all of which a Hopper GPU runs."""
    properties = replace(device.get_device_properties(CUDA), architecture=request.param)
    monkeypatch.setattr(device, "get_device_properties", lambda _: properties)


@pytest.mark.usefixtures("architecture")
@pytest.mark.parametrize("grid", CODEBOOKS)
@pytest.mark.parametrize("shape", [(40, 1), (576, 1536), (4160, 2112), (64, 16384), (140000, 64)], ids=str)
def test_both_modes_match_the_reference_and_are_deterministic(grid, shape):
    matrix = build_matrix(grid, *shape)
    layers = [CodedLinear([matrix], mode, CUDA) for mode in MODES]
    x = 16 * build_activations(530, shape[1], dtype=torch.bfloat16)
    expected = compute_reference_product(x, [matrix])
    for layer in layers:
        for token_count in 1, 3, 16, 24, 32, 64, 100, 530:
            y = layer(x[:token_count].cuda())
            assert compute_relative_error(y, expected[:token_count]) < (2e-2 if grid == "e2m1" else 5e-3)
            assert torch.equal(y, layer(x[:token_count].cuda()))


@pytest.mark.usefixtures("architecture")
@pytest.mark.parametrize("grid", ["e4m3", "int8", "bf16"])
@pytest.mark.parametrize("rates", [[8], [12], [16], [7, 8, 8, 10], [9, 12, 14, 14, 14, 14, 14, 14, 16]], ids=str)
def test_every_shared_table_layout_dequantizes_exactly(grid, rates):
    matrix = build_matrix(grid, 640, 576, rates)
    tile = CodedLinear([matrix], "resident", CUDA).backend.packed.weights
    assert torch.equal(tile.cpu().float(), reference.decode_tile(matrix).float())


def test_restoring_a_repacked_stream_gives_the_stored_order():
    stream = pack_matrices([[build_matrix("e2m1", 192, 448)]], CUDA).weights
    restored = restore_stream(repack_stream(stream))
    assert torch.equal(restored.words, stream.words)
    assert torch.equal(restored.scale_indices, stream.scale_indices)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("column_count", [2**17, 2**18])
def test_int8_sums_of_extreme_values_do_not_overflow(mode, column_count):
    code = CODEBOOKS["int8"].codes[2]
    codebook = replace(CODEBOOKS["int8"], codes={2: replace(code, table=0 * code.table - 128)}, rotated=False)
    matrix = build_matrix(codebook, 64, column_count)
    matrix = replace(matrix, column_scales=torch.ones_like(matrix.column_scales))
    x = torch.ones(300, column_count)
    expected = compute_reference_product(x[:1], [matrix])
    layer = CodedLinear([matrix], mode, CUDA)
    for token_count in 1, 64, 300:
        assert compute_relative_error(layer(x[:token_count].cuda())[-1:], expected) < 1e-3


@pytest.mark.parametrize("grid", ["e4m3", "int8", "bf16"])
def test_large_matrix_takes_the_direct_route_for_the_widest_tile(grid):
    matrix = build_matrix(grid, 4160, 4160, [7, 8, 10])
    x = build_activations(200, 4160)
    layer = CodedLinear([matrix], "streamed", CUDA)
    assert compute_relative_error(layer(x.cuda()), compute_reference_product(x, [matrix])) < 3e-3
    assert layer.routes == {"direct": 1}


@pytest.mark.parametrize("grid", CODEBOOKS)
@pytest.mark.parametrize("token_count", [16, 60])
def test_grouped_gemv_matches_the_reference_for_any_number_of_active_experts(grid, token_count):
    matrices = [build_matrix(grid, 4096, 4160, [6, 7, 8], seed) for seed in range(3)]
    layer = CodedExperts([[matrix] for matrix in matrices * 4], "streamed", CUDA)
    x = build_activations(token_count, 4160)
    products = torch.stack([compute_reference_product(x, [matrix]) for matrix in matrices])
    token = torch.arange(token_count)
    for choices in token % 12, token % 2 * 7:
        y = layer(x.cuda(), choices[:, None].cuda())[:, 0]
        assert compute_relative_error(y, products[choices % 3, token]) < (2e-2 if grid == "e2m1" else 3e-3)
    assert not layer(x.cuda(), torch.full((token_count, 1), -1, device=CUDA)).any()


@gluon.jit
def run_invalid_ptx_kernel():
    primitives.run_ptx("no.such.instruction;", 1, "", ())


def test_compile_error_falls_back_to_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(wgmma, "multiply", lambda *arguments: run_invalid_ptx_kernel[1,]())
    monkeypatch.setattr(linear, "FALLBACK_DEVICES", set())
    matrix = build_matrix("e4m3", 256, 256)
    x = build_activations(3, 256)
    with pytest.warns(UserWarning, match="slower portable kernels.*PTXAS"):
        layer = CodedLinear([matrix], "streamed", CUDA)
    assert compute_relative_error(layer(x.cuda()), compute_reference_product(x, [matrix])) < 3e-3
    assert layer.routes == {"portable-direct-widened": 1}


def test_tile_larger_than_the_workspace_is_dequantized_in_passes(monkeypatch):
    monkeypatch.setattr(backend, "MAX_WORKSPACE_BYTES", 200_000)
    matrix = build_matrix("e4m3", 1000, 512)
    x = build_activations(300, 512)
    bias = build_activations(1000)
    layer = CodedLinear([matrix], "streamed", CUDA, bias)
    assert compute_relative_error(layer(x.cuda()), compute_reference_product(x, [matrix], bias)) < 3e-3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("token_count", [1, 12, 40, 300])
def test_cuda_graph_of_chained_layers_replays_on_new_inputs(mode, token_count):
    """Each kernel starts before the previous one has completed, and reuses memory that the previous one read."""
    dense = CodedLinear([build_matrix("e4m3", 2048, 2048)], mode, CUDA)
    routed = CodedExperts([[build_matrix("e4m3", 2048, 2048, seed=expert)] for expert in range(4)], mode, CUDA)
    x = torch.zeros(token_count, 2048, device=CUDA)
    choices = torch.zeros(token_count, 1, dtype=torch.int64, device=CUDA)

    def run_layers(synchronize):
        y = x
        for layer in dense, dense, lambda y: routed(y, choices)[:, 0], dense, dense:
            y = layer(y)
            synchronize()
        return y

    run_layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run_layers(lambda: None)
    for _ in range(5):
        x.normal_()
        choices.random_(4)
        graph.replay()
        assert y.isfinite().all()
        assert torch.equal(y, run_layers(torch.cuda.synchronize))


@pytest.mark.parametrize("mode", MODES)
def test_torch_compile_with_cuda_graphs_equals_eager_execution(mode):
    layer = CodedLinear([build_matrix("e4m3", 256, 256)], mode, CUDA)
    compiled = torch.compile(lambda x: 2 * layer(x), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(5, 256, device=CUDA, dtype=torch.bfloat16)
        assert torch.equal(compiled(x), 2 * layer(x))
