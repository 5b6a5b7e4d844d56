"""The ledger: immutable receipts, and the DuckDB index that queries them."""

from tessera.ledger.ledger import Ledger

__all__ = ["Ledger"]
