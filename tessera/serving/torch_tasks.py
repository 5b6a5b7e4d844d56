"""Batched scoring and generation for benchmark tasks, in the `torch` engine."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest

SCORING_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}  # bounds the memory of a batch's logits

type Tokens = tuple[int, ...]


def _iterate_batches(inputs: Sequence[Tokens], max_token_count: int) -> Iterator[Sequence[Tokens]]:
    """Split `inputs`, which are in descending order of length, into batches of about `max_token_count` tokens."""
    start = 0
    while start < len(inputs):
        stop = start + max(max_token_count // len(inputs[start]), 1)
        yield inputs[start:stop]
        start = stop


@torch.inference_mode()
def score_continuations(model: PreTrainedModel, requests: Sequence[ScoringRequest]) -> list[ContinuationScore]:
    """Score `requests` with `model`. Those that differ only in their last token, such as choices, share one row."""
    indices_by_input: dict[Tokens, list[int]] = {}
    for index, request in enumerate(requests):
        indices_by_input.setdefault(tuple(request.tokens[:-1]), []).append(index)
    scores = {}
    inputs = sorted(indices_by_input, key=len, reverse=True)
    for batch in _iterate_batches(inputs, SCORING_BATCH_TOKENS[model.device.type]):
        # Padding on the right needs no mask, since no position attends to a later one.
        tokens = pad_sequence([torch.tensor(row) for row in batch], batch_first=True).to(model.device)
        # Positions are counted from the end, so they also hold for a model that ignores `logits_to_keep`.
        starts = {
            (row_index, index): len(row) - requests[index].continuation_length - tokens.shape[1]
            for row_index, row in enumerate(batch)
            for index in indices_by_input[row]
        }
        logits = model(input_ids=tokens, use_cache=False, logits_to_keep=-min(starts.values())).logits
        for (row_index, index), start in starts.items():
            sequence, length = requests[index]
            log_probabilities = logits[row_index, start:][:length].float().log_softmax(-1)
            targets = torch.tensor(sequence[-length:], device=model.device)
            log_likelihood = log_probabilities.gather(1, targets[:, None]).sum().item()
            scores[index] = ContinuationScore(log_likelihood, torch.equal(log_probabilities.argmax(-1), targets))
    return [scores[index] for index in range(len(requests))]


def _generate_batch(
    model: PreTrainedModel, requests: Sequence[GenerationRequest], tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    generations: list[list[int]] = [[] for _ in requests]
    has_stopped = [False] * len(requests)

    def record_step(tokens: Tensor, *_: object, **__: object) -> Tensor:
        for index, token in enumerate(tokens[:, -1].tolist()):
            if not has_stopped[index]:
                generations[index].append(token)
                has_stopped[index] = requests[index].has_stopped(generations[index], tokenizer)
        return torch.tensor(has_stopped, device=tokens.device)

    prompts = [torch.tensor(request.prompt, device=model.device) for request in requests]
    padded = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
    cast(Any, model).generate(
        padded.clamp_min(0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=requests[0].max_token_count,
        stopping_criteria=[record_step],
    )
    return generations


@torch.inference_mode()
def generate_until(
    model: PreTrainedModel, requests: Sequence[GenerationRequest], tokenizer: PreTrainedTokenizerBase, batch_size: int
) -> list[list[int]]:
    """Return the tokens that `model` generates for each of `requests`, decoding up to `batch_size` at once.

    `tokenizer` decodes them, to detect stop strings.
    """
    return [
        generation
        for _, group in groupby(requests, key=lambda request: request.max_token_count)
        for batch in batched(group, batch_size)
        for generation in _generate_batch(model, batch, tokenizer)
    ]
