"""The encoder's passes over a LayerwiseModel: Hessian factors, drift correction and screens."""

import gc
import weakref
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import tessera
from support.model_texts import CPU
from support.tiny import build_tiny_model, save_model, save_tiny_model
from tessera.encoder import drift, recipe, statistics
from tessera.encoder.statistics import HessianCollector, sample_label_gradient
from tessera.format import accountant
from tessera.models import activation_store
from tessera.models.layerwise import LayerwiseModel
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory
from tessera.models.text.tokens import iterate_batches

TOKENS = torch.randint(250, (4, 64), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("segment_bytes", "segment_count"), [(0, 2), (2**30, 1)])
def test_layerwise_hessian_factors_equal_those_of_the_whole_model(
    llama, tmp_path, monkeypatch, segment_bytes, segment_count
):
    monkeypatch.setitem(statistics.SEGMENT_BYTES, "cpu", segment_bytes)
    monkeypatch.setitem(activation_store.DEVICE_CAPACITY_BYTES, "cpu", 0)  # spill every activation to disk
    source = SourceModel(str(llama))
    sequences = [TOKENS[0], TOKENS[1, :30], TOKENS[2, :1]]
    inventory = build_inventory(source)
    collector = HessianCollector(
        LayerwiseModel(source, CPU), inventory, inventory.layer_matrix_names, list(iterate_batches(sequences, CPU)), 64
    )
    assert len(collector.segments) == segment_count
    factors = dict(collector.collect_factors(tmp_path / "scratch", lambda _: None))["model.layers.0.mlp.down_proj"]
    assert not list((tmp_path / "scratch").iterdir())

    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    activations = []  # the input and the output of down_proj
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, inputs, y: activations.extend([inputs[0], y]))
    ((tokens, mask),) = collector.batches
    logits = model(tokens).logits
    (g,) = torch.autograd.grad(
        logits, activations[1], sample_label_gradient(logits, mask, torch.Generator().manual_seed(0))
    )
    x = activations[0].detach()[mask]
    g = g[mask]
    H = x.T @ (x * g.norm(dim=1, keepdim=True))
    G = g.T @ (g * x.square().sum(1, keepdim=True)) / 95
    assert (factors.H - H / H.trace()).norm() < 0.03 * factors.H.norm()
    assert (factors.G[0] - G).norm() < 0.03 * G.norm()
    assert factors.token_weights.count_nonzero() == 95


@pytest.mark.parametrize(
    ("model_type", "expected_gains"),
    [("llama", [1, 1]), ("phi3", [1, 1]), ("granitemoe", [0.22, 0.22]), ("gemma2", [])],
)
def test_drift_correction_finds_the_modules_that_add_to_the_residual_stream(tmp_path, model_type, expected_gains):
    source = SourceModel(str(save_tiny_model(model_type, tmp_path)))
    layerwise_model = LayerwiseModel(source, CPU)
    matrices = build_inventory(source).matrices
    state, calls = layerwise_model.trace_layers(TOKENS)
    dense_names = layerwise_model.select_layer_modules(
        0, [name for name, matrix in matrices.items() if matrix.role == "layer"]
    )
    order, gains = drift._find_residual_gains(
        layerwise_model.load_layer(0, group_experts=True), calls[0], state, list(dense_names.values())
    )
    assert order[0] in ("self_attn.q_proj", "self_attn.qkv_proj")
    assert list(gains.values()) == pytest.approx(expected_gains, rel=0.01)
    assert all(name.endswith(("o_proj", "down_proj", "experts")) for name in gains)


@pytest.mark.slow
def test_drift_correction_lowers_served_kl(tmp_path, monkeypatch):
    model = save_model(build_tiny_model(num_hidden_layers=3), tmp_path / "model")
    kl_means = []
    for is_enabled in (False, True):
        monkeypatch.setitem(recipe.EFFORTS, "best", (8, 64, is_enabled))
        tessera.encode(model, rung="bf16@2.5", effort="best", out=tmp_path / str(is_enabled), calibration_tokens=8192)
        kl_means.append(tessera.eval(tmp_path / str(is_enabled), teacher=model, eval_tokens=2048)["kl_mean"])
    assert kl_means[1] < 0.95 * kl_means[0]


def test_encode_with_drift_correction_writes_finished_shards_and_resumes(llama, home, tmp_path, monkeypatch):
    monkeypatch.setattr(accountant, "SHARD_BYTES", 40000)
    encode = partial(tessera.encode, llama, rung="fp8@3", effort="best", calibration_tokens=1024)
    fit_correction = drift.fit_correction
    calls = []

    def fit_or_interrupt(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return fit_correction(*arguments)

    monkeypatch.setattr(drift, "fit_correction", fit_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        encode(out=tmp_path / "out")
    finished_shards = {path.name: path.stat() for path in home.glob("cache/*/model-*.safetensors")}
    resumed = encode(out=tmp_path / "out")
    assert 1 < len(finished_shards) < len(list(tmp_path.glob("out/model-*")))
    assert all(
        next(home.glob(f"cache/*/{name}")).stat().st_mtime_ns == finished_shards[name].st_mtime_ns
        for name in finished_shards
    )
    assert not list(home.glob("cache/*/*.unit"))
    assert len(calls) == 8 + 1
    assert resumed["digest"] == encode(out=tmp_path / "uninterrupted", home=tmp_path / "home")["digest"]


def test_only_one_layer_of_experts_is_in_memory_at_a_time(tmp_path, monkeypatch):
    """Two of DeepSeek-V3's would exceed a GPU. A reference cycle must not keep one alive until the collector runs."""
    load_experts = LayerwiseModel._load_experts
    storages = []
    live_counts = []

    def load_and_count(self, name, module, dtype):
        load_experts(self, name, module, dtype)
        storages.append(weakref.ref(module.down_proj.untyped_storage()))
        live_counts.append(sum(storage() is not None for storage in storages))

    monkeypatch.setattr(LayerwiseModel, "_load_experts", load_and_count)
    model = save_tiny_model("qwen3_moe", tmp_path / "model")
    gc.disable()
    try:
        tessera.encode(model, rung="fp8@4", effort="best", calibration_tokens=1024, out=tmp_path / "out")
    finally:
        gc.enable()
    assert len(live_counts) > 6
    assert set(live_counts) == {1}


def test_screen_ranks_methods_at_equal_size_and_attests_nothing(cli, llama, home):
    options = "--rungs", "bf16@4,nvfp4@3.75", "--recipes", "default,plain", "--layers", 1, "--calibration-tokens", 4096
    status, report, _ = cli("screen", llama, *options, "--eval-tokens", 512, "--json")
    rows = {(row["method"], row["activations"]): row for row in report["methods"]}
    candidate, rtn, gptq = (
        rows[name, "bf16"] for name in ("bf16@4, default", "int4, groups of 64, nearest", "int4, groups of 64, GPTQ")
    )
    assert status == 0
    assert 2 * candidate["bytes"] == tessera.price(llama, rung="bf16@4")["encoded_bytes"] <= 2 * gptq["bytes"]
    assert candidate["error"] < gptq["error"] < rtn["error"]
    assert candidate["error_served"] == pytest.approx(candidate["error"], rel=0.02)
    for name in ("nvfp4@3.75, default", "nvfp4@3.75, plain", "stock NVFP4, GPTQ"):
        assert rows[name, "e2m1"]["error_served"] > 1.5 * rows[name, "e2m1"]["error"]
    assert {row["unit"].split(".")[2] for row in report["units"]} == {"1"}
    assert len(tessera.Ledger().sql("FROM receipts WHERE kind = 'screen'")) == 1
    assert tessera.Ledger().rungs() == tessera.Ledger().sql("FROM checkpoints") == []
    assert cli("screen", llama, "--rungs", "fp8@4", "--layers", 2)[0] == 2
