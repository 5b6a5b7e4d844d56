"""Benchmark tasks from lm-eval: loading them as engine requests, and scoring the responses."""
