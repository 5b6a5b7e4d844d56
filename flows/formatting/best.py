"""The report sections on a search for a KL target, and on the best checkpoints of a promotion or a campaign."""

from tessera.flows.formatting.text import Row

TARGET_PHRASES = {"pass": "meets the target", "fail": "misses the target", "inconclusive": "may miss the target"}


def list_probe_rows(report: Row) -> list[Row]:
    """Return a row for each probe in the `report` of `promote`. There are none without --target-kl."""
    return [
        {
            "search": f"probe {number}" + (", selected" if probe["checkpoint"] == report["digest"] else ""),
            "encoded bytes": probe["encoded_bytes"],
            "file bytes": probe["file_bytes"],
            "bits": round(probe["bits_per_weight"], 4),
            "KL on the search text": f"{probe['kl_mean']:#.4g}",
            "with headroom": f"{probe['kl_bound']:#.4g}",
        }
        for number, probe in enumerate(report["target"]["probes"] if "target" in report else [], 1)
    ]


def _describe_checkpoint(label: str, origin: str, best: Row) -> Row:
    parts = [origin, best["rung"], f"KL {best['kl_mean']:#.4g}", TARGET_PHRASES.get(best.get("target_verdict", ""))]
    return {
        label: ", ".join(filter(None, parts)),
        "path": best["checkpoint"],
        "file size": f"{best['file_bytes']:,} bytes",
        "memory": f"{best['memory_bytes']:,} bytes of weights",
        "to release": best["command"],
    }


def _explain_no_release(report: Row) -> str:
    _, *alternatives = ((name, arm) for name, arm in report["arms"].items() if "verdict" in arm)
    if report["attested"]["checkpoints"]:
        return "the checkpoint holds files that no loader needs. Promote the result of `tessera repack`"
    for name, arm in alternatives:
        if arm["verdict"] != "pass":
            return f"the {name} checkpoint's verdict is {arm['verdict']}: {arm['reason']}"
    if "control" in report["arms"] and not alternatives:
        return "the plan is not attested, and no single rung was judged. `tessera promote --rung` judges one"
    return "no checkpoint of this run is attested"


def describe_best_checkpoint(report: Row) -> Row:
    """Return the fields on the best checkpoint in the `report` of `promote` or `gate`, or on why there is none."""
    if best := report["best"]:
        return _describe_checkpoint("best", f"the {best['arm']} checkpoint", best)
    return {"best": f"nothing can be released: {_explain_no_release(report)}"}


def format_arm_name(row: Row) -> str:
    """Format the columns that identify the campaign's arm `row`."""
    return f"{row['model']} {row['subject']} ({row['recipe']}, {row['mode']})"


def describe_best_arms(report: Row) -> list[Row]:
    """Return the fields on each model's best arm in the `report` of `sweep`, after its smallest if that is another."""
    sections = []
    for best, smallest in zip(report["best"], report["smallest"], strict=True):
        rows = {"best": best} if smallest == best else {"smallest": smallest, "best": best}
        for label, row in rows.items():
            sections.append(_describe_checkpoint(label, f"{format_arm_name(row)}: the {row['arm']} checkpoint", row))
    return sections or [{"best": "nothing can be released: no arm has an attested checkpoint"}]
