"""The queries of the HTML report. Each `condition` is SQL that filters rows by their `model` column."""

from tessera.ledger.analysis.checkpoints import explain_releases
from tessera.ledger.analysis.units import list_costliest_units
from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_list
from tessera.ledger.sql.rows import Row

MAX_ROW_COUNT = 200
MAX_DIAGNOSED_VERDICT_COUNT = 12  # the latest fails and inconclusive verdicts list their costliest units

# A round-to-nearest baseline has no files. Its size is that of the checkpoint that it was compared with, after
# replacing the encoded units.
POINTS = """
    SELECT if(rung ISNULL, 'plan', 'rung') AS kind, frontier.*, tokens FROM frontier JOIN evaluations USING (receipt)
    UNION ALL BY NAME
    SELECT 'external' AS kind, * EXCLUDE (name, created_at) FROM baselines
    UNION ALL BY NAME (
        SELECT DISTINCT ON (rounding, inputs ->> 'family', inputs ->> 'units', teacher, baseline.text)
            'rounding' AS kind, 'nearest ' || rounding AS name, verdicts.model, teacher,
            file_bytes - encoded_bytes + (brief ->> 'encoded_bytes')::BIGINT AS file_bytes,
            baseline.text, baseline.receipt, baseline.kl_mean, kl_low, kl_high, tokens
        FROM verdicts JOIN builds USING (checkpoint)
        JOIN evaluations AS baseline ON baseline.receipt = verdicts.evaluations[2]
        JOIN indexed ON indexed.id = baseline.receipt
        WHERE rounding NOTNULL
        ORDER BY baseline.created_at DESC
    )
"""
VERDICTS = """
    SELECT
        receipt, created_at, model, checkpoint, verdict, reason, revoked, rival, kl_mean, ratio, ratio_low, ratio_high,
        predicted_ratio, policy ->> 'name' AS policy, scope -> 'runtime' ->> 'engine' AS engine,
        unnest(parse_scope(scope))
    FROM verdicts
"""
LATEST_TASK_ROWS = """
    FROM {view} WHERE NOT is_subtask QUALIFY created_at = max(created_at) OVER (PARTITION BY checkpoint, task)
"""


def fetch_latest_rows(ledger: Ledger, query: str, condition: str, priority: str = "false") -> list[Row]:
    """Return the latest rows of `query` that meet `condition`, by the time of the receipt in their `receipt` column.

    Rows for which the SQL expression `priority` is true come first.
    """
    return ledger.sql(f"""
        SELECT selected.* FROM ({query}) AS selected JOIN indexed ON indexed.id = selected.receipt WHERE {condition}
        ORDER BY ({priority}) IS NOT TRUE, indexed.created_at DESC LIMIT {MAX_ROW_COUNT}
    """)


def fetch_aliases(ledger: Ledger, condition: str) -> list[Row]:
    """Return the row of `Ledger.why` for each alias of this home, by name, with `file_bytes` and `bits_per_weight`."""
    releases = ledger.sql(f"""
        SELECT aliases.*, file_bytes, bits_per_weight
        FROM aliases LEFT JOIN (SELECT * EXCLUDE (model) FROM builds) USING (checkpoint)
        WHERE {condition} ORDER BY alias
    """)
    explanations = explain_releases(ledger, releases)
    return [
        release | explanation | {"release_receipt": release["receipt"]}
        for release, explanation in zip(releases, explanations, strict=True)
    ]


def fetch_verdicts(ledger: Ledger, condition: str) -> list[Row]:
    """Return the latest verdicts. The latest of those that are not a pass also have `costliest_units`."""
    verdicts = fetch_latest_rows(ledger, VERDICTS, condition)
    for row in [row for row in verdicts if row["verdict"] != "pass"][:MAX_DIAGNOSED_VERDICT_COUNT]:
        row["costliest_units"] = list_costliest_units(ledger, ledger.store.read(row["receipt"]))
    return verdicts


def fetch_names(ledger: Ledger, rows: list[Row]) -> dict[str, str]:
    """Return the name of the `checkpoint` of each of `rows`, by its digest. An unknown one gets its short digest."""
    digests = {row["checkpoint"] for row in rows if row["checkpoint"]}
    named_rows = ledger.sql(f"""
        FROM (
            SELECT checkpoint, name FROM checkpoint_names
            UNION ALL SELECT checkpoint, name || ' (' || format || ')' FROM external_checkpoints
        ) WHERE checkpoint IN {format_sql_list(digests)}
    """)
    return {digest: digest[:12] for digest in digests} | {row["checkpoint"]: row["name"] for row in named_rows}


def fetch_points(ledger: Ledger, condition: str, aliases: list[Row]) -> list[Row]:
    """Return the latest evaluations of checkpoints and baselines, those of `aliases` first.

    Each has the columns of `frontier`; `kind`, which is `rung`, `plan`, `external` or `rounding`; `aliases`, a list of
    names; and `domains`, the rows of that view by name.
    """
    is_served = f"checkpoint IN {format_sql_list({alias['checkpoint'] for alias in aliases})}"
    points = fetch_latest_rows(ledger, POINTS, condition, is_served)
    points_by_receipt: dict[str, Row] = {point["receipt"]: point | {"domains": {}} for point in points}
    for row in ledger.sql(f"FROM domains WHERE receipt IN {format_sql_list(points_by_receipt)}"):
        points_by_receipt[row["receipt"]]["domains"][row["domain"]] = row
    for point in points_by_receipt.values():
        point["aliases"] = [alias["alias"] for alias in aliases if alias["checkpoint"] == point["checkpoint"]]
    return list(points_by_receipt.values())


def fetch_unit_cells(ledger: Ledger, checkpoints: list[str]) -> list[Row]:
    """Return a row for each layer and projection, for each digest in `checkpoints` in turn.

    `rate` is the mean over the units, `predicted_kl` their sum, and `kl_share` its share of the checkpoint's.
    `rate_level` and `kl_level` map the rate and the KL to [0, 1] within the checkpoint.
    """
    rows = ledger.sql(f"""
        SELECT
            *,
            predicted_kl / nullif(sum(predicted_kl) OVER whole, 0) AS kl_share,
            coalesce(predicted_kl / nullif(max(predicted_kl) OVER whole, 0), 0) AS kl_level,
            coalesce((rate - min(rate) OVER whole) / nullif(max(rate) OVER whole - min(rate) OVER whole, 0), 0.5)
                AS rate_level
        FROM (
            SELECT
                checkpoint, receipt, layer, projection, avg(rate) AS rate, sum(predicted_kl) AS predicted_kl,
                if(count(*) = 1, min(unit) || ' at ' || min(rung), count(*) || ' units') AS description
            FROM units WHERE checkpoint IN {format_sql_list(checkpoints)} GROUP BY ALL
        ) WINDOW whole AS (PARTITION BY checkpoint)
    """)
    return sorted(rows, key=lambda row: checkpoints.index(row["checkpoint"]))
