"""RMSNorm and SwiGLU match torch, in isolation and while they overlap with multiplies."""

import pytest
import torch
from torch.nn import functional

from support.kernel_units import build_activations, build_matrix
from tessera.kernels.cuda.device import DeviceProperties, get_device_properties
from tessera.kernels.cuda.fused_ops import add_rms_norm, apply_swiglu
from tessera.kernels.linear import CodedLinear


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_and_properties(request):
    if request.param == "cuda":
        return "cuda", get_device_properties(torch.device("cuda"))
    request.getfixturevalue("exact_interpreter")
    return "cpu", DeviceProperties(89, 2, use_tuned_kernels=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("column_count", [1, 576, 1100, 4096])
def test_rms_norm_and_swiglu_match_torch_on_strided_inputs(device_and_properties, column_count, dtype):
    device, gpu = device_and_properties
    inputs = torch.randn(3, 2 * column_count, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    x, residual = inputs.chunk(2, 1)
    weight = x[0] + 1
    total = x.float() + residual.float()
    expected = functional.rms_norm(total, [column_count], weight.float(), 1e-2).to(dtype), total.to(dtype)
    torch.testing.assert_close(add_rms_norm(x, residual, weight, 1e-2, gpu), expected)
    torch.testing.assert_close(apply_swiglu(inputs, gpu), (functional.silu(x.float()) * residual.float()).to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [1, 16, 300])
def test_overlapping_layers_equal_synchronized_layers(token_count):
    device = torch.device("cuda")
    gpu = get_device_properties(device)
    gate_up_proj = CodedLinear([build_matrix("e4m3", 16384, 2048)], "streamed", device)
    down_proj = CodedLinear([build_matrix("e4m3", 2048, 8192)], "streamed", device)
    inputs = build_activations(token_count, 2048, dtype=torch.bfloat16).cuda()
    weight = torch.ones_like(inputs[0])

    def run_layers(synchronize):
        x = inputs
        residual = inputs
        for _ in range(6):
            x, residual = add_rms_norm(x, residual, weight, 1e-5, gpu)
            synchronize()
            for operation in gate_up_proj, lambda x: apply_swiglu(x, gpu), down_proj:
                x = operation(x)
                synchronize()
        return x

    expected = run_layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run_layers(lambda: None)
    assert expected.isfinite().all()
    for _ in range(20):
        y.zero_()
        graph.replay()
        assert torch.equal(y, expected)
