"""Plot KL against bits per weight from the JSON lines that quality.py prints. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

FAMILY_LABELS = {"bf16": "bf16 (W16A16)", "fp8": "fp8 (W8A8)", "nvfp4": "nvfp4 (W4A4)"}

if __name__ == "__main__":
    results_path, image_path = sys.argv[1:]
    rows = [json.loads(line) for line in Path(results_path).read_text().splitlines()]
    figure, axes = plt.subplots(figsize=(6.4, 4.2), layout="constrained")
    for family, label in FAMILY_LABELS.items():
        family_rows = (row for row in rows if row["case"].startswith(f"{family}:"))
        points = sorted((row["bits_per_weight"], *row["standard"]) for row in family_rows)
        bits, kl_mean, kl_low, kl_high = zip(*points, strict=True)
        (line,) = axes.plot(bits, kl_mean, marker="o", markersize=4, label=label)
        axes.fill_between(bits, kl_low, kl_high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="bits per weight, overheads included", ylabel="served KL, nats", yscale="log")
    axes.set_title(f"{rows[0]['effort']} effort, {rows[0]['calibration_tokens']:,} {rows[0]['calibration']} tokens")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(image_path, dpi=110)
