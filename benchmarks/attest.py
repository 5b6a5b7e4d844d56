"""Collect the evidence for the packaged contract: each family in vLLM, streamed and resident, eager and compiled.

Each case does what `tessera promote --engine vllm` does, without Prefect, and prints one line of JSON.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from texts import WINDOW, write_texts
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import tessera
from tessera.flows.cache.run import describe_error, start_run
from tessera.flows.options.model_commands import PromoteOptions, PromotionRequest
from tessera.flows.pipelines.comparison import RUNG_ARM, load_promotion_inputs
from tessera.flows.pipelines.promote import run_promotion

RUNGS = "fp8@4", "int8@4", "bf16@4", "nvfp4@3.75"
MOE_CONFIG = Qwen3MoeConfig(
    hidden_size=512,
    moe_intermediate_size=256,
    num_experts=8,
    num_experts_per_tok=2,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    vocab_size=1024,
    max_position_embeddings=512,
)


def promote_case(case):
    """Promote with the options in `case`, and print the result or the error as a line of JSON."""
    row = {"model": Path(case["model"]).name} | {name: case[name] for name in ("rung", "mode", "compiled")}
    try:
        request = PromotionRequest(options=PromoteOptions.parse({"engine": "vllm", **case}))
        inputs = load_promotion_inputs(request)
        with start_run(request.options) as run:
            report = run_promotion(run, inputs)
    except Exception as error:
        row["error"] = describe_error(error)
    else:
        (census,) = (receipt.result for receipt in run.receipts if receipt.kind == "census")
        row |= {name: report["arms"][RUNG_ARM][name] for name in ("kl_mean", "decode")}
        row |= {"verdict": report["verdict"], "native": census["native"]}
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with wikitext2-test.txt and wikitext2-valid.txt")
    parser.add_argument("--out", type=Path, required=True, help="the file to export the receipts to")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--jobs", dest="process_count", type=int, default=1, help="the cases to run concurrently")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        texts = write_texts(options.model, options.corpus, Path(scratch))
        moe_directory = Path(scratch, "random-qwen3-moe")
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(MOE_CONFIG, dtype=torch.bfloat16).save_pretrained(moe_directory)
        moe_options = {"effort": "quick", "calibration_tokens": 8192, "eval_tokens": 8192}
        text_options = {"calibration": texts["mixed"], "eval_text": texts["standard"], "eval_tokens": 24 * WINDOW}
        subjects = [
            {"model": moe_directory, "rung": RUNGS[0], **moe_options},
            *({"model": options.model, "rung": rung, **text_options} for rung in RUNGS),
        ]
        cases = [
            subject | {"mode": mode, "compiled": compiled}
            for compiled, mode, subject in itertools.product((True, False), ("streamed", "resident"), subjects)
        ]
        with ProcessPoolExecutor(options.process_count, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(promote_case, cases))
    tessera.Ledger().export(options.out, evidence=True)
