"""Encoding time, memory and disk for layers of large mixtures of experts, with random weights and random tokens.

Each layer count prints one line of JSON, with the estimates of `sweep --dry-run` beside the measurements. The
difference between two lines is the cost of the added layers, without the head's and the kernels' compilation.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import torch
from llama import DEVICE, sample_parameter
from safetensors.torch import save_file
from transformers import AutoConfig

import tessera
from tessera.models.placement import build_meta_model

RUNG = "fp8@4"
ENCODE_STAGES = "calibrate", "encode", "export"
SEQUENCE_LENGTH = 1024
FP8_BLOCK_SIZE = 128
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK_SIZE] * 2}
SHAPES = {
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    # The defaults of this configuration are DeepSeek-V3's dimensions.
    "deepseek-v3": {"model_type": "deepseek_v3", "first_k_dense_replace": 0, "quantization_config": FP8_CONFIG},
    "tiny": {
        "model_type": "qwen3_moe",
        "quantization_config": FP8_CONFIG,
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "num_experts": 16,
        "num_attention_heads": 4,
        "vocab_size": 1024,
    },
}


def iterate_published_shapes(model):
    """Yield the name and shape of each tensor as these models are published, with each expert's projections apart."""
    for name, tensor in model.state_dict().items():
        module_name, _, parameter_name = name.rpartition(".")
        if not module_name.endswith(".experts"):
            yield name, tensor.shape
            continue
        projections = ["gate_proj", "up_proj"] if parameter_name == "gate_up_proj" else [parameter_name]
        expert_count, row_count, column_count = tensor.shape
        for index in range(expert_count):
            for projection in projections:
                yield f"{module_name}.{index}.{projection}.weight", (row_count // len(projections), column_count)


def write_random_model(shape_name, layer_count, directory):
    """Write a model of `SHAPES[shape_name]` with `layer_count` layers, in files of about 1 GiB."""
    config = AutoConfig.for_model(**SHAPES[shape_name], num_hidden_layers=layer_count, dtype="bfloat16")
    config.save_pretrained(directory)
    weight_map = {}
    tensors = {}

    def write_file():
        filename = f"{len(weight_map)}.safetensors"
        save_file(tensors, directory / filename)
        weight_map.update(dict.fromkeys(tensors, filename))
        tensors.clear()

    for name, shape in iterate_published_shapes(build_meta_model(directory)):
        if sum(tensor.nbytes for tensor in tensors.values()) > 2**30:
            write_file()
        values = sample_parameter(shape)
        if "quantization_config" in SHAPES[shape_name] and "proj" in name:
            scale = 2**-10
            tensors[name] = (values / scale).to(torch.float8_e4m3fn).cpu()
            tensors[f"{name}_scale_inv"] = torch.full([-(-size // FP8_BLOCK_SIZE) for size in shape], scale)
        else:
            tensors[name] = values.bfloat16().cpu()
    write_file()
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return config


def write_random_tokens(path, vocabulary_size, token_count):
    sequences = torch.randint(vocabulary_size, (token_count // SEQUENCE_LENGTH, SEQUENCE_LENGTH))
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in sequences.tolist()))
    return str(path)


def estimate_stages(model, settings, vocabulary_size, directory):
    """Return the seconds and bytes that `sweep --dry-run` estimates for each stage of `tessera.encode`."""
    eval_text = write_random_tokens(directory / "evaluation.jsonl", vocabulary_size, 2**16)
    campaign = {"models": [model], "rungs": [RUNG], "engine": "torch", "eval_text": [eval_text], **settings}
    path = directory / "campaign.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in campaign.items()))
    stages = tessera.sweep(path, dry_run=True, home=directory / "home")["stages"]
    return {row["stage"]: [row["seconds"], row["disk_bytes"]] for row in stages if row["stage"] in ENCODE_STAGES}


def measure_layers(shape_name, layer_count, token_count, source_parent=None):
    """Return the cost of `tessera.encode` at `best` effort. The model is written under `source_parent`."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=source_parent) as model:
        config = write_random_model(shape_name, layer_count, Path(model))
        calibration = write_random_tokens(Path(scratch, "calibration.jsonl"), config.vocab_size, token_count)
        settings = {"effort": "best", "calibration": calibration, "calibration_tokens": token_count}
        estimates = estimate_stages(model, settings, config.vocab_size, Path(scratch))
        home = Path(scratch, "home")
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        report = tessera.encode(model, rung=RUNG, **settings, progress=True, out=Path(scratch, "out"), home=home)
        return {
            "shapes": shape_name,
            "layers": layer_count,
            "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU",
            "seconds": round(time.perf_counter() - start_time, 1),
            "stage_seconds": {stage["stage"]: stage["seconds"] for stage in report["stages"]},
            "gpu_bytes": torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0,
            "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "disk_bytes": sum(path.stat().st_size for path in home.rglob("*") if path.is_file()),
            "estimates": estimates,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", choices=SHAPES)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 1, 3], help="the first run compiles the kernels")
    parser.add_argument("--tokens", type=int, default=2**19, help="for calibration")
    parser.add_argument("--sources", help="a directory for the random model, if the temporary one lacks disk space")
    options = parser.parse_args()
    for layer_count in options.layers:
        print(json.dumps(measure_layers(options.shapes, layer_count, options.tokens, options.sources)), flush=True)
