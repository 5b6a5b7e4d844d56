"""Running a model one layer at a time: its checks, its range and its peak memory."""

import json
import subprocess
import sys

import pytest
import torch

import tessera
from support.architectures import save_architecture
from support.tiny import build_tiny_model, save_model
from tessera.errors import InputError
from tessera.models import layerwise
from tessera.models.experts import UnrolledExperts
from tessera.models.loading import load_model
from tessera.models.source import SourceModel

TOKENS = torch.randint(250, (4, 64), generator=torch.Generator().manual_seed(0))
PEAK_MEMORY_SCRIPT = """
import pathlib, sys, tessera
from tessera.models import activation_store
activation_store.DEVICE_CAPACITY_BYTES["cpu"] = 0
for model, token_count in zip(sys.argv[2::2], sys.argv[3::2]):
    options = dict(calibration=sys.argv[1], calibration_tokens=int(token_count), device="cpu")
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak RSS, which includes compilation
    tessera.encode(model, rung="fp8@4", out=f"{model}-{token_count}", **options)
    print(1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
"""


def test_model_that_reads_a_weight_directly_is_rejected_before_encoding(tmp_path):
    model = save_model(build_tiny_model("mamba"), tmp_path / "model")
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": TOKENS.flatten().tolist()}))
    with pytest.raises(InputError, match=r"reads the weight of backbone\.layers.*keep"):
        tessera.encode(model, rung="fp8@4", out=tmp_path / "out", calibration=tmp_path / "text.jsonl")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from Linux's /proc")
def test_peak_memory_is_independent_of_layer_count_and_token_count(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that freed memory returns to the OS
    sizes = {"hidden_size": 512, "intermediate_size": 1024}
    shallow, deep = (save_model(build_tiny_model(num_hidden_layers=n, **sizes), tmp_path / str(n)) for n in (4, 32))
    (tmp_path / "text.jsonl").write_text(
        "".join(json.dumps({"input_ids": row}) + "\n" for row in TOKENS.repeat(128, 2).tolist())
    )
    arguments = tmp_path / "text.jsonl", shallow, "128", shallow, "1024", shallow, "65536", deep, "1024"
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *arguments])
    _, baseline_bytes, long_text_bytes, deep_model_bytes = map(int, output.split())
    assert long_text_bytes - baseline_bytes < 60e6  # its activations are 134 MB a layer
    assert deep_model_bytes - baseline_bytes < 60e6  # its additional weights are 264 MB, and their statistics 220 MB


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])  # separate tensors; stacked, transposed and biased
def test_experts_are_loaded_one_matrix_at_a_time_in_the_requested_dtype(model_type, tmp_path, monkeypatch):
    source = SourceModel(str(save_architecture(model_type, tmp_path, num_hidden_layers=2)))
    model = layerwise.LayerwiseModel(source, torch.device("cpu"))
    read_tensor = layerwise.read_tensor
    tensors = []
    monkeypatch.setattr(layerwise, "read_tensor", lambda *args: tensors.append(read_tensor(*args)) or tensors[-1])
    layer = model.load_layer(1, torch.bfloat16)
    assert all(tensor.dim() < 3 for tensor in tensors)
    assert layer.self_attn.q_proj.weight.dtype == torch.float32
    expected = UnrolledExperts(load_model(tmp_path, torch.device("cpu")).model.layers[1].mlp.experts)
    for name, weight in layer.mlp.experts.named_parameters():
        assert weight.dtype == (torch.bfloat16 if name.endswith("weight") else torch.float32)
        assert torch.equal(weight.float(), expected.get_parameter(name))


def test_float16_source_whose_activations_overflow_float16(tmp_path):
    model = build_tiny_model().half()
    with torch.no_grad():
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight *= 500
        mlp.up_proj.weight *= 500
        mlp.down_proj.weight /= 500
        assert not model(TOKENS).logits.isfinite().all()
    tessera.encode(save_model(model, tmp_path / "model"), rung="bf16@6", out=tmp_path / "out", calibration_tokens=1024)
    assert tessera.eval(tmp_path / "out", teacher=tmp_path / "model", eval_tokens=256)["kl_mean"] < 3e-3
