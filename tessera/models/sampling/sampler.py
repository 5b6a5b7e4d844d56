"""Generate tokens from a model: greedily, or by seeded sampling at temperature 1."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils._pytree import tree_leaves

from tessera.models.devices import get_memory_bytes
from tessera.models.precision import ATTENTION_BACKENDS
from tessera.models.sampling.attention import SingleQueryAttentionMode

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

MAX_BATCH_SIZE = 1024
CDF_CHUNK_ROWS = {"cpu": 8, "cuda": 512}  # small chunks stay in the CPU's cache
FIXED_POINT_SCALE = 2**40  # converts probabilities to integers
KV_CACHE_BYTES = {"cpu": 2**30, "cuda": 6 * 2**30}  # the budget for one batch
GPU_TOTAL_BYTES = 20 * 2**30  # for the weights and the KV cache together, if that leaves more than KV_CACHE_BYTES
MAX_KV_CACHE_FRACTION = 0.7  # of the GPU memory that the weights leave
# A static cache serves only CUDA graphs. On a CPU, it would add the cost of attending to its unused positions.
STATIC_CACHE_DEVICE_TYPES = {"cuda"}


class SequenceScript(Protocol):
    """Decides which tokens of one sequence are sampled and which are forced. The first token must be forced."""

    def get_banned_tokens(self) -> Collection[int]:
        """Return the tokens that must not be sampled at the next position."""

    def select_token(self, sampled_token: int) -> int:
        """Advance one position, and return its token: `sampled_token` or a forced token."""


def sample_categorical(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Sample one index from each row by inverting its CDF.

    The CDF is computed in fixed point. Integer sums do not depend on their order, so the seed determines the result.

    Args:
        probabilities: [row_count, class_count], on any device.
        generator: A CPU generator.

    Returns:
        int64 [row_count].
    """
    uniform = torch.rand(len(probabilities), 1, generator=generator, dtype=torch.float64).to(probabilities.device)
    chunk_rows = CDF_CHUNK_ROWS[probabilities.device.type]
    indices = []
    for chunk, quantiles in zip(probabilities.split(chunk_rows), uniform.split(chunk_rows), strict=True):
        cdf = (chunk * FIXED_POINT_SCALE).long().cumsum_(1)
        indices.append(torch.searchsorted(cdf, (quantiles * cdf[:, -1:]).long(), right=True))
    return torch.cat(indices).clamp_max(probabilities.shape[1] - 1).squeeze(1)


def generate_tokens(
    model: "PreTrainedModel", prompts: Tensor, step_count: int, select_tokens: Callable[[Tensor], Tensor]
) -> Tensor:
    """Extend each prompt by `step_count` tokens, using the model's own `generate` and KV cache.

    Args:
        model: A model from `load_model`, whose generation config is greedy.
        prompts: int64 [batch_size, prompt_length], without padding.
        step_count: The number of tokens to append.
        select_tokens: Maps a step's [batch_size, vocabulary_size] logits to its int64 [batch_size] tokens.

    Returns:
        int64 [batch_size, prompt_length + step_count].
    """

    def force_selected_tokens(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, select_tokens(logits)[:, None], 0.0)

    attention_mask = torch.ones_like(prompts)
    tokens: Tensor = cast(Any, model).generate(
        prompts, attention_mask=attention_mask, max_new_tokens=step_count, logits_processor=[force_selected_tokens]
    )
    return tokens


@torch.inference_mode()
def generate_greedy(model: "PreTrainedModel", prompt: list[int], step_count: int) -> list[int]:
    """Return the `step_count` tokens that greedy decoding with `model` appends to `prompt`."""
    prompts = torch.tensor([prompt], device=model.device)
    tokens = generate_tokens(model, prompts, step_count, lambda logits: logits.argmax(-1))
    return tokens[0, len(prompt) :].tolist()


def compute_kv_bytes_per_token(config: "PreTrainedConfig", dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values in `dtype`, over all layers of the model with `config`."""
    config = config.get_text_config()
    element_count = 0
    # A config without `per_layer_config` describes every layer.
    for layer_config in getattr(config, "per_layer_config", [config] * config.num_hidden_layers):
        head_count = getattr(layer_config, "num_attention_heads", 1)
        head_size = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // head_count
        element_count += 2 * (getattr(layer_config, "num_key_value_heads", None) or head_count) * head_size
    return element_count * dtype.itemsize


def _measure_cache_bytes(model: "PreTrainedModel") -> int:
    """Return the size of the cache of `model` after one token, which includes all of its recurrent state."""
    output = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    layers = [vars(layer) for value in output.values() for layer in getattr(value, "layers", [])]
    return sum(leaf.nbytes for leaf in tree_leaves(layers) if isinstance(leaf, Tensor) and leaf.ndim > 1)


def _compute_max_batch_size(model: "PreTrainedModel", length: int) -> int:
    """Return the number of sequences of `length` tokens whose cache fits the budget of the model's device."""
    budget_bytes = KV_CACHE_BYTES[model.device.type]
    if model.device.type == "cuda":  # a small model's cache also gets the memory that its weights leave
        weight_bytes = model.get_memory_footprint()
        max_bytes = int(MAX_KV_CACHE_FRACTION * (get_memory_bytes(model.device) - weight_bytes))
        budget_bytes = min(max(budget_bytes, GPU_TOTAL_BYTES - weight_bytes), max_bytes)
    token_bytes = compute_kv_bytes_per_token(model.config, model.dtype)
    sequence_bytes = max(_measure_cache_bytes(model), token_bytes) + token_bytes * (length - 1)
    return min(max(budget_bytes // sequence_bytes, 1), MAX_BATCH_SIZE)


@torch.inference_mode()
def sample_sequences(
    model: "PreTrainedModel",
    scripts: Sequence[SequenceScript],
    length: int,
    seed: int,
    report_progress: Callable[[float], None],
) -> Tensor:
    """Sample one sequence for each script, at temperature 1.

    Args:
        model: A model from `load_model`.
        scripts: Each forces and bans tokens in its sequence.
        length: The number of tokens in each sequence.
        seed: Seeds the sampling.
        report_progress: Called in each step with that step's fraction of the total work.

    Returns:
        int64 [len(scripts), length], on the CPU.
    """
    from tessera.models.sampling.static_decoding import create_static_decoder  # imports Transformers

    generator = torch.Generator().manual_seed(seed)

    def select_tokens(batch: Sequence[SequenceScript], logits: Tensor) -> Tensor:
        report_progress(len(batch) / (len(scripts) * length))
        banned_indices = [(row, token) for row, script in enumerate(batch) for token in script.get_banned_tokens()]
        if banned_indices:
            logits[torch.tensor(banned_indices, device=logits.device).unbind(1)] = -torch.inf
        sampled_tokens = sample_categorical(logits.softmax(-1), generator).tolist()
        tokens = [script.select_token(token) for script, token in zip(batch, sampled_tokens, strict=True)]
        return torch.tensor(tokens, device=logits.device)

    def sample_batch(batch: Sequence[SequenceScript]) -> Tensor:
        # The first token is forced, so the argument of `select_token` is ignored.
        step_tokens = [torch.tensor([script.select_token(0) for script in batch], device=model.device)]
        if decoder is None:
            return generate_tokens(model, step_tokens[0][:, None], length - 1, partial(select_tokens, batch))
        decoder.reset_cache()
        while len(step_tokens) < length:
            step_tokens.append(select_tokens(batch, decoder.decode_step(step_tokens[-1])))
        return torch.stack(step_tokens, 1)

    batch_count = -(-len(scripts) // _compute_max_batch_size(model, length))
    batch_size = -(-len(scripts) // batch_count)
    has_static_cache = model.device.type in STATIC_CACHE_DEVICE_TYPES
    with SingleQueryAttentionMode() if model.device.type == "cpu" else sdpa_kernel(ATTENTION_BACKENDS):
        decoder = create_static_decoder(model, batch_size, length) if has_static_cache else None
        starts = range(0, len(scripts), batch_size)
        return torch.cat([sample_batch(scripts[start : start + batch_size]).cpu() for start in starts])
