"""Compare Tessera with the checkpoints that llm-compressor writes, from the same calibration tokens.

Prints a Markdown table. A checkpoint that WORK_DIRECTORY already has is reused.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path

from transformers import AutoTokenizer

import tessera
from tessera.models.source import locate_model

SEQUENCE_COUNT = 64
SEQUENCE_LENGTH = 256
GPTQ_BITS = 4.25  # int4, with a 16-bit scale for each 64 weights
TEXTS = ("wikitext2-test.txt", "domains/code.jsonl", "domains/chat.jsonl")
EVALUATION_OPTIONS = {"eval_tokens": 6144, "context_length": 512, "engine": "torch", "mode": "resident"}


def write_calibration(model, corpus, path):
    """Write evenly spaced windows of WikiText-2's validation split to `path`, as JSON Lines of token ids."""
    tokenizer = AutoTokenizer.from_pretrained(locate_model(model))
    ids = tokenizer.encode((corpus / "wikitext2-valid.txt").read_text(), add_special_tokens=False, verbose=False)
    starts = range(0, len(ids) - SEQUENCE_LENGTH + 1, SEQUENCE_LENGTH)
    selected_starts = starts[:: len(starts) // SEQUENCE_COUNT][:SEQUENCE_COUNT]
    records = ({"input_ids": ids[start : start + SEQUENCE_LENGTH]} for start in selected_starts)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_checkpoints(arguments, calibration_path):
    """Write each checkpoint that `arguments.work_directory` lacks."""
    directory = arguments.work_directory
    if methods := [name for name in ("gptq", "fp8") if not (directory / name / "tokenizer_config.json").exists()]:
        script = Path(__file__).with_name("llm_compressor.py")
        command = [arguments.python, script, arguments.model, calibration_path, directory, "--methods", *methods]
        subprocess.run(command, check=True, env=os.environ | {"HF_UPDATE_DOWNLOAD_COUNTS": "0"})
    if not (directory / "tessera" / "tessera.json").exists():
        tessera.encode(
            arguments.model,
            bits=GPTQ_BITS,
            family="bf16",
            calibration=calibration_path,
            calibration_tokens=SEQUENCE_COUNT * SEQUENCE_LENGTH,
            context_length=SEQUENCE_LENGTH,
            out=directory / "tessera",
        )


def format_row(name, report):
    cells = [f"{row['kl_mean']:.4f}" for row in report["domains"]]
    mean = f"{report['kl_mean']:.4f} ({report['kl_low']:.4f} to {report['kl_high']:.4f})"
    cells = [name, f"{report['file_bytes'] / 1e6:.1f}", mean, *cells, f"{report['top_agreement']:.1%}"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with WikiText-2's splits and domains/")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--python", default="python", help="an interpreter that has llm-compressor")
    arguments = parser.parse_args()

    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    calibration_path = arguments.work_directory / "calibration.jsonl"
    write_calibration(arguments.model, arguments.corpus, calibration_path)
    write_checkpoints(arguments, calibration_path)
    columns = ["Checkpoint", "Files, MB", "KL (95% interval)", *(Path(name).stem for name in TEXTS), "Same top token"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    text_paths = [arguments.corpus / name for name in TEXTS]
    for name in ("tessera", "gptq", "fp8"):
        checkpoint = arguments.work_directory / name
        report = tessera.eval(checkpoint, teacher=arguments.model, eval_text=text_paths, **EVALUATION_OPTIONS)
        print(format_row(name, report), flush=True)
