"""The evidence report: one self-contained HTML page, with no script and no external resource."""

import json
from collections import defaultdict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from tessera.errors import InputError
from tessera.format.documents import write_new_file
from tessera.ledger.ledger import Ledger
from tessera.ledger.reports import queries
from tessera.ledger.reports.benchmarks import LATEST_BENCHMARKS
from tessera.ledger.reports.charts import (
    PLOT_AREA,
    AttestationMatrix,
    KlChart,
    UnitHeatmap,
    build_ratio_axis,
    format_serving_label,
)
from tessera.ledger.reports.templates import render_template
from tessera.ledger.sql.index import format_sql_literal
from tessera.ledger.sql.rows import Row
from tessera.ledger.storage.receipts import DIGEST_PATTERN, Receipt

# The report shows the latest items, up to these limits.
MAX_CHART_COUNT = 12
MAX_HEATMAP_COUNT = 12
MAX_FIELD_LENGTH = 1500  # characters of JSON, for one value in a receipt's inputs or result
OMITTED_FIELD_TEXT = "(left out: `tessera ledger show` prints it)"


def _group_rows(rows: Iterable[Row], *columns: str) -> list[list[Row]]:
    """Group `rows` by their values in `columns`, in order of first appearance."""
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return list(groups.values())


def _omit_long_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if len(json.dumps(value)) <= MAX_FIELD_LENGTH else OMITTED_FIELD_TEXT
        for name, value in fields.items()
    }


def _format_receipt_body(receipt: Receipt) -> str:
    body = {"inputs": _omit_long_fields(receipt.inputs), "result": _omit_long_fields(receipt.result)}
    return json.dumps(body, indent=1, ensure_ascii=False)


def _build_charts(points: list[Row], names: dict[str, str], verdicts: list[Row]) -> list[KlChart]:
    """Return a chart for each teacher and text. A point's `outcome` is its checkpoint's latest verdict."""
    outcomes = {row["checkpoint"]: "revoked" if row["revoked"] else row["verdict"] for row in reversed(verdicts)}
    for point in points:
        point["name"] = names.get(point["checkpoint"], point["name"])
        point["outcome"] = outcomes.get(point["checkpoint"], "unmeasured") if point["bits_per_weight"] else "baseline"
    return [KlChart.from_rows(group) for group in _group_rows(points, "teacher", "text")[:MAX_CHART_COUNT]]


def _collect_variables(ledger: Ledger, condition: str) -> dict[str, Any]:
    """Return the variables of report.html, for the rows that meet the SQL `condition` on `model`."""
    aliases = queries.fetch_aliases(ledger, condition)
    verdicts = queries.fetch_verdicts(ledger, condition)
    points = queries.fetch_points(ledger, condition, aliases)
    rungs, benchmarks, task_scores, task_generations = (
        queries.fetch_latest_rows(ledger, query, condition)
        for query in (
            "FROM rungs",
            LATEST_BENCHMARKS,
            queries.LATEST_TASK_ROWS.format(view="task_scores"),
            queries.LATEST_TASK_ROWS.format(view="task_generations"),
        )
    )
    own_points = [point for point in points if point["kind"] in ("rung", "plan")]
    models = {row["checkpoint"]: row["model"] for row in (*aliases, *verdicts, *own_points)}
    unit_cells = queries.fetch_unit_cells(ledger, list(models)[:MAX_HEATMAP_COUNT])
    rows = [*aliases, *verdicts, *points, *rungs, *benchmarks, *task_scores, *task_generations, *unit_cells]
    names = queries.fetch_names(ledger, rows)
    linked_ids = {row["receipt"] for row in rows} | {alias["release_receipt"] for alias in aliases}
    return {
        "aliases": aliases,
        "charts": _build_charts(points, names, verdicts),
        "verdicts": verdicts,
        "ratio_axis": build_ratio_axis(verdicts),
        "task_scores": _group_rows(task_scores, "receipt"),
        "task_generations": _group_rows(task_generations, "receipt"),
        "benchmarks": _group_rows(benchmarks, "receipt"),
        "heatmaps": [UnitHeatmap.from_rows(group) for group in _group_rows(unit_cells, "checkpoint")],
        "rungs": rungs,
        "matrix": AttestationMatrix.from_rows(rungs),
        "receipts": {receipt.id: receipt for receipt in ledger.store.read_with_ancestors(linked_ids)},
        "names": names,
        "models": models,
        "replace_digests": lambda text: DIGEST_PATTERN.sub(lambda match: names.get(match[0], match[0][:12]), text),
    }


def report(*, out: str | PathLike[str], model: str | None = None, home: str | PathLike[str] | None = None) -> Row:
    """Write the ledger's evidence as one HTML page.

    The page has what each alias serves and why, KL against size and by domain, the verdicts, task scores, speed, KL and
    rates by unit, the attestation matrix, and the receipts that these link to.

    Args:
        out: The file to create.
        model: Include only this model. The name is that in the `model` column of `tessera ledger rungs`.
        home: The home directory. The default is TESSERA_HOME, or else `~/.tessera`.

    Returns:
        `report`, the path written, and the number of `aliases`, `gates`, `rungs` and `receipts` on the page.

    Raises:
        InputError: The ledger has no checkpoint of `model`, or `out` exists or cannot be written.
    """
    condition = "true" if model is None else f"model = {format_sql_literal(model)}"
    with Ledger(home).open_snapshot() as ledger:
        known_models = "SELECT model FROM builds UNION SELECT model FROM baselines"
        if model is not None and not ledger.sql(f"FROM ({known_models}) WHERE {condition}"):
            raise InputError(f"The ledger has no model {model!r}. `tessera ledger rungs` lists the model names.")
        variables = _collect_variables(ledger, condition)
    page = render_template(
        "report.html",
        **variables,
        plot_area=PLOT_AREA,
        format_receipt_body=_format_receipt_body,
        format_serving_label=format_serving_label,
    )
    path = Path(out).expanduser()
    write_new_file(path, page.encode(errors="replace"))
    return {
        "report": str(path),
        "gates": sum(row["rival"] == "the control" for row in variables["verdicts"]),
        **{name: len(variables[name]) for name in ("aliases", "rungs", "receipts")},
    }
