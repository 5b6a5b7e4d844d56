"""Fuses the norms and gates between encoded layers with the transforms around their matmuls."""
