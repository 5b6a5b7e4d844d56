"""Speed of reading a quantized source, beside Transformers, and of locating the matrices of a large model."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DeepseekV3Config
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tessera.format.tensorfile import TensorSpec
from tessera.models.source import SourceModel
from tessera.models.structure import find_matrices
from tessera.models.weights import read_tensor

REPEAT_COUNT = 5


def measure_seconds(function, device):
    """Return the shortest time of `function`: CPU time of the process on a CPU, and wall time on a GPU."""
    get_time = time.perf_counter if device.type == "cuda" else time.process_time
    durations = []
    for _ in range(REPEAT_COUNT):
        start = get_time()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        durations.append(get_time() - start)
    return min(durations)


def save_source(directory):
    """Save one FP8 expert matrix of DeepSeek-V3's shape, and two MXFP4 experts of gpt-oss's."""
    tensors = {
        "fp8.weight": torch.randn(2048, 7168).to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": torch.rand(16, 56),
        "mxfp4_blocks": torch.randint(256, (2, 5760, 90, 16), dtype=torch.uint8),
        "mxfp4_scales": torch.randint(120, 128, (2, 5760, 90), dtype=torch.uint8),
    }
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))


def compare_dequantization(directory, device):
    """Print the weights per second from the file in `directory` to float32 on `device`, and check that both agree."""
    source = SourceModel(str(directory))
    stored = load_file(directory / "model.safetensors")
    peers = {
        "fp8.weight": (partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.float32), "", "_scale_inv"),
        "mxfp4": (partial(convert_moe_packed_tensors, dtype=torch.float32), "_blocks", "_scales"),
    }

    def run_peer(name):
        dequantize, *suffixes = peers[name]
        return dequantize(*(stored[name + suffix].to(device) for suffix in suffixes))

    for name in peers:
        readers = {"Tessera": partial(read_tensor, source, name, device), "Transformers": partial(run_peer, name)}
        assert torch.equal(*(read() for read in readers.values()))
        for label, read in readers.items():
            weights_per_second = source.specs[name].element_count / measure_seconds(read, device)
            print(f"{name}, {label}: {weights_per_second / 1e6:,.0f} million weights per second")


def measure_inventory():
    """Print the CPU time to locate every matrix of DeepSeek-V3."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(DeepseekV3Config())
    tensors = revert_weight_conversion(model, model.state_dict())
    specs = {name: TensorSpec("BF16", tuple(tensor.shape)) for name, tensor in tensors.items()}
    start = time.process_time()
    inventory = find_matrices(model, specs)
    print(f"DeepSeek-V3: {len(inventory.matrices):,} matrices located in {time.process_time() - start:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        save_source(Path(directory))
        compare_dequantization(Path(directory), arguments.device)
    measure_inventory()


if __name__ == "__main__":
    main()
