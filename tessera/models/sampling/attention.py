"""Grouped-query attention for a decode step, in which each sequence has a single query position."""

from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode


def compute_single_query_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Compute attention with the query heads that share a KV head packed as the query positions of one head.

    This avoids a copy of the KV cache for each query head. It also avoids most of the CPU kernel's fixed cost per head
    and sequence, which dominates a decode step.

    Args:
        query: [batch_size, head_count, 1, head_size].
        key: [batch_size, kv_head_count, length, head_size].
        value: [batch_size, kv_head_count, length, value_size].
        options: Keywords of `scaled_dot_product_attention`. A mask must broadcast over the heads.

    Returns:
        [batch_size, head_count, 1, value_size].
    """
    packed_query = query.reshape(*key.shape[:2], -1, query.shape[3])
    return scaled_dot_product_attention(packed_query, key, value, **options).reshape(*query.shape[:3], -1)


class SingleQueryAttentionMode(TorchFunctionMode):
    """Redirects unmasked grouped-query attention from a single position to `compute_single_query_attention`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and kwargs.get("enable_gqa") and kwargs.get("attn_mask") is None:
            query, key, value = args
            if query.shape[2] == 1 and not kwargs.get("is_causal"):
                return compute_single_query_attention(query, key, value, **kwargs)
        return function(*args, **kwargs)
