"""The best checkpoint that can be released: among the arms of a promotion, and among those of a campaign."""

import shlex
from collections.abc import Mapping, Sequence
from operator import itemgetter

from tessera.flows.type_aliases import Report, StrPath

BEST_KEYS = ("checkpoint", "digest", "rung", "file_bytes", "memory_bytes", "kl_mean", "target_verdict")
RECEIPT_PREFIX_LENGTH = 12


def select_best_checkpoint(
    arms: Mapping[str, Report], standings: Sequence[Report], policy_path: StrPath | None
) -> Report | None:
    """Describe the first of `arms` that is attested, with the command that releases it, or return None.

    Args:
        arms: The report's rows by arm name: the candidate, and then any uniform alternative.
        standings: Their status in the run's scope and under its policy. A pass may be an earlier run's.
        policy_path: The run's policy file.
    """
    passes = {standing["subject"]: standing["receipt"] for standing in standings if standing["status"] == "attested"}
    for name, arm in arms.items():
        if arm["digest"] in passes:
            receipt_prefix = passes[arm["digest"]][:RECEIPT_PREFIX_LENGTH]
            command = ["tessera", "release", arm["checkpoint"], "--target", receipt_prefix]
            command += ["--policy", str(policy_path)] if policy_path else []
            fields = {key: arm[key] for key in BEST_KEYS if key in arm}
            return {"arm": name, **fields, "command": shlex.join([*command, "--alias", "NAME"])}
    return None


def select_best_arms(rows: Sequence[Report]) -> Report:
    """Return the `best` and `smallest` keys of a campaign's report, which each have an entry for each model.

    Both consider each row's own best checkpoint. `best` has the lowest KL, and `smallest` the fewest file bytes.

    Args:
        rows: The campaign's arms. Those of one model were scored on the same text.
    """
    candidates_by_model: dict[str, list[Report]] = {}
    for row in rows:
        if best := row.get("best"):
            identity = {key: row[key] for key in ("model", "subject", "recipe", "mode", "run")}
            candidates_by_model.setdefault(row["source"], []).append(identity | best)
    sort_keys = {"best": itemgetter("kl_mean", "file_bytes"), "smallest": itemgetter("file_bytes", "kl_mean")}
    return {
        name: [min(candidates, key=sort_key) for candidates in candidates_by_model.values()]
        for name, sort_key in sort_keys.items()
    }
