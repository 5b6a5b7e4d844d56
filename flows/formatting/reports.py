"""The terminal's form of the reports of commands that take a model or a checkpoint."""

import re

from tessera.flows.formatting.best import describe_best_arms, describe_best_checkpoint, format_arm_name, list_probe_rows
from tessera.flows.formatting.tasks import list_task_tables
from tessera.flows.formatting.text import (
    Row,
    Section,
    format_fields,
    format_lines,
    format_sections,
    format_table,
    format_value,
    join_sections,
)
from tessera.flows.formatting.units import list_unit_rows

JSON_ONLY_KEYS = ("stages", "rungs", "modules", "expert_tokens")  # unless the value is a count
DOMAIN_COLUMNS = ("domain", "tokens", "context_length", "kl_mean", "kl_low", "kl_high", "kl_lower", "kl_upper")
CHECKPOINT_TABLES = ("modules", "terminals", "ranks")


def _omit_keys(report: Row, *keys: str) -> Row:
    return {name: value for name, value in report.items() if name not in keys}


def _summarize_unencoded(reasons: Row) -> Row:
    """One field for each reason, with layer and expert indices replaced by `*`. Spaces make the keys distinct."""
    patterns_by_reason: dict[str, dict[str, None]] = {}
    for name, reason in reasons.items():
        patterns_by_reason.setdefault(reason, {})[re.sub(r"\b\d+\b", "*", name)] = None
    return {
        "left" + " " * index: f"{', '.join(patterns)}: {reason}"
        for index, (reason, patterns) in enumerate(patterns_by_reason.items())
    }


def _summarize_report(report: Row) -> Row:
    values = {name: value for name, value in report.items() if name not in JSON_ONLY_KEYS or type(value) is int}
    for name in values.keys() & {"omitted_files", "extra_files"}:
        values[name] = ", ".join(values[name]) or None
    values |= _summarize_unencoded(values.pop("left", {}))
    if counts := [count for layer in report.get("expert_tokens", {}).values() for count in layer]:
        values["expert_tokens"] = f"{min(counts):,} to {max(counts):,}"
    return values


def format_summary(report: Row) -> str:
    """Format `report` as fields, summarizing or omitting its long values."""
    return format_fields(_summarize_report(report))


def format_checkpoint(report: Row) -> str:
    """Format the `report` of `inspect` or `shard`."""
    tables = [format_table(report[name]) for name in CHECKPOINT_TABLES if name in report]
    return join_sections(*tables, format_summary(_omit_keys(report, *CHECKPOINT_TABLES)))


def format_screening(report: Row) -> str:
    """Format the `report` of `screen`."""
    return format_table(report["methods"])


def list_evaluation_sections(report: Row) -> list[Section]:
    """Return what the terminal and --summary show of the `report` of `eval`."""
    rows = [{name: row[name] for name in DOMAIN_COLUMNS if name in row} for row in report["domains"]]
    return [_summarize_report(_omit_keys(report, "domains", "tasks")), rows, *list_task_tables({"checkpoint": report})]


def format_evaluation(report: Row) -> str:
    """Format the `report` of `eval`."""
    return format_sections(list_evaluation_sections(report))


def format_diagnosis(report: Row) -> str:
    """Format the `report` of `doctor`."""
    parts = {row["part"]: f"{'yes' if row['available'] else 'no'}: {row['detail']}" for row in report["parts"]}
    summary = format_fields({**_omit_keys(report, "parts", "routes"), **parts})
    return join_sections(summary, format_table(report["routes"]))


def format_scope(scope: Row | None) -> str:
    """Format the runtime's part of a stored `scope` on one line."""
    if scope is None:
        return "not served"
    parts = [scope["runtime"]["engine"], *map(scope.get, ("mode", "execution", "architecture"))]
    if scope["ranks"] not in (1, None):
        parts.append(f"{scope['ranks']} ranks")
    return ", ".join(filter(None, parts))


def format_benchmark(report: Row) -> str:
    """Format the `report` of `bench`."""
    rows = [
        {
            "concurrency": row["concurrency"],
            "requests": row["requests"],
            "tokens/s": round(row["tokens_per_second"], 1),
            "TTFT ms": round(row["ttft_median_ms"], 1),
            "TTFT p99 ms": round(row["ttft_p99_ms"], 1),
            "ms/token": round(row["tpot_median_ms"], 2),
            "KV cache bytes": row["kv_cache_bytes"],
            "memory bytes": row["memory_bytes"],
        }
        for row in report["measurements"]
    ]
    summary = {
        "checkpoint": report["checkpoint"],
        "device": report["device"],
        "served": format_scope(report["scope"]),
        "request": f"{report['prompt_tokens']:,} prompt tokens, {report['output_tokens']:,} output tokens",
        "weight bytes": report["weight_bytes"],
        "run": report["run"],
    }
    return join_sections(format_table(rows), format_fields(summary))


def _format_interval(row: Row, prefix: str, format_spec: str) -> str:
    if row[f"{prefix}_low"] is None:
        return "too few sequences"
    return f"{row[f'{prefix}_low']:{format_spec}} to {row[f'{prefix}_high']:{format_spec}}"


def _format_ratio(row: Row, name: str) -> str | None:
    return f"{row[name]:.3f} ({_format_interval(row, name, '.3f')})" if name in row else None


def _format_arm_row(name: str, arm: Row) -> Row:
    return {
        "arm": " ".join(filter(None, [name, arm.get("rung") or arm.get("rounding") or arm.get("name")])),
        "encoded bytes": arm.get("encoded_bytes"),
        "file bytes": arm.get("file_bytes"),
        "memory bytes": arm.get("memory_bytes"),
        "bits": round(arm["bits_per_weight"], 4) if "bits_per_weight" in arm else None,
        "KL": f"{arm['kl_mean']:#.4g}",
        "95% interval": _format_interval(arm, "kl", "#.4g"),
        **{label: f"{arm[f'kl_{label}']:#.3g}" for label in ("median", "p99", "max")},
        "PPL ratio": f"{arm['perplexity_ratio']:.4f}",
        "same top": f"{arm['top_agreement']:.1%}",
    }


def _format_text_row(row: Row) -> Row:
    return {
        "text": row["text"],
        "tokens": row["tokens"],
        "longest": row["context_length"],
        "KL": f"{row['kl_mean']:#.4g}",
        "95% interval": _format_interval(row, "kl", "#.4g"),
        "baseline's KL": f"{row['rival_kl_mean']:#.4g}",
        "ratio": _format_ratio(row, "ratio"),
    }


def _explain_standings(standings: list[Row]) -> Row:
    """Describe each subject whose status is not the outcome of this run's verdict."""
    explanations = {}
    for standing in standings:
        label = f"{standing['kind']} {format_value(standing['subject'])}"
        if standing["status"] == "revoked":
            explanations[label] = "revoked. `tessera ledger why` and `tessera admit` give the reason"
        elif standing["is_other_verdict"] and standing["status"] != "unmeasured":
            origin = f"another run's {standing['verdict']}, verdict {standing['receipt']}"
            explanations[label] = f"{standing['status']} by {origin}: {standing['reason']}"
    return explanations


def _format_attested(report: Row) -> str:
    arm_by_digest = {arm.get("digest"): name for name, arm in reversed(report["arms"].items())}
    subjects = [f"the {arm_by_digest[digest]}'s checkpoint {digest}" for digest in report["attested"]["checkpoints"]]
    subjects += [f"rung {rung}" for rung in report["attested"]["rungs"]]
    return f"{', '.join(subjects)} ({format_scope(report['scope'])})" if subjects else "nothing"


def _format_extension_hint(report: Row) -> str | None:
    if report["verdict"] != "inconclusive":
        return None
    if not report["more_tokens"]:
        return "more text is unlikely to do it"
    return f"about {report['more_tokens']:,} more tokens: tessera gate --extend {report['run']}"


def list_promotion_sections(report: Row) -> list[Section]:
    """Return what the terminal and --summary show of the `report` of `promote` or `gate`."""
    arms = [_format_arm_row(name, arm) for name, arm in report["arms"].items()]
    texts = [_format_text_row(row) for row in report["texts"]] if len(report["texts"]) > 1 else []
    predicted_ratio = report["predicted_ratio"]
    against_ratio = _format_ratio(report, "against_ratio")
    summary = {
        "verdict": f"{report['verdict']}: {report['reason']}",
        "target": "{verdict}: {reason}".format_map(report["target"]) if "target" in report else None,
        "to settle": _format_extension_hint(report),
        "ratio": predicted_ratio and f"{report['ratio']:.3f} served, {predicted_ratio:.3f} predicted",
        "against": against_ratio and f"KL is {against_ratio} times that of {report['against']}",
        "scored": f"{report['tokens']:,} tokens, in sequences of up to {report['context_length']:,}",
        "policy": report["policy"]["name"],
        "attempts": f"{report['attempts']} earlier on this text; look {report['look']} at this checkpoint",
        "checkpoint": report["checkpoint"],
        "whole model": f"{report['source_file_bytes']:,} bytes before, {report['file_bytes']:,} after",
        "attested": _format_attested(report),
        **_explain_standings(report["standings"]),
        "omitted files": ", ".join(report["omitted_files"]) or None,
        "run": report["run"],
    }
    details = [texts, *list_task_tables(report["arms"]), list_unit_rows(report["costliest_units"])]
    return [list_probe_rows(report), arms, *details, summary, describe_best_checkpoint(report)]


def format_promotion(report: Row) -> str:
    """Format the `report` of `promote` or `gate`."""
    return format_sections(list_promotion_sections(report))


def format_campaign(report: Row) -> str:
    """Format the `report` of `sweep`, with or without --dry-run."""
    arms = format_table(report["arms"], ("checkpoint", "error", "reason", "source", "best"))
    reasons = format_lines(
        [
            f"{format_arm_name(row)}: {row.get('verdict') or 'error'}: {reason}"
            for row in report["arms"]
            if (reason := row.get("error") or row.get("reason"))
        ]
    )
    if "run" in report:
        return join_sections(arms, reasons, format_sections([{"run": report["run"]}, *describe_best_arms(report)]))
    totals = {
        "disk": f"{report['disk_bytes'] / 1e9:,.2f} GB",
        "time": f"about {report['seconds'] / 60:,.0f} minutes on one device",
    }
    return join_sections(arms, reasons, format_table(report["stages"]), format_fields(totals))
