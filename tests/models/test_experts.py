"""Mixture-of-experts models, end to end."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tessera
from support.tiny import MOE_CONFIG, build_tiny_model, save_model, save_tiny_model
from tessera.errors import InputError


def test_stacked_and_separate_experts_give_the_same_units(tmp_path):
    model = build_tiny_model("mixtral", **MOE_CONFIG)
    units = []
    for name, is_separate in (("separate", True), ("stacked", False)):
        directory = save_model(model, tmp_path / name, save_original_format=is_separate)
        assert any("experts.3.w2" in tensor for tensor in load_file(directory / "model.safetensors")) == is_separate
        tessera.encode(directory, rung="fp8@4", out=directory / "out", calibration_tokens=512)
        tensors = load_file(directory / "out/model.safetensors")
        units.append({key: tensor for key, tensor in tensors.items() if key.endswith(".unit")})
    assert units[0].keys() == units[1].keys()
    assert all(torch.equal(units[0][name], units[1][name]) for name in units[0])


def test_experts_without_calibration_tokens_are_encoded_and_reported(tmp_path):
    model = save_tiny_model("mixtral", tmp_path / "model", num_local_experts=16, num_experts_per_tok=1)
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": [7] * 127}) + '\n{"input_ids": [9]}')
    result = tessera.encode(model, rung="bf16@6", out=tmp_path / "out", calibration=tmp_path / "text.jsonl")
    token_counts = result["expert_tokens"]["model.layers.0.mlp.experts"]
    assert sorted(token_counts) == [0] * 14 + [1, 127]
    assert result["left"]["model.layers.0.mlp.gate"] == "it routes tokens to experts"
    tessera.decode(tmp_path / "out", out=tmp_path / "decoded", dtype="float32")
    source, decoded = (load_file(directory / "model.safetensors") for directory in (model, tmp_path / "decoded"))
    for name in (name for name in source if "layers.0.block_sparse_moe.experts" in name):
        assert (decoded[name] - source[name]).square().sum() < 2e-3 * source[name].float().square().sum()


def test_plan_does_not_lower_the_rate_of_an_expert_that_calibration_rarely_selects(tmp_path):
    model = save_tiny_model("mixtral", tmp_path / "model", num_local_experts=8, num_experts_per_tok=2)
    common_tokens = torch.randint(7, 9, (64, 128), generator=torch.Generator().manual_seed(0)).tolist()
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in common_tokens))
    options = {"bits": 4, "family": "bf16", "calibration": tmp_path / "text.jsonl"}
    result = tessera.encode(model, **options, out=tmp_path / "out")
    token_counts = result["expert_tokens"]["model.layers.0.mlp.experts"]
    units = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["units"]
    rates = [float(units[f"model.layers.0.mlp.experts.{index}.up_proj"].split("@")[1]) for index in range(8)]
    assert min(token_counts) == 0
    assert rates[token_counts.index(0)] > max(rates) - 1.5


@pytest.mark.slow
def test_moe_model_has_its_own_scope_and_a_plan_cannot_keep_a_single_expert(cli, tmp_path):
    model = save_tiny_model("granitemoe", tmp_path / "model")
    status, report, _ = cli("promote", model, "--bits", 4.5, "--family", "bf16", "--calibration-tokens", 2048, "--json")
    assert (status, report["scope"]["structure"]) == (0, "moe")
    assert report["source_file_bytes"] == (model / "model.safetensors").stat().st_size > 2 * report["file_bytes"]
    (tmp_path / "plan.json").write_text('{"default": "fp8@4", "units": {"*.experts.2.*": "keep"}}')
    with pytest.raises(InputError, match=r"layers\.0\.block_sparse_moe\.experts runs as one module"):
        tessera.price(model, plan=tmp_path / "plan.json")
