"""Rungs, plans, the binary formats of units, and byte accounting. Nothing here imports torch."""
