"""The logits and memory usage of the `torch` engine."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import tessera
from tessera.contracts.runtime import Target
from tessera.gates.divergence import compute_token_kl
from tessera.serving.torch_engine import TorchEngine

TOKENS = torch.randint(300, (4, 64), generator=torch.Generator().manual_seed(0))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@torch.inference_mode()
def compute_kl_from_decoded(checkpoint, decoded_directory, mode, device):
    served_logits = TorchEngine(checkpoint, Target("torch", mode, device)).compute_logits(TOKENS.to(device)).cpu()
    decoded_logits = AutoModelForCausalLM.from_pretrained(decoded_directory)(TOKENS).logits
    return compute_token_kl(decoded_logits, served_logits).mean().item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["streamed", "resident"])
@pytest.mark.parametrize("recipe", ["default", "plain"])
@pytest.mark.parametrize(
    ("family", "min_kl", "max_kl"),
    [("bf16", 1e-7, 3e-5), ("int8", 1e-5, 4e-4), ("fp8", 1e-4, 4e-3), ("nvfp4", 4e-3, 4e-2)],
)
def test_served_and_decoded_logits_differ_only_by_activation_quantization(
    llama, tmp_path, family, min_kl, max_kl, recipe, mode, device
):
    tessera.encode(llama, rung=f"{family}@3", recipe=recipe, out=tmp_path / "out", calibration_tokens=1024)
    tessera.decode(tmp_path / "out", out=tmp_path / "decoded", dtype="float32")
    assert min_kl < compute_kl_from_decoded(tmp_path / "out", tmp_path / "decoded", mode, device) < max_kl


@pytest.mark.parametrize("mode", ["streamed", "resident"])
def test_allocated_memory_equals_the_priced_bytes(llama, encoded, mode):
    price = tessera.price(llama, rung="fp8@4")
    shared_bytes = price["kept_bytes"] + (price["table_bytes"] if mode == "streamed" else 0)
    (memory_usage,) = TorchEngine(encoded, Target("torch", mode, "cpu")).get_memory_usage()
    assert sum(sizes["held"] for sizes in memory_usage.values()) + shared_bytes == price[f"{mode}_bytes"]
