"""Serving in vLLM on Llama-3-8B's shapes with random weights, beside BF16, FP8 and vLLM's 4-bit kernels.

Each case runs in its own process with empty compiler caches, and prints one line of JSON. All but `tessera-eager` are
compiled and use CUDA graphs. Run it in vLLM's Python. matmul.py checks the outputs of the peers' kernels.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import torch

from tessera.contracts.runtime import SERVE_MODE_VARIABLE
from tessera.format.rungs import Rung
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT

INT4_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "layers": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128},
        }
    },
}
FP8_ACTIVATIONS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}
W4A8_CONFIG = INT4_CONFIG | {
    "config_groups": {"layers": INT4_CONFIG["config_groups"]["layers"] | {"input_activations": FP8_ACTIVATIONS}}
}
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}
# The serving mode, whether the head is encoded, and whether execution is eager. Every peer's head is BF16.
TESSERA_CASES = {
    "tessera-streamed": ("streamed", False, False),
    "tessera-resident": ("resident", False, False),
    "tessera-encoded-head": ("streamed", True, False),
    "tessera-eager": ("streamed", False, True),
}
PEER_CASES = ["machete", "marlin", "cutlass-w4a8", "humming-w4a8", "bf16", "fp8"]
DEFAULT_CASES = ["tessera-streamed", *PEER_CASES]
CACHE_VARIABLES = "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
KV_BYTES_PER_TOKEN = 2**17  # in Llama-3-8B
DECODE_PROMPT_LENGTH = 128
DECODE_STEP_COUNT = 128
PREFILL_BATCH_SIZE = 4
PREFILL_PROMPT_LENGTH = 2048


def get_kernel_name(worker):
    """Return the class name of the kernel, or else of the method, that vLLM chose for the model's first MLP."""
    layer = next(module for name, module in worker.get_model().named_modules() if name.endswith("down_proj"))
    return type(getattr(getattr(layer, "scheme", None), "kernel", layer.quant_method)).__name__


def run_engine(engine_arguments, environment, cache_directory, batch_sizes, connection):
    """Load a vLLM engine in this process, and measure its throughput on each request.

    Args:
        engine_arguments: Keywords for `vllm.LLM`.
        environment: Additional environment variables.
        cache_directory: Holds the compilers' caches.
        batch_sizes: The numbers of concurrent requests at which to time decoding.
        connection: Is sent the loading statistics, and then the throughputs for each true value that it receives.
    """
    os.environ |= PRIVACY_ENVIRONMENT | environment
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    os.environ |= {name: f"{cache_directory}/{name}" for name in CACHE_VARIABLES}
    os.dup2(2, 1)  # vLLM logs to standard output
    from vllm import LLM, SamplingParams

    start_time = time.perf_counter()
    cached_token_count = max(batch_sizes) * (DECODE_PROMPT_LENGTH + DECODE_STEP_COUNT + 32)  # with partial blocks
    memory_arguments = {
        "kv_cache_memory_bytes": max(2**31, KV_BYTES_PER_TOKEN * cached_token_count),
        "gpu_memory_utilization": 0.05,
    }
    llm = LLM(**engine_arguments, **memory_arguments, skip_tokenizer_init=True, enable_prefix_caching=False)
    (weight_bytes,) = llm.collective_rpc(lambda worker: worker.model_runner.model_memory_usage)
    load_seconds = round(time.perf_counter() - start_time, 1)
    (kernel_name,) = llm.collective_rpc(get_kernel_name)
    connection.send({"kernel": kernel_name, "load_seconds": load_seconds, "weight_bytes": weight_bytes})

    def measure_generation(batch_size, prompt_length, token_count):
        prompts = [{"prompt_token_ids": ids} for ids in torch.randint(1000, (batch_size, prompt_length)).tolist()]
        durations = []
        for _ in range(4):  # the first is a warm-up
            start_time = time.perf_counter()
            sampling = SamplingParams(temperature=0, max_tokens=token_count, ignore_eos=True, detokenize=False)
            llm.generate(prompts, sampling, use_tqdm=False)
            durations.append(time.perf_counter() - start_time)
        return statistics.median(durations[1:])

    while connection.recv():  # the parent waits for the result, so the other engines are idle
        throughputs = {}
        for batch_size in batch_sizes:
            total_seconds = measure_generation(batch_size, DECODE_PROMPT_LENGTH, DECODE_STEP_COUNT + 1)
            decode_seconds = total_seconds - measure_generation(batch_size, DECODE_PROMPT_LENGTH, 1)
            throughputs[f"decode_{batch_size}"] = batch_size * DECODE_STEP_COUNT / decode_seconds
        prefill_seconds = measure_generation(PREFILL_BATCH_SIZE, PREFILL_PROMPT_LENGTH, 1)
        throughputs["prefill"] = PREFILL_BATCH_SIZE * PREFILL_PROMPT_LENGTH / prefill_seconds
        connection.send({f"{name}_tokens_per_second": round(value, 1) for name, value in throughputs.items()})


def launch_engine(engine_arguments, environment, cache_directory, batch_sizes):
    """Start `run_engine` with these arguments in a new process, and return the process and the connection to it."""
    context = multiprocessing.get_context("spawn")
    parent_connection, child_connection = context.Pipe()
    arguments = engine_arguments, environment, cache_directory, batch_sizes, child_connection
    process = context.Process(target=run_engine, args=arguments, daemon=True)
    process.start()
    return process, parent_connection


def fetch_throughputs(connection):
    """Have the engine at `connection` run one round of measurements, and return them."""
    connection.send(True)
    return connection.recv()


def build_peer_cases(model_directory):
    """Return the engine's arguments and environment variables for each peer, by name."""
    dummy_model = {"model": str(model_directory), "load_format": "dummy"}  # so `load_seconds` is not comparable
    int4_model = dummy_model | {"hf_overrides": {"quantization_config": INT4_CONFIG}}
    return {
        "bf16": ({"model": str(model_directory)}, {}),
        "fp8": (dummy_model | {"hf_overrides": {"quantization_config": FP8_CONFIG}}, {"VLLM_USE_DEEP_GEMM": "0"}),
        "machete": (int4_model, {}),
        "marlin": (int4_model, {"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"}),
        "cutlass-w4a8": (dummy_model | {"hf_overrides": {"quantization_config": W4A8_CONFIG}}, {}),
        # With `linear_backend="humming"`, vLLM 0.26 would leave the activations of W4A8_CONFIG in 16 bits.
        "humming-w4a8": (
            int4_model | {"quantization": "humming"},
            {"VLLM_HUMMING_INPUT_QUANT_CONFIG": json.dumps({"dtype": "float8e4m3"})},
        ),
    }


def measure_cases(cases, scratch, options):
    """Load all of `cases` at once, and yield a row for each. `cases` is as from build_peer_cases."""
    processes = {}
    connections = {}
    rows = {}
    for name, case in cases.items():
        processes[name], connections[name] = launch_engine(*case, Path(scratch, "caches", name), options.requests)
    for name in cases:
        try:
            rows[name] = {"case": name} | connections[name].recv()
        except EOFError:
            print(f"Skipped {name}: its engine failed to load.", file=sys.stderr)
    rounds = [{name: fetch_throughputs(connections[name]) for name in rows} for _ in range(options.rounds)]
    for name, row in rows.items():
        processes[name].kill()
        yield row | {metric: [results[name][metric] for results in rounds] for metric in rounds[0][name]}


def main():
    # Imported here, so that the engines' processes do not import it.
    from llama import SIZES, build_config, write_random_checkpoint, write_random_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="8B")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rung", type=Rung.parse, default="fp8@4")
    parser.add_argument("--cases", nargs="+", default=DEFAULT_CASES, choices=[*TESSERA_CASES, *PEER_CASES])
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 16, 64, 256], help="batch sizes in decoding")
    parser.add_argument("--together", action="store_true", help="load all at once; each is still timed alone")
    parser.add_argument("--rounds", type=int, default=3, help="engines that are loaded together alternate")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model_directory = Path(scratch, "model")
        write_random_model(build_config(options.size, options.layers), model_directory)

        @cache
        def write_checkpoint(encode_head):
            directory = Path(scratch, "encoded-head" if encode_head else "checkpoint")
            return directory, write_random_checkpoint(model_directory, options.rung, directory, encode_head).to_dict()

        cases = build_peer_cases(model_directory)
        prices = {}
        for name in TESSERA_CASES.keys() & options.cases:
            mode, encode_head, is_eager = TESSERA_CASES[name]
            directory, price = write_checkpoint(encode_head)
            cases[name] = {"model": str(directory), "enforce_eager": is_eager}, {SERVE_MODE_VARIABLE: mode}
            prices[name] = {"priced_bytes": price[f"{mode}_bytes"]}
        for names in [options.cases] if options.together else [[name] for name in options.cases]:
            for row in measure_cases({name: cases[name] for name in names}, scratch, options):
                print(json.dumps(row | prices.get(row["case"], {})), flush=True)


if __name__ == "__main__":
    main()
