"""Exact KL divergence from teacher to student over the whole vocabulary, with perplexity and top-1 agreement."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from tessera.errors import CheckError, InputError
from tessera.gates.intervals import compute_ratio_interval
from tessera.gates.results import DomainKl, ExactEvaluation
from tessera.models.text.tokens import Tokens, iterate_batches

LOGITS_CHUNK_LENGTH = 512  # positions whose logits are gathered or computed at once
SCORING_CHUNK_LENGTHS = {"cpu": 32, "cuda": LOGITS_CHUNK_LENGTH}  # small enough for a CPU's cache


class BatchLogits(Protocol):
    """A batch's logits: a [sequence_count, length, vocabulary_size] tensor, or an object that computes them lazily."""

    def __getitem__(self, index: tuple[Tensor, Tensor], /) -> Tensor:
        """Map row and position indices, int64 [count] each, to float32 [count, vocabulary_size]."""


def _compute_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return torch.where(p > 0, p * (log_p - log_q), 0).sum(-1).clamp_min(0)


def compute_token_kl(teacher: Tensor, student: Tensor) -> Tensor:
    """Return KL(teacher || student) in nats, [position_count], from logits [position_count, vocabulary_size]."""
    return _compute_kl(teacher.log_softmax(-1), student.log_softmax(-1))


def _compute_token_metrics(teacher: Tensor, student: Tensor, next_tokens: Tensor) -> Tensor:
    """Return [4, position_count]: the KL, top-1 agreement, and the teacher's and the student's cross-entropy."""
    log_p = teacher.log_softmax(-1)
    log_q = student.log_softmax(-1)
    losses = (-log_probabilities.gather(1, next_tokens[:, None])[:, 0] for log_probabilities in (log_p, log_q))
    return torch.stack([_compute_kl(log_p, log_q), teacher.max(-1).indices == student.max(-1).indices, *losses])


def _score_batch(teacher: BatchLogits, student: BatchLogits, tokens: Tensor, mask: Tensor) -> Tensor:
    """Apply `_compute_token_metrics` to the positions in `mask`, in row-major order."""
    next_tokens = tokens.roll(-1, 1)
    chunk_length = SCORING_CHUNK_LENGTHS[tokens.device.type]
    metrics = []
    for positions in mask.nonzero().split(LOGITS_CHUNK_LENGTH):
        index = positions[:, 0], positions[:, 1]
        teacher_logits = teacher[index]
        student_logits = student[index]
        if teacher_logits.shape != student_logits.shape:
            raise InputError("The teacher's vocabulary is not the checkpoint's. Give the checkpoint's own source.")
        if teacher_logits.isnan().any():
            raise InputError("The source itself gives NaN on this text. Check that the source runs.")
        chunks = (tensor.split(chunk_length) for tensor in (teacher_logits, student_logits, next_tokens[index]))
        metrics += [_compute_token_metrics(*chunk) for chunk in zip(*chunks, strict=True)]
    return torch.cat(metrics, 1)


def group_by_domain(domains: Sequence[str]) -> dict[str, list[int]]:
    """Map each distinct value of `domains` to its indices, in order of first appearance."""
    indices: dict[str, list[int]] = {}
    for index, domain in enumerate(domains):
        indices.setdefault(domain, []).append(index)
    return indices


@torch.inference_mode()
def compute_kl_metrics(
    logits: Iterable[tuple[BatchLogits, BatchLogits]],
    text: Tokens,
    device: torch.device,
    report_progress: Callable[[float], None],
) -> ExactEvaluation:
    """Score the positions in `text.masks`.

    Args:
        logits: The teacher's and the student's logits for each batch that `iterate_batches` makes of `text`.
        text: The evaluation text.
        device: The device of the logits.
        report_progress: Called with each completed fraction of the work.

    Raises:
        CheckError: The student's logits are not finite.
        InputError: The teacher gives NaN, or has another vocabulary.
    """
    sequences = text.sequences
    pairs = iter(logits)
    batch_metrics = []
    for tokens, mask in iterate_batches(sequences, device, text.masks):
        # No variable holds the pair, so one batch's logits are freed before the next one's are computed.
        batch_metrics.append(_score_batch(*next(pairs), tokens, mask).double().cpu().numpy())
        report_progress(len(mask) / len(sequences))
    if next(pairs, None) is not None:
        raise ValueError("logits has more batches than text.")
    token_kl, agreement, teacher_loss, student_loss = np.concatenate(batch_metrics, 1)
    if not np.isfinite(token_kl).all():
        raise CheckError("The served model's logits are not finite, so it has no KL.")

    lengths = np.array([int(mask.sum()) for mask in text.masks])
    sums = np.add.reduceat(token_kl, lengths.cumsum() - lengths)
    has_label = np.isfinite(teacher_loss + student_loss)
    scores_last_token = np.array([bool(mask[-1]) for mask in text.masks])
    has_label[lengths.cumsum()[scores_last_token] - 1] = False  # a sequence's last token has no successor
    teacher_perplexity, student_perplexity = (
        np.exp(loss[has_label].sum() / max(has_label.sum(), 1)) for loss in (teacher_loss, student_loss)
    )
    domains = [
        DomainKl(
            domain=domain,
            tokens=int(lengths[indices].sum()),
            sequences=len(indices),
            context_length=max(len(sequences[index]) for index in indices),
            **compute_ratio_interval(sums[indices], lengths[indices]).to_fields("kl_mean", "kl"),
        )
        for domain, indices in group_by_domain(text.domains).items()
    ]
    return ExactEvaluation(
        **compute_ratio_interval(sums, lengths).to_fields("kl_mean", "kl"),
        kl_median=float(np.median(token_kl)),
        kl_p99=float(np.quantile(token_kl, 0.99)),
        kl_max=float(token_kl.max()),
        perplexity=float(student_perplexity),
        perplexity_ratio=float(student_perplexity / teacher_perplexity),
        top_agreement=float(agreement.mean()),
        tokens=int(lengths.sum()),
        sequences=len(lengths),
        distinct_sequences=len({sequence.numpy().tobytes() for sequence in sequences}),
        context_length=text.context_length,
        domains=domains,
        sequence_domains=text.domains,
        sequence_kl=sums.tolist(),
        sequence_tokens=lengths.tolist(),
    )
