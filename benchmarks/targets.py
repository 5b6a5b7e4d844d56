"""The quality targets: KL on real models with default settings, beside EXL3's whole converter and GPTQ.

`measure` prints one line of JSON for each case. `report` compares such lines with the targets.
Cases share their stages through TESSERA_HOME, so several processes can measure different cases at once.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import torch
from baselines import measure_gptq
from texts import write_texts

import tessera
from tessera.flows.text_files import assign_domain_names

MODELS = {
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "135M": "HuggingFaceTB/SmolLM2-135M",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "gpt2": "openai-community/gpt2",
}
CASES = {  # the model, and the options that differ from the defaults
    "1.7B": ("1.7B", {"family": "bf16", "bits": 4.012}),
    "1.7B-3": ("1.7B", {"family": "bf16", "bits": 3}),
    "1.7B-2.5": ("1.7B", {"family": "bf16", "bits": 2.5}),
    "1.7B-quick": ("1.7B", {"family": "bf16", "bits": 4.012, "effort": "quick"}),
    "1.7B-int8": ("1.7B", {"family": "int8", "bits": 4.012}),
    "1.7B-promote": ("1.7B", {"bits": 4}),
    "135M": ("135M", {"family": "bf16", "bits": 4.05}),
    "granite": ("granite", {"family": "bf16", "bits": 4}),
    "gpt2": ("gpt2", {"family": "bf16", "bits": 4}),
}
# Measured separately: EXL3 1.7.4's whole converter on the 1.7B model, with its defaults and the head at 16 bits.
EXL3_KL = {"wiki": 0.0343, "code": 0.0244, "long": 0.0287}
LONG_LENGTH = 8192
LONG_SCORED_FROM = 4096
TOKENS_PER_TEXT = 2**16  # more than any text has


def list_texts(case, corpus, scratch):
    """The files to score, by name."""
    model = CASES[case][0]
    domains = {f"domains/{path.stem}": path for path in sorted(corpus.glob("domains/*.jsonl"))}
    if model != "1.7B":
        written = write_texts(MODELS[model], corpus, scratch)
        texts = {"wiki": written["standard"], "code": written["code"]}
        return texts if model == "135M" else texts | domains
    texts = {name: corpus / "smollm2-tokens" / f"{name}.jsonl" for name in EXL3_KL}
    sequences = [json.loads(line)["input_ids"] for line in texts["long"].read_text().splitlines()]
    ignored = [-100] * (LONG_SCORED_FROM + 1)  # labels[i + 1] belongs to the prediction at position i
    texts["long"] = scratch / "long.jsonl"
    records = ({"input_ids": ids, "labels": ignored + ids[len(ignored) :]} for ids in sequences)
    texts["long"].write_text("".join(json.dumps(record) + "\n" for record in records))
    return texts | domains if case in ("1.7B", "1.7B-promote") else texts


def get_domain_kl(result, texts=None):
    """By the names in `texts`, or else by the domains of the default text."""
    names = dict(zip(assign_domain_names(list(texts.values())), texts, strict=True)) if texts else {}
    return {names.get(row["domain"], row["domain"]): float(f"{row['kl_mean']:.4g}") for row in result["domains"]}


def summarize_self_check(digest):
    ratio = "weighted_error / predicted_weighted_error"
    (row,) = tessera.Ledger().sql(f"""
        SELECT round(median({ratio}), 3) AS median_ratio, round(max({ratio}), 3) AS max_ratio,
            count(*) FILTER (attempts > 1) AS retried_units
        FROM units WHERE checkpoint = '{digest}'
    """)
    return row


def measure_case(case, corpus, scratch):
    model_name, options = CASES[case]
    model = MODELS[model_name]
    texts = list_texts(case, corpus, scratch)
    started = time.perf_counter()
    row = {"case": case, "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"}
    if case.endswith("promote"):
        promoted = tessera.promote(model, **options, progress=True)
        report = promoted | promoted["arms"]["plan"]
        row |= {name: promoted[name] for name in ("verdict", "ratio")}
    else:
        report = tessera.encode(model, **options, out=scratch / "checkpoint", progress=True)
    row |= {"bits_per_weight": round(report["bits_per_weight"], 4), "seconds": round(time.perf_counter() - started)}
    row["self_check"] = summarize_self_check(report["digest"])

    serving = {"teacher": model, "engine": "torch", "mode": "resident", "progress": True}
    scoring = {"eval_text": list(texts.values()), "eval_tokens": TOKENS_PER_TEXT * len(texts)}
    scoring["context_length"] = 1024 if model_name == "gpt2" else LONG_LENGTH
    row["kl"] = get_domain_kl(tessera.eval(report["checkpoint"], **serving, **scoring), texts)
    if case in ("1.7B", "1.7B-promote"):
        default = tessera.eval(report["checkpoint"], **serving)
        row["default_kl"] = {"all": float(f"{default['kl_mean']:.4g}")} | get_domain_kl(default)
    if model_name in ("granite", "gpt2"):
        row["gptq_kl"] = get_domain_kl(measure_gptq(model, "int4", scratch / "activations", **scoring), texts)
    return row


def compare_with_targets(rows):
    """Yields the name, the figure and the limit of each target that `rows`, by case, cover."""

    def compute_ratios(case, reference):
        return [rows[case]["kl"][name] / reference[name] for name in EXL3_KL]

    for case in rows.keys() & {"1.7B"}:
        yield "1.7B over EXL3, geometric mean", geometric_mean(compute_ratios(case, EXL3_KL)), 0.62
        yield "1.7B over EXL3, worst text", max(compute_ratios(case, EXL3_KL)), 0.75
        worst = max(kl for name, kl in rows[case]["kl"].items() if name.startswith("domains/"))
        yield "1.7B, worst domain over the default text", worst / rows[case]["default_kl"]["all"], 2
        for lower in sorted(rows.keys() & {"1.7B-3", "1.7B-2.5"}):
            removed_bits = rows[case]["bits_per_weight"] - rows[lower]["bits_per_weight"]
            growth = max(compute_ratios(lower, rows[case]["kl"])) ** (1 / removed_bits)
            yield f"{lower}, growth for each bit on the worst text", growth, 4.5
        if "1.7B-int8" in rows:
            int8_ratios = compute_ratios("1.7B-int8", rows[case]["kl"])
            yield "1.7B, int8 over bf16, geometric mean", geometric_mean(int8_ratios), 1.06
            yield "1.7B, int8 over bf16, worst text", max(int8_ratios), 1.06
    if "1.7B-quick" in rows:
        yield "1.7B at quick effort over EXL3, worst text", max(compute_ratios("1.7B-quick", EXL3_KL)), 1
    if "135M" in rows:
        yield "135M, KL on wiki", rows["135M"]["kl"]["wiki"], 0.0184
    for case in sorted(rows.keys() & {"granite", "gpt2"}):
        worst = max(kl / rows[case]["gptq_kl"][name] for name, kl in rows[case]["kl"].items())
        yield f"{case} over GPTQ, worst text", worst, 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure")
    measuring.add_argument("corpus", type=Path, help="a directory with WikiText-2, smollm2-tokens/ and domains/")
    measuring.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    commands.add_parser("report").add_argument("results", type=Path, help="such as benchmarks/targets.jsonl")
    arguments = parser.parse_args()

    if arguments.command == "measure":
        for case in arguments.cases:
            with tempfile.TemporaryDirectory() as scratch:
                print(json.dumps(measure_case(case, arguments.corpus, Path(scratch))), flush=True)
    else:
        rows = {row["case"]: row for row in map(json.loads, arguments.results.read_text().splitlines())}
        for name, figure, limit in compare_with_targets(rows):
            print(f"{name}: {figure:.3g}, at most {limit:g}: {'met' if figure <= limit else 'MISSED'}")
        print("Not measured:", ", ".join(case for case in CASES if case not in rows) or "none")
