"""The selection of the `bench` receipts that the report and a model card show."""

from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_literal

# The rows of the latest receipt for each checkpoint, device, serving settings and request lengths.
LATEST_BENCHMARKS = """
    FROM benchmarks QUALIFY created_at = max(created_at) OVER (
        PARTITION BY checkpoint, device, mode, execution, ranks, prompt_tokens, output_tokens
    )
"""


def list_benchmark_ids(ledger: Ledger, checkpoint_digest: str) -> list[str]:
    """Return the ids of the LATEST_BENCHMARKS receipts in `ledger` on the checkpoint with `checkpoint_digest`."""
    condition = f"checkpoint = {format_sql_literal(checkpoint_digest)}"
    rows = ledger.sql(f"SELECT DISTINCT receipt FROM ({LATEST_BENCHMARKS}) WHERE {condition} ORDER BY receipt")
    return [row["receipt"] for row in rows]
