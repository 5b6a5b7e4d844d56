"""Encoded routed experts in vLLM: their quantization `method`, their `activations`, and `lora` adapters on them."""
