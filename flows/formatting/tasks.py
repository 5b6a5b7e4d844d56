"""Task results as rows for display. The members of a group that has a score are left to --json and SQL."""

from collections.abc import Iterator, Mapping

from tessera.flows.formatting.text import Row


def _iterate_results(tasks_by_arm: Mapping[str, Row], key: str) -> Iterator[tuple[Row, Row]]:
    """Yield the leading columns and the result of each row. The arm is shown only if there are several."""
    for arm, tasks in tasks_by_arm.items():
        for row in tasks[key]:
            if not row["is_subtask"]:
                yield ({"arm": arm} if len(tasks_by_arm) > 1 else {}) | {"task": row["task"]}, row


def _format_estimate(row: Row, name: str, format_spec: str) -> str | None:
    if row[name] is None:
        return None
    low = row[f"{name}_low"]
    interval = "too few documents" if low is None else f"{low:{format_spec}} to {row[f'{name}_high']:{format_spec}}"
    return f"{row[name]:{format_spec}} ({interval})"


def list_score_rows(tasks_by_arm: Mapping[str, Row]) -> list[Row]:
    """Return a row for each arm, task and metric. `tasks_by_arm` has the `tasks` key of each arm's report."""
    return [
        {
            **columns,
            "metric": row["metric"] if row["filter"] == "none" else f"{row['metric']},{row['filter']}",
            "documents": row["documents"],
            "source": f"{row['source_score']:.4f}",
            "served": f"{row['score']:.4f}",
            "difference (95% interval)": _format_estimate(row, "difference", "+.4f"),
            "flipped": _format_estimate(row, "flip_rate", ".1%"),
        }
        for columns, row in _iterate_results(tasks_by_arm, "scores")
    ]


def list_generation_rows(tasks_by_arm: Mapping[str, Row]) -> list[Row]:
    """Return a row for each arm and each task that generates text. `tasks_by_arm` is as for `list_score_rows`."""
    return [
        {
            **columns,
            "generations": row["generations"],
            "source length": f"{row['source_mean_length']:.1f}",
            "length ratio (95% interval)": _format_estimate(row, "length_ratio", ".3f"),
            "source unstopped": f"{row['source_unstopped_rate']:.1%}",
            "served unstopped": _format_estimate(row, "unstopped_rate", ".1%"),
        }
        for columns, row in _iterate_results(tasks_by_arm, "generations")
    ]


def list_task_tables(arms: Mapping[str, Row]) -> list[list[Row]]:
    """Return the tables of scores and of generations for `arms`, the reports by name. Either may be empty."""
    tasks_by_arm = {name: arm["tasks"] for name, arm in arms.items() if "tasks" in arm}
    return [list_score_rows(tasks_by_arm), list_generation_rows(tasks_by_arm)]
