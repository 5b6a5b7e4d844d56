"""Decode one token at a time with a static KV cache, replayed as a CUDA graph.

On an H100, a step with Llama-3-8B's shapes takes under half as long as in `generate`, which launches every kernel
separately.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer

from tessera.models.loading import compute_logits
from tessera.models.sampling.attention import compute_single_query_attention

ATTENTION_NAME = "tessera_single_query"
PROBE_LENGTH = 8
MAX_PROBE_ERROR = 0.1  # relative to the norm of the logits. BF16 rounding gives a few percent


def _run_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Adapt `compute_single_query_attention` to Transformers, which expects [batch_size, 1, head_count, value_size]."""
    output = compute_single_query_attention(query, key, value, attn_mask=attention_mask, scale=options.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register(ATTENTION_NAME, _run_attention)


class StaticDecoder:
    """Decodes `batch_size` sequences of up to `length` tokens with `model`. All are at the same position."""

    def __init__(self, model: PreTrainedModel, batch_size: int, length: int) -> None:
        self.model = model
        self.cache = StaticCache(model.config, length)
        # Transformers 5.17 has only the second name, and 5.27 deprecates it.
        self.cache_argument = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        self.tokens = torch.zeros(batch_size, 1, dtype=torch.long, device=model.device)
        self.position = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.cache_positions = torch.arange(length, device=model.device).view(1, 1, 1, length)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.logits = torch.empty(0)

    @contextmanager
    def _use_single_query_attention(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        previous_implementation = config._attn_implementation
        config._attn_implementation = ATTENTION_NAME
        try:
            yield
        finally:
            config._attn_implementation = previous_implementation

    def _run_forward(self) -> None:
        with self._use_single_query_attention():
            output = self.model(
                input_ids=self.tokens,
                position_ids=self.position,
                attention_mask=self.cache_positions <= self.position,
                use_cache=True,
                **{self.cache_argument: self.cache},
            )
        self.logits = output.logits[:, 0].float()
        self.position += 1

    def capture_graph(self) -> None:
        """Capture a step as a CUDA graph, unless it synchronizes with the host, as expert routing may."""
        self._run_forward()  # allocates the cache
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            self._run_forward()
        except RuntimeError:
            return
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._run_forward()

    def reset_cache(self) -> None:
        """Clear the KV cache, and return to position 0."""
        self.cache.reset()
        self.position.zero_()

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Append one token to each sequence.

        Args:
            tokens: int64 [sequence_count], where `sequence_count` is at most `batch_size`.

        Returns:
            float32 [sequence_count, vocabulary_size] logits, which the next step may overwrite.
        """
        self.tokens[: len(tokens), 0] = tokens
        if self.graph is None:
            self._run_forward()
        else:
            self.graph.replay()
        return self.logits[: len(tokens)]


def create_static_decoder(model: PreTrainedModel, batch_size: int, length: int) -> StaticDecoder | None:
    """Create a decoder for `batch_size` sequences of `length` tokens, and test it on a probe sequence.

    Returns:
        None unless every layer of `model` uses plain full attention and the decoder reproduces the model's logits.
    """
    config = model.config.get_text_config()
    if config._attn_implementation != "sdpa" or length < PROBE_LENGTH:
        return None
    probe_tokens = torch.randint(config.vocab_size, (1, PROBE_LENGTH), generator=torch.Generator())
    try:
        decoder = StaticDecoder(model, batch_size, length)
        if any(type(layer) is not StaticLayer for layer in decoder.cache.layers):
            return None  # other cache layers count their tokens in Python, which a graph would not replay
        if model.device.type == "cuda":
            decoder.capture_graph()
        decoder.reset_cache()
        actual = torch.cat([decoder.decode_step(token).clone() for token in probe_tokens.T])
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # the model needs another cache or mask
        return None
    expected = compute_logits(model, probe_tokens.to(model.device))[0].float()
    # Softmax ignores a constant offset, so compare centered logits.
    error, reference = (logits - logits.mean(1, keepdim=True) for logits in (actual - expected, expected))
    return decoder if error.norm() <= MAX_PROBE_ERROR * reference.norm() else None
