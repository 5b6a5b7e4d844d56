"""Decoding to an ordinary checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tessera
from support.tiny import build_tiny_model, save_model


@pytest.mark.parametrize(("dtype", "expected_dtype"), [(None, torch.bfloat16), ("float32", torch.float32)])
def test_decoded_checkpoint_loads_in_transformers(llama, encoded, tmp_path, dtype, expected_dtype):
    tessera.decode(encoded, out=tmp_path / "out", dtype=dtype)
    source = load_file(llama / "model.safetensors")
    decoded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert decoded.dtype == expected_dtype
    for name, weight in decoded.state_dict().items():
        relative_error = (weight.float() - source[name].float()).square().sum() / source[name].float().square().sum()
        assert 0.003 < relative_error < 0.03 if "_proj" in name else relative_error == 0
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()


def test_decode_preserves_tensors_that_transformers_keeps_in_float32(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
    model = save_model(build_tiny_model("glm4_moe", **experts, head_dim=32), tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    bias_name = "model.layers.1.mlp.gate.e_score_correction_bias"
    tensors[bias_name] = 7 + torch.arange(4) / 1000
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    plan = tmp_path / "plan.json"
    plan.write_text('{"units": {"*.o_proj": "fp8@4"}}')
    tessera.encode(model, plan=plan, out=tmp_path / "out", calibration_tokens=256)
    tessera.decode(tmp_path / "out", out=tmp_path / "decoded", dtype="bfloat16")
    decoded = load_file(tmp_path / "decoded/model.safetensors")
    assert [name for name, tensor in decoded.items() if tensor.dtype != torch.bfloat16] == [bias_name]
    assert torch.equal(decoded[bias_name], tensors[bias_name])
