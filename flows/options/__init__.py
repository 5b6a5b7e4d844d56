"""Validated options: one model for each command."""
