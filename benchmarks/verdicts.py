"""The gate on two plans with the bytes of fp8@4: one chosen by unweighted weight error, and a deliberately bad one."""

import argparse
import json
import math
import tempfile
from bisect import bisect_right
from pathlib import Path

import torch

import tessera
from tessera.flows.formatting.reports import format_promotion
from tessera.format.accountant import compute_encoded_bytes
from tessera.format.plans import Plan
from tessera.format.rungs import FP8
from tessera.models.source import SourceModel
from tessera.models.structure import build_inventory
from tessera.models.weights import read_tensor

# In bits per weight. They move bits from the sensitive projections to the robust ones.
BAD_OFFSETS = {"v_proj": -1.5, "down_proj": -1, "q_proj": 1.5, "k_proj": 1.5}


def build_assignment(inventory, offsets):
    """Give each unit a base rate plus its entry of `offsets` in bits, at the highest base within fp8@4's bytes."""

    def assign_rungs(base_rate):
        """`base_rate` is in sixteenths of a q256 step."""
        return {name: FP8.get_nearest_rung(round(base_rate / 16 + 256 * offset)) for name, offset in offsets.items()}

    def compute_bytes(base_rate):
        return compute_encoded_bytes(inventory, assign_rungs(base_rate))

    max_bytes = compute_encoded_bytes(inventory, dict.fromkeys(offsets, FP8.get_nearest_rung(1024)))
    return assign_rungs(bisect_right(range(2**16), max_bytes, key=compute_bytes) - 1)


def compute_log_rms(source, matrix):
    """Return log2 of the root mean square of `matrix` in the model `source`."""
    weight = read_tensor(source, matrix.tensor, torch.device("cpu"), matrix)
    return math.log2(weight.float().square().mean()) / 2


def compute_squared_error(inventory, log_rms, checkpoint_digest):
    """Sum the squared weight error of a checkpoint in the ledger. `log_rms` has `compute_log_rms` for each unit."""
    rows = tessera.Ledger().sql(f"FROM units WHERE checkpoint = '{checkpoint_digest}'")
    return sum(
        row["relative_error"] * 4 ** log_rms[row["unit"]] * inventory.count_weights([row["unit"]]) for row in rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    model = parser.parse_args().model
    source = SourceModel(model)
    inventory = build_inventory(source)
    log_rms = {name: compute_log_rms(source, inventory.matrices[name]) for name in inventory.layer_matrix_names}
    offsets_by_plan = {
        # Squared error falls fourfold with each bit, so its sum is minimal with one more bit per doubling of the RMS.
        "weight error": log_rms,
        "bad": {name: BAD_OFFSETS.get(name.rpartition(".")[2], 0) for name in inventory.layer_matrix_names},
    }
    with tempfile.TemporaryDirectory() as scratch:
        plan_path = Path(scratch, "plan.json")
        for name, offsets in offsets_by_plan.items():
            plan_path.write_text(Plan(None, build_assignment(inventory, offsets)).to_json())
            report = tessera.gate(plan_path, model=model, engine="torch", mode="resident", progress=True)
            errors = {
                arm: compute_squared_error(inventory, log_rms, row["digest"]) for arm, row in report["arms"].items()
            }
            print(name, format_promotion(report), sep="\n")
            print(json.dumps({"weight_error_ratio": errors["plan"] / errors["control"]}), flush=True)
