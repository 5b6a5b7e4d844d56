"""Registers the quantization method `tessera`. Every vLLM process imports this module, so keep its imports minimal."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


@register_quantization_config("tessera")
class TesseraConfig(QuantizationConfig):
    """A stateless config: the loader reads its settings from the checkpoint's verified files, not from vLLM."""

    @classmethod
    def get_name(cls) -> str:
        return "tessera"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80  # sm_80, Ampere

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TesseraConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> object | None:
        from tessera.serving.vllm.loader import select_quant_method

        return select_quant_method(layer, prefix)
