"""The Inductor pass that fuses chains of encoded layers, norms and gates."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tessera.kernels.cuda import fused_ops
from tessera.serving.vllm import sharded_linear
from tessera.serving.vllm.fusion import ops
from tessera.serving.vllm.fusion.graph_pass import fuse_chains

SHAPES = (8, 8), (12, 8), (8, 6), (10, 8)


@pytest.fixture(autouse=True)
def torch_kernels(monkeypatch):
    """Compute the ops with torch. tests/kernels/test_chain.py tests the kernels."""

    def add_rms_norm(x, residual, weight, epsilon, gpu):
        total = x if residual is None else x + residual
        return functional.rms_norm(total, weight.shape, weight, epsilon), total

    def apply_swiglu(x, gpu):
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    shards = [
        SimpleNamespace(is_aligned=False, multiply=torch.nn.Linear(columns, rows).requires_grad_(False))
        for rows, columns in SHAPES
    ]
    monkeypatch.setattr(sharded_linear, "_SHARDS_BY_HANDLE", shards)
    monkeypatch.setattr(ops, "get_device_properties", lambda device: None)
    monkeypatch.setattr(fused_ops, "add_rms_norm", add_rms_norm)
    monkeypatch.setattr(fused_ops, "apply_swiglu", apply_swiglu)


def run_layer(x, residual, weights, handles, variant):
    """Run from one attention's output to the next one's input."""

    def multiply(x, index):
        if variant != "flattened":
            return sharded_linear.multiply_shard(x, handles[index], SHAPES[index][0])
        y = sharded_linear.multiply_shard(x.reshape(-1, x.shape[-1]), handles[index], SHAPES[index][0])
        return y.reshape(*x.shape[:-1], -1)

    def normalize(x, residual, index):
        if variant != "separate_add":
            return ops.add_rms_norm(x, residual, weights[index], 0.1**index)
        total = residual + x
        return ops.apply_rms_norm(total, weights[index], 0.1**index), total

    normalized, first_residual = normalize(multiply(x, 0), residual, 0)
    gate_up = multiply(normalized, 1)
    update = multiply(ops.apply_swiglu(gate_up), 2)
    hidden, last_residual = normalize(update, 2 * residual if variant == "other_residual" else first_residual, 1)
    extra_outputs = {"router": [normalized], "gate_up": [gate_up], "first_residual": [first_residual]}
    return [multiply(hidden, 3), last_residual, *extra_outputs.get(variant, [])]


def create_inputs(token_count):
    return *torch.randn(2, 1, token_count, 8), list(torch.randn(2, 8)), [torch.tensor(index) for index in range(4)]


@pytest.mark.parametrize(
    ("variant", "expected_counts"),
    [
        ("llama", {"chain": 1}),
        ("separate_add", {"chain": 1}),
        ("router", {"part": 1, "add_norm": 1, "chain": 1}),
        ("gate_up", {"chain": 2, "gate": 1}),
        ("first_residual", {"chain": 1, "add_norm": 1, "part": 1}),
        ("other_residual", {"chain": 1, "add_norm": 1, "part": 1}),
    ],
)
def test_fused_graph_has_the_same_outputs(variant, expected_counts):
    module = make_fx(lambda *inputs: run_layer(*inputs, variant), tracing_mode="fake")(*create_inputs(3))
    fuse_chains(module.graph)
    module.graph.lint()
    module.recompile()
    targets = [node.target for node in module.graph.nodes if getattr(node.target, "namespace", "") == "tessera"]
    assert Counter(target.overloadpacket.__name__ for target in targets) == expected_counts
    inputs = create_inputs(3)
    torch.testing.assert_close(module(*inputs), run_layer(*inputs, variant))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "separate_add", "flattened"])
def test_inductor_compiles_one_chain_for_any_token_count(variant):
    chain_counts = []

    def run_pass(graph):
        fuse_chains(graph)
        chain_counts.append(len(graph.find_nodes(op="call_function", target=torch.ops.tessera.chain.default)))

    options = {"post_grad_custom_post_pass": run_pass, "force_disable_caches": True}
    compiled = torch.compile(run_layer, dynamic=True, fullgraph=True, options=options)
    for token_count in 3, 5:
        inputs = create_inputs(token_count)
        torch.testing.assert_close(compiled(*inputs, variant), run_layer(*inputs, variant))
    assert chain_counts == [1]
