"""State between layers: the teacher, the Hessians and drift correction must see what the whole model computes."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from transformers import CONFIG_MAPPING

from support.architectures import VARIANTS, save_architecture
from support.model_texts import CPU
from tessera.encoder import drift, statistics
from tessera.encoder.statistics import HessianCollector, sample_label_gradient
from tessera.flows.context import load_model_context
from tessera.format.inventory import LAYER
from tessera.models import activation_store, structure
from tessera.models.loading import compute_logits, load_model
from tessera.models.sampling import sampler
from tessera.models.state.store import StateStore

TOKENS = torch.randint(250, (2, 40), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(TOKENS, dtype=torch.bool)
ARCHITECTURES = [
    "gemma4_shared_kv",  # a shared mapping, per-layer inputs, and a view of the hidden states between layers
    "zaya",  # a second return value with a gradient
    "glm_moe_dsa_shared_indexer",  # one of integers
    "inkling2_text",  # later layers and the head read the outputs of several layers
    pytest.param("gemma3n_text", marks=pytest.mark.slow),  # the batch is the second axis
    pytest.param("deepseek_v4", marks=pytest.mark.slow),  # several residual streams
    pytest.param("kolibri1_1", marks=pytest.mark.slow),  # a shared mapping and a shared indexer
]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def context(request, tmp_path_factory):
    if request.param not in VARIANTS and request.param not in CONFIG_MAPPING:
        pytest.skip(f"this release of Transformers lacks {request.param}")
    return load_model_context(save_architecture(request.param, tmp_path_factory.mktemp(request.param)), "cpu")


@pytest.fixture(autouse=True)
def spill_activations(monkeypatch):
    monkeypatch.setitem(activation_store.DEVICE_CAPACITY_BYTES, "cpu", 0)


def list_dense_names(context):
    return [name for name, matrix in context.inventory.matrices.items() if matrix.role == LAYER]


def record_single_calls(model, names):
    """Run `model` on TOKENS. Return its logits, and the input and output of each of `names` that it calls once."""
    calls = defaultdict(list)
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, x, y, name=name: calls[name].append((x[0], y)))
    logits = compute_logits(model, TOKENS)
    return logits, {name: pairs[0] for name, pairs in calls.items() if len(pairs) == 1}


def collect_factors(context, names, scratch_directory):
    collector = HessianCollector(context.layerwise_model, context.inventory, names, [(TOKENS, MASK)], 1)
    return dict(collector.collect_factors(scratch_directory, lambda _: None))


@torch.no_grad()
def test_teacher_equals_the_whole_model_and_only_the_final_state_stays_stored(context, tmp_path):
    model = context.layerwise_model
    with StateStore(tmp_path / "scratch", CPU) as store:
        for layer_index, calls in enumerate(model.embed_batches([TOKENS], store)):
            store.apply_layer(model.load_layer(layer_index), calls)
        assert len(list(store.directory.iterdir())) == len(model.final_keys)
        logits = model.compute_logits(TOKENS, model.load_final_hidden_states(store, 0))
    expected = compute_logits(load_model(context.source.directory, CPU), TOKENS)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("segment_bytes", [0, 2**30])
def test_gradients_flow_back_through_the_state(context, segment_bytes, tmp_path, monkeypatch):
    monkeypatch.setitem(statistics.SEGMENT_BYTES, "cpu", segment_bytes)
    names = list_dense_names(context)
    factors = collect_factors(context, names, tmp_path)

    logits, calls = record_single_calls(load_model(context.source.directory, CPU).requires_grad_(), names)
    logit_gradient = sample_label_gradient(logits, MASK, torch.Generator().manual_seed(0))
    outputs = [y for _, y in calls.values()]
    gradients = dict(zip(calls, torch.autograd.grad(logits, outputs, logit_gradient), strict=True))
    for group, members in context.inventory.partition_by_group(calls).items():
        expected = torch.cat([gradients[name].flatten(0, -2) for name in members], 1).norm(dim=1)
        # Segment inputs are stored in BF16, which can change the experts of a few tokens.
        relative_errors = (factors[group].token_weights - expected).abs() / expected
        assert relative_errors.nanmedian() < 0.05, group


@torch.no_grad()
def test_drift_correction_sees_the_inputs_of_the_partly_encoded_model(context, tmp_path, monkeypatch):
    names = list_dense_names(context)
    groups = context.inventory.partition_by_group(names)
    drifted_inputs = {}
    hessian = SimpleNamespace(token_weights=torch.ones(TOKENS.numel()), G=None)
    monkeypatch.setattr(drift, "fit_correction", lambda samples, *_: next(samples)[2])
    encoder = SimpleNamespace(
        encode=lambda group, corrector: drifted_inputs.update({groups[group][0]: corrector(hessian)}),
        dequantize_groups=lambda keys: [
            (name, context.read_weights([name])[0].roll(1, 0)) for key in keys for name in groups[key]
        ],
    )
    drift.encode_in_order(context.layerwise_model, context.inventory, names, [TOKENS], encoder, tmp_path)

    model = load_model(context.source.directory, CPU)
    for name, weight in encoder.dequantize_groups(groups):
        model.get_submodule(name).weight.copy_(weight)
    _, calls = record_single_calls(model, drifted_inputs)
    assert len(calls) > 0.8 * len(groups)
    for name, (x, _) in calls.items():
        assert ((drifted_inputs[name] - x.flatten(0, -2)).norm(dim=1) / x.norm(dim=-1).flatten()).median() < 0.05, name


def test_an_indexer_is_kept_or_else_calibrated_without_gradients(tmp_path, monkeypatch):
    directory = save_architecture("deepseek_v32", tmp_path / "model", num_hidden_layers=2)
    assert not any("indexer" in name for name in load_model_context(directory, "cpu").inventory.matrices)

    monkeypatch.setattr(structure, "INDEXER_NAME", "another_name")
    context = load_model_context(directory, "cpu")
    names = [name for name in list_dense_names(context) if ".layers.0." in name]
    factors = collect_factors(context, names, tmp_path / "scratch")
    key_name = "model.layers.0.self_attn.indexer.wk"
    _, calls = record_single_calls(load_model(directory, CPU), [key_name])
    x = calls[key_name][0].flatten(0, -2)
    H = x.T @ x
    assert (factors[key_name].H - H / H.trace()).norm() < 0.02 * factors[key_name].H.norm()
    costs = {
        group: factors[group].G.diagonal(dim1=1, dim2=2).mean() * context.read_weights(members)[0].square().mean()
        for group, members in context.inventory.partition_by_group(names).items()
    }
    assert costs[key_name] == pytest.approx(max(cost for group, cost in costs.items() if "indexer" not in group))


def test_sampling_batch_size_counts_recurrent_state(tmp_path, monkeypatch):
    options = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 64}
    model = load_model(save_architecture("qwen3_5_text", tmp_path, num_hidden_layers=2, **options), CPU)
    state_bytes = 64 * 32 * 32 * 4  # value heads, key size, value size, float32
    monkeypatch.setitem(sampler.KV_CACHE_BYTES, "cpu", 10 * state_bytes)
    assert 5 < sampler._compute_max_batch_size(model, 8) < 10
