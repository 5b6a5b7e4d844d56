"""Encodes that differ only in their seed, scored on one text. This prints the lines of reseed.jsonl."""

import argparse
import json
import tempfile

import tessera

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rung", default="fp8@4")
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--seeds", type=int, default=6)
    options = parser.parse_args()

    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as output_directory:
            tessera.encode(options.model, rung=options.rung, effort=options.effort, seed=seed, out=output_directory)
            stages = tessera.eval(output_directory, teacher=options.model, engine="torch", mode="resident")["stages"]
        result = tessera.Ledger().get_receipt(stages[-1]["receipt"]).result
        sums = [round(value, 4) for value in result["sequence_kl"]]
        row = {"seed": seed, "sequence_kl": sums, "sequence_tokens": result["sequence_tokens"]}
        print(json.dumps(row), flush=True)
