"""Runs, and the cache of stage results."""
