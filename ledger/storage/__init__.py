"""Receipts as immutable files: their format, their store, and exchange between homes."""
