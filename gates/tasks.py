"""Paired statistics of a checkpoint and its source on a benchmark task. Documents are the samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from tessera.gates.intervals import MIN_INTERVAL_SEQUENCES, compute_alpha_spending, compute_ratio_interval

TAIL_PROBABILITY = compute_alpha_spending(1)
JACKKNIFE_BLOCK_COUNT = 20  # each block costs two aggregations, which take seconds for a metric such as BLEU


@dataclass(frozen=True)
class PairedMetric:
    """One metric of one task, for the source and for the served checkpoint.

    Attributes:
        source_items: The metric's input for each document, by the document's index.
        served_items: The same for the served checkpoint.
        aggregate: Maps a list of items to the score.
        is_mean: Whether `aggregate` is the arithmetic mean.
    """

    source_items: Mapping[int, Any]
    served_items: Mapping[int, Any]
    aggregate: Callable[[list[Any]], float]
    is_mean: bool

    @property
    def document_count(self) -> int:
        return len(self.source_items)

    @cached_property
    def scores(self) -> tuple[float, float]:
        """The source's score and the served checkpoint's."""
        return self._compute_scores(lambda _: True)

    def _compute_scores(self, is_included: Callable[[int], bool]) -> tuple[float, float]:
        source, served = (
            float(self.aggregate([item for index, item in items.items() if is_included(index)]))
            for items in (self.source_items, self.served_items)
        )
        return source, served

    @cached_property
    def values(self) -> np.ndarray | None:
        """float64 [2, document_count] if the score is a mean over the same documents on both sides, or else None."""
        if not self.is_mean or self.source_items.keys() != self.served_items.keys():
            return None
        return np.array([list(self.source_items.values()), list(self.served_items.values())], float)

    @cached_property
    def block_count(self) -> int:
        """The number of independent samples that `variance` is estimated from."""
        return self.document_count if self.values is not None else min(self.document_count, JACKKNIFE_BLOCK_COUNT)

    @cached_property
    def variance(self) -> float:
        """The sampling variance of the difference of `scores`: exact for a mean, or else from a block jackknife."""
        if self.block_count < 2:
            return math.inf
        if self.values is not None:
            return float(np.diff(self.values, axis=0).var(ddof=1) / self.document_count)
        indices = list(self.source_items)
        blocks = [set(indices[start :: self.block_count]) for start in range(self.block_count)]
        scores = [self._compute_scores(lambda index, block=block: index not in block) for block in blocks]  # type: ignore[misc]
        return float((self.block_count - 1) * np.diff(scores).var())


class GenerationOutcome(NamedTuple):
    """`length` is in tokens, and includes the stop token or stop string."""

    length: int
    has_stopped: bool


def _describe_rate(name: str, event_count: int, trial_count: int) -> dict[str, float]:
    """Return the keys `name`, `{name}_low` and `{name}_high`, with the Clopper-Pearson interval."""
    other_count = trial_count - event_count
    return {
        name: event_count / trial_count,
        f"{name}_low": float(betaincinv(event_count, other_count + 1, TAIL_PROBABILITY)) if event_count else 0.0,
        f"{name}_high": float(betaincinv(event_count + 1, other_count, 1 - TAIL_PROBABILITY)) if other_count else 1.0,
    }


def compare_scores(metrics: Sequence[PairedMetric], weight_by_size: bool = True) -> dict[str, Any]:
    """Return the statistics of a `TaskScore`, for one task or for the mean over the tasks of a group.

    Args:
        metrics: The same metric on each task.
        weight_by_size: Whether a task's weight is its document count. Otherwise all have the same weight.
    """
    document_counts = np.array([metric.document_count for metric in metrics])
    document_count = int(document_counts.sum())
    weights = document_counts / document_count if weight_by_size else np.full(len(metrics), 1 / len(metrics))
    source_score, score = map(float, weights @ [metric.scores for metric in metrics])
    variance = weights**2 @ [metric.variance for metric in metrics]
    flip_fields: Mapping[str, float | None] = dict.fromkeys(("flip_rate", "flip_rate_low", "flip_rate_high"))
    if len(arrays := [metric.values for metric in metrics if metric.values is not None]) == len(metrics):
        values = np.concatenate(arrays, 1)
        if values.min() >= 0 and values.max() <= 1:
            # One imaginary flip in each direction (Bonett and Price), or no observed flip would give no uncertainty.
            variance += 2 * (weights / document_counts).max() ** 2
        if np.isin(values, (0, 1)).all():
            flip_fields = _describe_rate("flip_rate", int(np.count_nonzero(values[0] != values[1])), document_count)

    degrees_of_freedom = sum(metric.block_count - 1 for metric in metrics)
    radius = float(stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY)) * math.sqrt(variance)
    is_bounded = document_count >= MIN_INTERVAL_SEQUENCES and math.isfinite(radius)
    difference = score - source_score
    return {
        "documents": document_count,
        "source_score": source_score,
        "score": score,
        "difference": difference,
        "difference_low": difference - radius if is_bounded else None,
        "difference_high": difference + radius if is_bounded else None,
        **flip_fields,
    }


def compare_generations(source: Sequence[GenerationOutcome], served: Sequence[GenerationOutcome]) -> dict[str, Any]:
    """Return the statistics of a `TaskGeneration`. `source` and `served` are paired by prompt."""
    source_lengths, source_stops = np.array(source).T
    lengths, stops = np.array(served).T
    return {
        "generations": len(served),
        "source_mean_length": float(source_lengths.mean()),
        "mean_length": float(lengths.mean()),
        **compute_ratio_interval(lengths, source_lengths).to_fields("length_ratio", "length_ratio"),
        "source_unstopped_rate": float(np.mean(source_stops == 0)),
        **_describe_rate("unstopped_rate", int(np.sum(stops == 0)), len(served)),
    }
