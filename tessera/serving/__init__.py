"""Serving of exported checkpoints in Transformers and vLLM. This package imports no Prefect, DuckDB or pandas."""
