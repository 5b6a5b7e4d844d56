"""Analyses of recorded evidence: the reason for a status, the differences between runs, and the costliest units."""
