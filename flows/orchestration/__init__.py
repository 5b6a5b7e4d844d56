"""Prefect and Ray. No other package imports them."""
