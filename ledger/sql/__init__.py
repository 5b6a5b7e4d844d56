"""The DuckDB index of the receipts, and its views."""
