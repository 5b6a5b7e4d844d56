"""Expanding a plain checkpoint to compressed-tensors."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import tessera
from support.architectures import save_architecture
from support.checkpoint_files import decode_to_tensors, encode_with_plan, read_config
from support.tiny import BASE_CONFIG, build_tiny_model, save_model, save_tiny_model
from tessera.errors import InputError
from tessera.kernels.columns import E2M1_VALUES


def test_export_contains_decoded_weights(tmp_path):
    model = build_tiny_model(hidden_size=144)
    model.model.layers[1].mlp.up_proj.weight.data[:3] *= torch.tensor([[0], [1e-6], [30]])
    units = {"*.0.mlp.*": "int8@4", "*.1.mlp.*": "nvfp4@3.75", "*.o_proj": "keep", "lm_head": "fp8@6"}
    plan = {"default": "fp8@4", "units": units}
    plain = encode_with_plan(save_model(model, tmp_path / "model"), plan, tmp_path, recipe="plain")
    tessera.expand(plain, out=tmp_path / "stock")
    exported = load_file(tmp_path / "stock/model.safetensors")
    quantization_config = read_config(tmp_path / "stock")["quantization_config"]
    formats = {
        name: group["format"] for group in quantization_config["config_groups"].values() for name in group["targets"]
    }
    assert formats["model.layers.0.mlp.up_proj"] == "int-quantized"
    for tensor, weight in decode_to_tensors(plain, tmp_path / "decoded").items():
        name = tensor.removesuffix(".weight")
        if formats.get(name) in ("float-quantized", "int-quantized"):
            assert torch.equal(exported[tensor].float() * exported[f"{name}.weight_scale"], weight)
        elif name in formats:
            packed = exported[f"{name}.weight_packed"].long()
            scales = exported[f"{name}.weight_scale"].float()
            values = torch.tensor(E2M1_VALUES)[torch.stack([packed & 15, packed >> 4], -1).flatten(1)]
            unpacked = values * scales.repeat_interleave(16, 1) / exported[f"{name}.weight_global_scale"]
            torch.testing.assert_close(unpacked, weight, rtol=3e-7, atol=0)
        else:
            assert torch.equal(exported[tensor], weight.bfloat16())
            assert weight.dim() == 1 or name in quantization_config["ignore"]
    for scale in "weight_global_scale", "input_global_scale":
        assert exported[f"model.layers.1.mlp.gate_proj.{scale}"] == exported[f"model.layers.1.mlp.up_proj.{scale}"]


def test_stacked_experts_are_exported_as_separate_tensors(tmp_path):
    model = save_tiny_model("granitemoe", tmp_path / "model", num_hidden_layers=1)
    plain = encode_with_plan(model, {"default": "fp8@4"}, tmp_path, recipe="plain")
    tessera.expand(plain, out=tmp_path / "stock")
    exported = load_file(tmp_path / "stock/model.safetensors")
    prefix = "model.layers.0.block_sparse_moe"
    assert f"{prefix}.input_linear.weight" not in exported
    gate_up = decode_to_tensors(plain, tmp_path / "decoded")[f"{prefix}.input_linear.weight"]
    for member, weight in zip(("gate_proj", "up_proj"), gate_up[3].chunk(2), strict=True):
        name = f"{prefix}.experts.3.{member}"
        assert torch.equal(exported[f"{name}.weight"].float() * exported[f"{name}.weight_scale"], weight)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "cause"), [("gpt_oss", "interleaved"), ("gpt2", "transposed")])
def test_layout_without_a_stock_form_is_rejected(tmp_path, model_type, cause):
    model = save_architecture(model_type, tmp_path / "model", num_hidden_layers=1)
    plain = encode_with_plan(model, {"default": "fp8@4"}, tmp_path, recipe="plain")
    with pytest.raises(InputError, match=f"{cause}.*tessera decode"):
        tessera.expand(plain, out=tmp_path / "stock")
    assert not (tmp_path / "stock").exists()


def test_rotated_checkpoint_is_rejected(encoded, cli, tmp_path):
    status, _, error = cli("expand", encoded, "--out", tmp_path / "out")
    assert status == 2 and "--recipe plain" in error and not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def expanded_gemma(tmp_path_factory):
    """A stock export of Gemma 3, whose vision tower Transformers renames, and the source model."""
    directory = tmp_path_factory.mktemp("gemma")
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=BASE_CONFIG | {"head_dim": 32},
        vision_config=vision | {"image_size": 32},
        mm_tokens_per_image=1,
    )
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    source = save_model(model, directory / "model")
    tessera.encode(source, rung="fp8@4", recipe="plain", out=directory / "plain", calibration_tokens=256)
    tessera.expand(directory / "plain", out=directory / "stock")
    return directory / "stock", model


def test_ignore_list_uses_module_names_after_transformers_renaming(expanded_gemma):
    directory, model = expanded_gemma
    ignored = read_config(directory)["quantization_config"]["ignore"]
    linear_names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    assert [name for name in linear_names if name not in ignored] == [
        name for name in linear_names if "language_model.layers" in name
    ]


@pytest.mark.slow
def test_expanded_gemma_loads_completely_in_transformers(expanded_gemma, vllm_python):
    script = """
import sys, transformers
_, report = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
print(sorted({*report["missing_keys"], *report["unexpected_keys"]}))
"""
    command = [vllm_python, "-P", "-c", script, expanded_gemma[0]]  # that environment has compressed-tensors
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "[]"
