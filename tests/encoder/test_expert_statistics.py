"""The grouped forward pass of experts, and their Hessian factors from recorded activations."""

from collections import defaultdict
from contextlib import ExitStack

import pytest
import torch

from support.architectures import save_architecture
from support.encoder_inputs import compute_relative_squared_error
from tessera.encoder import expert_statistics
from tessera.encoder.expert_statistics import PRIOR_TOKEN_COUNT, ExpertRecorder
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.statistics import _register_gradient_hooks
from tessera.models.activation_store import ActivationStore
from tessera.models.experts import UnrolledExperts, is_stacked_experts
from tessera.models.grouped_experts import GroupedExperts
from tessera.models.loading import load_model
from tessera.models.precision import COMPUTE_DTYPES

CPU = torch.device("cpu")
HIDDEN_SIZE = 128
TOKEN_COUNT = 400


def load_experts(directory, model_type, **overrides):
    model = load_model(save_architecture(model_type, directory, **overrides), CPU).requires_grad_(False)
    return next(filter(is_stacked_experts, model.modules()))


def sample_batch():
    """Return inputs, routing that selects only experts 0 to 2 or none, and an output gradient."""
    top_k_index = torch.rand(TOKEN_COUNT, 4).argsort()[:, :2] - 1
    return (
        torch.randn(TOKEN_COUNT, HIDDEN_SIZE),
        top_k_index,
        torch.rand(TOKEN_COUNT, 2),
        torch.randn(TOKEN_COUNT, HIDDEN_SIZE),
    )


def backpropagate_batches(module, batches, device=CPU):
    """Return the outputs of `module` and the gradients of its inputs, concatenated."""
    results = []
    for batch in batches:
        x, top_k_index, top_k_weights, gradient = (tensor.to(device, copy=True) for tensor in batch)
        output = module(x.requires_grad_(), top_k_index, top_k_weights)
        results += [output.detach(), *torch.autograd.grad(output, x, gradient)]
    return torch.cat(results).cpu()


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize(
    ("model_type", "overrides", "capacity_bytes"),
    [("qwen3_moe", {"moe_intermediate_size": 37}, 2**30), ("qwen3_moe", {}, 0), ("gpt_oss", {}, 2**30)],
    ids=["unaligned", "spilled", "biased-transposed-interleaved"],
)
def test_replayed_sums_equal_those_of_hooks_on_each_expert(
    tmp_path, monkeypatch, model_type, overrides, capacity_bytes, device
):
    monkeypatch.setattr(expert_statistics, "PRIOR_TOKEN_COUNT", 0)
    monkeypatch.setitem(expert_statistics.CHUNK_ROW_COUNT, device.type, 300)
    monkeypatch.setitem(expert_statistics.ROW_COUNT_MULTIPLE, device.type, 64)
    stacked = load_experts(tmp_path / "model", model_type, num_hidden_layers=2, **overrides)
    batches = [sample_batch() for _ in range(3)]

    unrolled = UnrolledExperts(stacked)
    expected = defaultdict(list)
    with ExitStack() as hooks:
        for index, expert in enumerate(unrolled):
            for names in (unrolled.up_members, ["down_proj"]):
                members = [expert[name] for name in names]
                member_rows = [member.out_features for member in members]
                expected[index].append(HessianAccumulator(member_rows, members[0].in_features, 2, CPU))
                _register_gradient_hooks(members, expected[index][-1].add_batch, hooks)
        expected_results = backpropagate_batches(unrolled, batches)

    grouped = GroupedExperts(stacked.to(device, COMPUTE_DTYPES[device.type]))
    with ActivationStore(tmp_path / "scratch", device, capacity_bytes=capacity_bytes) as store:
        recorder = ExpertRecorder(grouped, store, 2)
        assert compute_relative_squared_error(backpropagate_batches(grouped, batches, device), expected_results) < 1e-3
        for accumulators, references in zip(recorder.iterate_accumulators(), expected.values(), strict=True):
            for actual, reference in zip(accumulators, references, strict=True):
                assert actual.token_count == reference.token_count
                assert (actual.H.cpu() - reference.H).norm() <= 0.03 * reference.H.norm()
                assert (actual.G.cpu() - reference.G).norm() <= 0.03 * reference.G.norm()
                assert (actual.input_peaks.cpu() >= reference.input_peaks - 0.03 * reference.input_peaks.max()).all()
        assert not list(store.directory.iterdir())


def test_expert_without_tokens_has_the_prior_of_the_layer(tmp_path):
    grouped = GroupedExperts(load_experts(tmp_path / "model", "qwen3_moe"))
    with ActivationStore(tmp_path / "scratch", CPU) as store:
        recorder = ExpertRecorder(grouped, store, 2)
        backpropagate_batches(grouped, [sample_batch()])
        experts = list(recorder.iterate_accumulators())
    used = experts[:3]
    unused = experts[3]
    token_count = sum(expert.up.token_count for expert in used)
    assert unused.up.token_count == 0 < token_count

    prior_weight = PRIOR_TOKEN_COUNT / token_count
    expected_H = prior_weight * sum(expert.up.H - unused.up.H for expert in used)
    expected_G = prior_weight * sum(expert.down.G - unused.down.G for expert in used)
    assert compute_relative_squared_error(unused.up.H, expected_H) < 1e-6
    assert compute_relative_squared_error(unused.down.G, expected_G) < 1e-6
    for isotropic in (unused.up.G[0], unused.down.H):
        torch.testing.assert_close(isotropic / isotropic[0, 0], torch.eye(len(isotropic)))
    assert torch.equal(unused.up.input_peaks, used[0].up.input_peaks)
