"""Served KL of exported checkpoints, for each kind of calibration text. One line of JSON for each case."""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from texts import WINDOW, write_texts

import tessera


def measure_case(options, texts, calibration, case, output_directory):
    """Encode and evaluate one checkpoint, and return its row.

    Args:
        options: The command line's options.
        texts: The result of `write_texts`.
        calibration: A key of `texts`, or "sampled" for the default text.
        case: FAMILY:BITS for a plan, or a rung.
        output_directory: Receives the checkpoint.
    """
    family, _, bits = case.partition(":")
    report = tessera.encode(
        options.model,
        **({"family": family, "bits": float(bits)} if bits else {"rung": case}),
        recipe=options.recipe,
        effort=options.effort,
        calibration=texts.get(calibration),
        calibration_tokens=options.calibration_tokens,
        out=output_directory,
    )
    row = {"case": case, "recipe": options.recipe, "effort": options.effort, "calibration": calibration}
    row |= {"calibration_tokens": report["calibration_tokens"], "bits_per_weight": round(report["bits_per_weight"], 4)}
    for name in options.texts:
        token_count = (24 if name == "standard" else options.windows) * WINDOW
        path = texts.get(name, name)
        evaluation = tessera.eval(
            output_directory,
            teacher=options.model,
            eval_text=path,
            eval_tokens=token_count,
            engine=options.engine,
            mode="resident",
        )
        row[Path(name).stem] = [float(f"{evaluation[key]:.4g}") for key in ("kl_mean", "kl_low", "kl_high")]
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with wikitext2-test.txt and wikitext2-valid.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cases", nargs="+", default=["bf16:4.05"], help="FAMILY:BITS for a plan, or a rung")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--effort", default="quick")
    parser.add_argument("--engine", default="torch", help="torch computes in float32, as the EXL3 figures did")
    parser.add_argument("--calibration", nargs="+", default=["sampled"], choices=["sampled", "corpus", "mixed"])
    parser.add_argument("--calibration-tokens", type=int, help="default: the device's")
    parser.add_argument("--texts", nargs="+", default=["standard"], help="standard, tuning, code, or a file")
    parser.add_argument(
        "--windows", type=int, default=24, help="of 1,024 tokens, for texts other than the standard one"
    )
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        texts = write_texts(options.model, options.corpus, Path(scratch))
        for calibration, case in itertools.product(options.calibration, options.cases):
            with tempfile.TemporaryDirectory() as output_directory:
                print(json.dumps(measure_case(options, texts, calibration, case, output_directory)), flush=True)
