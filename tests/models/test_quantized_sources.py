"""FP8 and MXFP4 sources: every reader sees the weights that the codes and scales define."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import tessera
from support.architectures import save_architecture
from support.checkpoint_files import edit_tensors
from support.model_texts import CPU
from support.quantized_sources import FP8_CONFIG, SCHEMES, build_compressed_tensors_config, quantize_model
from support.round_trip import TOKENS, assert_round_trip, compute_reference_logits
from support.tiny import edit_json, save_tiny_model
from tessera.errors import InputError
from tessera.models.loading import compute_logits, load_source_model
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory
from tessera.models.weights import read_tensor, validate_finite_weights

# 160 and 192 both divide evenly into two blocks, so inferring the block size would give wrong weights without an error.
PARTIAL_BLOCKS = {"hidden_size": 192, "intermediate_size": 160}
DOWN_PROJ = "model.layers.1.mlp.down_proj"


def save_source(scheme, directory):
    if scheme == "mxfp4":
        return save_architecture("gpt_oss", directory, num_hidden_layers=2)
    return save_tiny_model("mixtral", directory, **PARTIAL_BLOCKS)


@torch.no_grad()
def assert_same_model(directory, reference_directory):
    source = SourceModel(str(directory))
    reference = SourceModel(str(reference_directory))
    assert source.quantized_tensors
    assert source.config == reference.config
    assert source.specs.keys() == reference.specs.keys()
    for name in source.specs:
        assert torch.equal(read_tensor(source, name, CPU), read_tensor(reference, name, CPU)), name
    matrices = build_inventory(source).matrices
    assert matrices == build_inventory(reference).matrices
    for matrix in matrices.values():
        assert torch.equal(*(read_tensor(model, matrix.tensor, CPU, matrix) for model in (source, reference)))
    logits = compute_logits(load_source_model(source, CPU), TOKENS)
    torch.testing.assert_close(logits, compute_reference_logits(reference_directory), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_is_dequantized_by_its_definition(tmp_path, scheme):
    model = quantize_model(save_source(scheme, tmp_path / "model"), scheme, tmp_path / "reference")
    assert_same_model(model, tmp_path / "reference")


def test_stacked_fp8_experts_of_a_wrapper_have_scales_for_each_expert(tmp_path):
    model = save_architecture("llama4", tmp_path / "model", num_hidden_layers=2, intermediate_size=160)
    assert_same_model(quantize_model(model, "fp8_block", tmp_path / "reference"), tmp_path / "reference")


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("deepseek_v3", "fp8_block"), pytest.param("gpt_oss", "mxfp4", marks=pytest.mark.slow)]
)
def test_checkpoint_of_a_quantized_source_has_no_trace_of_its_scales(tmp_path, model_type, scheme):
    model = save_architecture(model_type, tmp_path / "model", num_hidden_layers=2, hidden_size=192)
    reference = tmp_path / "reference"
    quantize_model(model, scheme, reference)
    kept_pattern = "*.layers.0.*"
    (tmp_path / "plan.json").write_text(json.dumps({"default": "bf16@6", "units": {kept_pattern: "keep"}}))
    checkpoint = tmp_path / "out"
    report = tessera.encode(model, plan=tmp_path / "plan.json", out=checkpoint, calibration_tokens=512)
    assert report["source_file_bytes"] == (model / "model.safetensors").stat().st_size

    expected = load_file(reference / "model.safetensors")
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        assert name.endswith(".unit") or torch.equal(tensor, expected[name].to(tensor.dtype)), name
    assert_round_trip(reference, checkpoint, tmp_path / "decoded")
    assert "quantization_config" not in json.loads((tmp_path / "decoded/config.json").read_text())
    (tmp_path / "text.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in TOKENS.tolist()))
    kl, expected_kl = (
        tessera.eval(checkpoint, teacher=teacher, eval_text=tmp_path / "text.jsonl")["kl_mean"]
        for teacher in (model, reference)
    )
    assert kl == pytest.approx(expected_kl, rel=1e-3)


@pytest.fixture(scope="module")
def fp8_llama(tmp_path_factory):
    return quantize_model(save_tiny_model("llama", tmp_path_factory.mktemp("fp8"), **PARTIAL_BLOCKS), "fp8_block")


@pytest.mark.parametrize(
    ("quantization_config", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "already quantized, with the method 'awq'"),
        (build_compressed_tensors_config(type="int"), "to integers"),
        (build_compressed_tensors_config() | {"transform_config": {"config_groups": {}}}, "rotations"),
        (FP8_CONFIG | {"weight_block_size": [64, 64]}, r"weight_scale_inv has the shape \(\d, \d\)"),
        (FP8_CONFIG | {"weight_block_size": 128}, "malformed"),
        ("fp8", "malformed"),
    ],
)
def test_unsupported_quantization_config_is_refused(fp8_llama, tmp_path, quantization_config, message):
    model = shutil.copytree(fp8_llama, tmp_path / "model")
    edit_json(model / "config.json", quantization_config=quantization_config)
    with pytest.raises(InputError, match=message):
        SourceModel(str(model))


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN_PROJ}.weight_scale_inv"), f"{DOWN_PROJ}.weight is F8_E4M3.*no scales"),
        (lambda tensors: tensors.update({f"{DOWN_PROJ}.pre_quant_scale": torch.ones(160)}), "has .*pre_quant_scale"),
        (lambda tensors: tensors.update({f"{DOWN_PROJ}.weight": torch.ones(192, 160).char()}), "I8 with F32 scales"),
        (lambda tensors: tensors[f"{DOWN_PROJ}.weight"].view(torch.uint8)[-1, -1].fill_(0x7F), "contains a NaN"),
        (lambda tensors: tensors[f"{DOWN_PROJ}.weight_scale_inv"][-1, -1].fill_(torch.inf), "contains a NaN"),
    ],
)
def test_invalid_codes_or_scales_are_refused_by_name(fp8_llama, tmp_path, mutate, message):
    model = shutil.copytree(fp8_llama, tmp_path / "model")
    edit_tensors(model, mutate)
    with pytest.raises(InputError, match=message):
        validate_finite_weights(SourceModel(str(model)), CPU)


def test_digest_covers_the_scales(fp8_llama, tmp_path):
    model = shutil.copytree(fp8_llama, tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors[f"{DOWN_PROJ}.weight_scale_inv"].mul_(2))
    assert SourceModel(str(model)).digest != SourceModel(str(fp8_llama)).digest
