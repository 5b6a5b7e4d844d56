"""The results of an evaluation. Field names are JSON keys in receipts and reports, so they must not be renamed."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable value that is stored as a JSON object."""

    model_config = ConfigDict(frozen=True, defer_build=True, validate_by_name=True)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the fields that were set. An optional field that was never set has no key."""
        return self.model_dump(exclude_unset=True, by_alias=True)


class MeanKl(Record):
    """Mean KL per token in nats, with its 95% confidence interval. Both bounds are None if it is unbounded."""

    kl_mean: float
    kl_low: float | None
    kl_high: float | None


class DomainKl(MeanKl):
    """The KL on one domain of the default text, or on one of the user's files."""

    domain: str
    tokens: int
    sequences: int
    context_length: int


class DecodeKl(Record):
    """The mean KL in teacher-forced decoding, and in prefill on the same positions."""

    kl_mean: float
    prefill_kl_mean: float
    tokens: int


class ExactEvaluation(MeanKl):
    """Metrics from the teacher's and the student's logits over the whole vocabulary.

    The `sequence_*` lists have one entry for each sequence, so that two evaluations can be paired.
    """

    kl_median: float
    kl_p99: float
    kl_max: float
    perplexity: float
    perplexity_ratio: float
    top_agreement: float
    tokens: int
    sequences: int
    distinct_sequences: int
    context_length: int
    domains: list[DomainKl]
    sequence_domains: list[str]
    sequence_kl: list[float]  # summed over the sequence's scored positions
    sequence_tokens: list[int]
    decode: DecodeKl | None = None

    def summarize(self) -> dict[str, Any]:
        """Serialize for a report, without the per-sequence lists."""
        return {name: value for name, value in self.to_dict().items() if not name.startswith("sequence_")}


class KlBounds(Record):
    """Lower and upper bounds on the mean KL over `tokens` positions."""

    tokens: int
    kl_lower: float
    kl_upper: float


class DomainKlBounds(KlBounds):
    """The bounds on one domain of the default text, or on one of the user's files."""

    domain: str


class BoundedEvaluation(KlBounds):
    """Bounds from a server that returns only its `top_k` log-probabilities."""

    top_k: int
    floor: float
    context_length: int
    domains: list[DomainKlBounds]


type EvaluationResult = ExactEvaluation | BoundedEvaluation


class TaskResult(Record):
    """A row of results for a task, or for a group of tasks.

    Attributes:
        selected_by: The task, group or tag that the user named.
        is_subtask: Whether it is a member of a group that has its own score.
    """

    task: str
    selected_by: str
    is_subtask: bool


class TaskScore(TaskResult):
    """One metric. `difference` is `score` minus `source_score`, and every interval has 95% confidence.

    `flip_rate` is the share of documents that went from right to wrong or the reverse. It is None unless each
    document scores 0 or 1.
    """

    metric: str
    filter: str
    higher_is_better: bool
    documents: int
    source_score: float
    score: float
    difference: float
    difference_low: float | None
    difference_high: float | None
    flip_rate: float | None
    flip_rate_low: float | None
    flip_rate_high: float | None

    @property
    def metric_label(self) -> str:
        return self.metric if self.filter == "none" else f"{self.metric},{self.filter}"


class TaskGeneration(TaskResult):
    """Generated lengths in tokens, and the share of generations that reached the task's limit without stopping."""

    generations: int
    source_mean_length: float
    mean_length: float
    length_ratio: float
    length_ratio_low: float | None
    length_ratio_high: float | None
    source_unstopped_rate: float
    unstopped_rate: float
    unstopped_rate_low: float
    unstopped_rate_high: float


class TaskEvaluation(Record):
    """A served checkpoint's task results, paired with its source's."""

    scores: list[TaskScore]
    generations: list[TaskGeneration]
