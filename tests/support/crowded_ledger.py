"""Synthetic evidence that crowds the HTML report, derived from the receipts of one real promotion."""

import random

from tessera.format.digests import digest_json
from tessera.ledger.storage.receipts import Receipt

PLAN_NAMES = ("mine.json", "a-very-long-" * 9 + "name.json", "量化方案-第二版.json", "WWWWWWWWWWWW.json", "<b>'&.json")


def append_plan_copies(ledger, verdict_id, count):
    """Append `count` copies of the plan of the verdict `verdict_id`, close in size and KL, and release every other."""
    verdict = ledger.get_receipt(verdict_id)
    evaluation = ledger.get_receipt(verdict.inputs["evaluations"][0])
    (build,) = ledger.read_receipts(f"kind = 'verify' AND (inputs ->> 'checkpoint') = '{verdict.inputs['checkpoint']}'")
    generator = random.Random(0)
    receipts = []
    for index in range(count):
        digest = {"checkpoint": digest_json(index)}
        kl_factor = generator.uniform(0.8, 2)
        kl_values = {name: kl_factor * evaluation.result[name] for name in ("kl_mean", "kl_low", "kl_high")}
        file_bytes = round(build.result["file_bytes"] * generator.choice([1, generator.uniform(0.9, 1.1)]))
        run = Receipt("run", {"command": "gate", "plan": f"/plans/{PLAN_NAMES[index % len(PLAN_NAMES)]}"})
        verdict_copy = Receipt("verdict", verdict.inputs | digest, verdict.result | {"kl_mean": kl_values["kl_mean"]})
        receipts += [
            run,
            Receipt("run_end", {}, {"status": "done", "verdict": "pass", **digest}, run.id),
            Receipt("verify", build.inputs | digest, build.result | {"file_bytes": file_bytes}),
            Receipt("evaluate", evaluation.inputs | digest, evaluation.result | kl_values),
            verdict_copy,
        ]
        if index % 2:
            release_inputs = {
                "alias": f"team-{index}/" + "region" * (index % 15),
                "action": "release",
                "who": "ci",
                "why": "a long reason, " * (index % 12),
                "number": 1,
                "model": verdict.result["model"],
                "scope": verdict.inputs["scope"],
            }
            receipts.append(Receipt("release", release_inputs | digest, parents=[verdict_copy.id]))
    ledger.store.add(receipts)


def append_external_baseline(ledger, verdict_id, name, size_factor, kl_mean):
    """Append a checkpoint of another format, evaluated on the text of the verdict `verdict_id`."""
    verdict = ledger.get_receipt(verdict_id)
    evaluation = ledger.get_receipt(verdict.inputs["evaluations"][0])
    (build,) = ledger.sql(f"FROM builds WHERE checkpoint = '{verdict.inputs['checkpoint']}'")
    digest = {"checkpoint": digest_json(name)}
    file_bytes = round(size_factor * build["file_bytes"])
    external = ledger.append(Receipt("external", digest, {"name": name, "format": "int4", "file_bytes": file_bytes}))
    result = {"kl_mean": kl_mean, "kl_low": 0.9 * kl_mean, "kl_high": 1.1 * kl_mean, "model": build["model"]}
    ledger.append(Receipt("evaluate", evaluation.inputs | digest, evaluation.result | result, parents=[external.id]))
