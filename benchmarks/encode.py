"""Encoding speed and GPU memory on Llama 3's shapes, with random weights."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from llama import PLACEHOLDER_DIGEST, SIZES, build_config, write_random_model

import tessera
from tessera.encoder.encode import encode_groups
from tessera.encoder.groups import Group
from tessera.encoder.hessian import HessianAccumulator
from tessera.encoder.recipe import build_recipe
from tessera.format.rungs import Rung
from tessera.format.unit import serialize_unit

RUNG = "fp8@4"
KV_ROW_COUNT = 1024  # of Llama 3's key and value projections
TOKEN_COUNT = 4096


def build_random_hessian(member_rows, column_count, recipe, device):
    """Return the Hessian factors of Gaussian gradients, and of Gaussian inputs with log-normal channel scales."""
    accumulator = HessianAccumulator(member_rows, column_count, recipe.stripe_cells, device)
    x = torch.randn(TOKEN_COUNT, column_count, device=device) * torch.randn(column_count, device=device).exp()
    accumulator.add_batch(x, [torch.randn(TOKEN_COUNT, row_count, device=device) for row_count in member_rows])
    return accumulator.compute_factors(TOKEN_COUNT)


def measure_layer_encoding(config, effort, device):
    """Print the speed from Hessian factors to serialized units, for each group of a layer of `config`."""
    hidden_size = config.hidden_size
    intermediate_size = config.intermediate_size
    group_shapes = {
        "qkv": ([hidden_size, KV_ROW_COUNT, KV_ROW_COUNT], hidden_size),
        "o": ([hidden_size], hidden_size),
        "gate_up": ([intermediate_size] * 2, hidden_size),
        "down": ([hidden_size], intermediate_size),
    }
    recipe = build_recipe(effort)
    total_weight_count = 0
    total_seconds = 0.0
    for name, (member_rows, column_count) in group_shapes.items():
        hessian = build_random_hessian(member_rows, column_count, recipe, device)
        weights = [torch.randn(row_count, column_count, device=device) for row_count in member_rows]
        rungs = [Rung.parse(RUNG)] * len(member_rows)
        for _ in range(2):  # the first pass compiles the kernels
            start_time = time.perf_counter()
            for encoded in encode_groups([Group(weights, hessian)], rungs, recipe, PLACEHOLDER_DIGEST):
                serialize_unit(encoded.unit)
            seconds = time.perf_counter() - start_time
        weight_count = sum(member_rows) * column_count
        total_weight_count += weight_count
        total_seconds += seconds
        print(f"{name}: {weight_count / seconds / 1e6:.0f} million weights a second", flush=True)
    speed = total_weight_count / total_seconds / 1e6
    print(f"a layer at {effort} effort: {speed:.0f} million weights a second", flush=True)


def measure_model_encoding(config, source_parent=None):
    """Print the time and the peak GPU memory of `tessera.encode` on a random model.

    Args:
        config: The model's configuration.
        source_parent: The directory to write the model under. Default: the temporary directory.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=source_parent) as source:
        model = Path(source)
        write_random_model(config, model)
        torch.cuda.reset_peak_memory_stats()
        start_time = time.perf_counter()
        report = tessera.encode(
            model, rung=RUNG, effort="best", progress=True, out=Path(scratch, "out"), home=Path(scratch, "home")
        )
        seconds = time.perf_counter() - start_time
        peak_bytes = torch.cuda.max_memory_allocated()
    layer_count = config.num_hidden_layers
    print(f"{layer_count} layers at best effort: {seconds:.0f} s, {peak_bytes / 1e9:.1f} GB", flush=True)
    print(f"sampling the calibration text: {report['stages'][0]['seconds']:.0f} s", flush=True)
    layer_seconds = {stage["stage"]: stage["seconds"] / layer_count for stage in report["stages"]}
    print(
        f"a layer: {layer_seconds['calibrate']:.1f} s of statistics, {layer_seconds['encode']:.1f} s of encoding",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument(
        "--layers", type=int, nargs="*", default=[32], help="the layer count of each model to calibrate and encode"
    )
    parser.add_argument("--sources", help="a directory for the random model, if the temporary one lacks disk space")
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    measure_layer_encoding(build_config(options.size), "quick", torch.device("cuda"))
    for layer_count in options.layers:
        measure_model_encoding(build_config(options.size, layer_count), options.sources)
