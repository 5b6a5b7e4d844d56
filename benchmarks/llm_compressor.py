"""Quantize a model with llm-compressor. Run this in an environment of its own, since it pins torch."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE = 64  # the W4A16 preset's 128 does not divide SmolLM2-135M's hidden size of 576
METHODS = ("gptq", "fp8")


def build_recipe(method):
    """Return llm-compressor's modifiers for `method`. Settings that are not given here keep their defaults."""
    if method == "fp8":
        return [QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])]
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    return [GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])]


def quantize_model(model_name, method, calibration_path, output_directory):
    """Write the checkpoint of `method` into `output_directory`. `calibration_path` is JSON Lines of `input_ids`."""
    # Calibration runs in float32, which is several times faster on a CPU without BF16 instructions.
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16 if method == "fp8" else torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    records = [json.loads(line) for line in calibration_path.read_text().splitlines()]
    dataset = Dataset.from_list([record | {"attention_mask": [1] * len(record["input_ids"])} for record in records])
    calibration = {} if method == "fp8" else {"dataset": dataset, "num_calibration_samples": len(records)}
    oneshot(model=model, processor=tokenizer, recipe=build_recipe(method), **calibration)
    if method != "fp8":  # a cast would also widen FP8 weights
        model.to(torch.bfloat16)
    model.save_pretrained(output_directory, save_compressed=True)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path, help="JSON Lines of input_ids")
    parser.add_argument("output_directory", type=Path, help="receives a subdirectory for each method")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    arguments = parser.parse_args()
    for name in arguments.methods:
        quantize_model(arguments.model, name, arguments.calibration, arguments.output_directory / name)
