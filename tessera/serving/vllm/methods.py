"""The `quant_method` through which vLLM's linear layers call the shards that `layer_replacement` installs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from tessera.errors import InputError


def require_shards(layer: nn.Module) -> None:
    """Raise InputError unless the loader has installed shards in `layer`."""
    if not hasattr(layer, "tessera_shards"):
        raise InputError("A Tessera checkpoint loads only through vLLM's default loader. Remove --load-format.")


class EncodedLinearMethod(LinearMethodBase):
    """The method of an encoded linear layer or head.

    Every linear layer starts with this method and a `meta` weight. The loader then either installs the layer's shards,
    or restores vLLM's unquantized method.
    """

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        require_shards(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Concatenate the outputs of the shards of `layer` on `x`, reorder and pad them, and add `bias`."""
        outputs = [shard(x) for shard in layer.tessera_shards]
        y: Tensor = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if layer.tessera_output_order is not None:
            y = y.index_select(-1, layer.tessera_output_order)
        if layer.tessera_padding_row_count:
            y = functional.pad(y, (0, layer.tessera_padding_row_count))
        return y if bias is None else y + bias

    def embedding(self, layer: Any, tokens: Tensor) -> Tensor:
        """Look up `tokens` in the dequantized weight of a `layer` that is both the head and the embedding."""
        return functional.embedding(tokens, layer.weight)
