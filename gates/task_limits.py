"""A policy's limits on task results. Each is judged on its 95% confidence interval."""

from collections.abc import Iterator
from typing import NamedTuple

from tessera.gates.intervals import MIN_VERDICT_SEQUENCES
from tessera.gates.policy import Policy
from tessera.gates.results import TaskEvaluation, TaskGeneration, TaskScore


class TaskViolation(NamedTuple):
    """`is_certain` is True if the whole interval violates the limit, and False if only a part does."""

    is_certain: bool
    reason: str


class _LimitedValue(NamedTuple):
    """A measurement, and the policy's `setting` that limits it to `limit`."""

    setting: str
    limit: float
    label: str
    value: float
    low: float | None
    high: float | None
    sample_count: int


def _iterate_score_limits(row: TaskScore, policy: Policy) -> Iterator[_LimitedValue]:
    ceiling = policy.task_drop_ceiling
    if (limit := ceiling.get(row.metric) if isinstance(ceiling, dict) else ceiling) is not None:
        sign = -1 if row.higher_is_better else 1
        bounds = [sign * bound for bound in (row.difference_low, row.difference_high) if bound is not None]
        setting = f"task_drop_ceiling.{row.metric}" if isinstance(ceiling, dict) else "task_drop_ceiling"
        low = min(bounds, default=None)
        high = max(bounds, default=None)
        label = f"the drop in {row.metric_label} on {row.task}"
        yield _LimitedValue(setting, limit, label, sign * row.difference + 0.0, low, high, row.documents)
    if policy.flip_rate_ceiling is not None and row.flip_rate is not None:
        label = f"the flip rate of {row.metric_label} on {row.task}"
        interval = row.flip_rate, row.flip_rate_low, row.flip_rate_high
        yield _LimitedValue("flip_rate_ceiling", policy.flip_rate_ceiling, label, *interval, row.documents)


def _iterate_generation_limits(row: TaskGeneration, policy: Policy) -> Iterator[_LimitedValue]:
    ratio = f"the length ratio on {row.task}", row.length_ratio, row.length_ratio_low, row.length_ratio_high
    rate = f"the unstopped rate on {row.task}", row.unstopped_rate, row.unstopped_rate_low, row.unstopped_rate_high
    measurements = {"length_ratio_ceiling": ratio, "length_ratio_floor": ratio, "unstopped_rate_ceiling": rate}
    for setting, measurement in measurements.items():
        if (limit := getattr(policy, setting)) is not None:
            yield _LimitedValue(setting, limit, *measurement, row.generations)


def _list_limited_values(tasks: TaskEvaluation, policy: Policy) -> list[_LimitedValue]:
    def is_limited(row: TaskScore | TaskGeneration) -> bool:
        return row.selected_by in (policy.tasks or ()) and not row.is_subtask

    scores = [value for row in tasks.scores if is_limited(row) for value in _iterate_score_limits(row, policy)]
    generations = (row for row in tasks.generations if is_limited(row))
    return scores + [value for row in generations for value in _iterate_generation_limits(row, policy)]


def find_unmeasured_limits(tasks: TaskEvaluation | None, policy: Policy) -> list[str]:
    """Return the task limits of `policy` that apply to no result in `tasks`, by their names in a policy file."""
    measured = {value.setting for value in _list_limited_values(tasks, policy)} if tasks else set()
    return [setting for setting in policy.task_limit_names if setting not in measured]


def find_task_violations(tasks: TaskEvaluation | None, policy: Policy) -> Iterator[TaskViolation]:
    """Describe each task limit of `policy` that `tasks` violates, or does not show to hold."""
    for setting in find_unmeasured_limits(tasks, policy):
        yield TaskViolation(False, f"the policy sets {setting}, and no task measured that")
    for setting, limit, label, value, low, high, sample_count in _list_limited_values(tasks, policy) if tasks else ():
        if low is None or high is None or sample_count < MIN_VERDICT_SEQUENCES:
            yield TaskViolation(False, f"{label} needs {MIN_VERDICT_SEQUENCES} documents, and has {sample_count}")
            continue
        description = f"{label} is {value:.4g} (95%: {low:.4g} to {high:.4g}) over {sample_count:,} documents"
        is_floor = setting.endswith("floor")
        if high < limit if is_floor else low > limit:
            yield TaskViolation(
                True, f"{description}, {'below the floor' if is_floor else 'above the ceiling'} of {limit:g}"
            )
        elif low < limit if is_floor else high > limit:
            yield TaskViolation(
                False, f"{description}; a pass needs all of that {'above' if is_floor else 'below'} {limit:g}"
            )
