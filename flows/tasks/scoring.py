"""Score an engine's responses with each task's own filters and metrics, and compare two checkpoints."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from tessera.errors import CheckError
from tessera.flows.tasks.harness import use_harness
from tessera.flows.tasks.suite import EngineRequest, Task, TaskGroup, TaskSuite, list_tasks
from tessera.gates.results import TaskEvaluation, TaskGeneration, TaskScore
from tessera.gates.tasks import GenerationOutcome, PairedMetric, compare_generations, compare_scores
from tessera.serving.task_requests import GenerationRequest

type Responses = Sequence[Sequence[Any]]  # for each request: a `ContinuationScore`, or the generated token ids


class MetricKey(NamedTuple):
    metric: str
    filter: str


@dataclass(frozen=True)
class TaskOutcome:
    """One checkpoint's results on one task. `items` has each metric's input for each document, by its index."""

    items: dict[MetricKey, dict[int, Any]]
    generations: list[GenerationOutcome]


def _decode_generation(request: GenerationRequest, token_ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    text = str(tokenizer.decode([i for i in token_ids if i not in request.stop_token_ids], skip_special_tokens=True))
    for stop_string in request.stop_strings:
        text = text.partition(stop_string)[0]
    return text


def _compute_metric_items(definition: Any) -> dict[MetricKey, dict[int, Any]]:
    """Apply the filters and metrics of lm-eval's task `definition`, whose instances have their responses."""
    definition.apply_filters()
    instances_by_document: dict[int, list[Any]] = {}
    for instance in sorted(definition.instances, key=lambda instance: (instance.doc_id, instance.idx)):
        instances_by_document.setdefault(instance.doc_id, []).append(instance)
    items: dict[MetricKey, dict[int, Any]] = {}
    for filter_name in definition.instances[0].filtered_resps:
        for index, instances in instances_by_document.items():
            responses = [instance.filtered_resps[filter_name] for instance in instances]
            for metric, item in definition.process_results(instances[0].doc, responses).items():
                items.setdefault(MetricKey(metric, filter_name), {})[index] = item
    return items


def _score_task(task: Task, responses: Iterator[Any], tokenizer: PreTrainedTokenizerBase) -> TaskOutcome:
    generations = []

    def convert_responses(request_type: str, requests: Sequence[EngineRequest]) -> object:
        own_responses = [next(responses) for _ in requests]
        if request_type == "loglikelihood_rolling":
            return sum(log_likelihood for log_likelihood, _ in own_responses)
        (request,), (response,) = requests, own_responses
        if not isinstance(request, GenerationRequest):
            return tuple(response)
        generations.append(GenerationOutcome(len(response), request.has_stopped(response, tokenizer)))
        return _decode_generation(request, response, tokenizer)

    for instance, requests in zip(task.definition.instances, task.requests, strict=True):
        instance.resps = [convert_responses(instance.request_type, requests)] * instance.repeats
    return TaskOutcome(_compute_metric_items(task.definition), generations)


def score_responses(suite: TaskSuite, responses: Responses) -> dict[Task, TaskOutcome]:
    """Score one checkpoint's `responses` to `suite.requests`. Raise InputError if a task's own code fails."""
    remaining = iter(responses)
    outcomes = {}
    for task in suite.tasks:
        with use_harness(f"score the task {task.name}"):
            outcomes[task] = _score_task(task, remaining, suite.tokenizer)
    return outcomes


class _TaskComparison:
    """Collects the rows of a `TaskEvaluation`. `source` and `served` are results of `score_responses`."""

    def __init__(self, source: dict[Task, TaskOutcome], served: dict[Task, TaskOutcome]) -> None:
        from lm_eval.api.metrics import mean

        self.scores: list[TaskScore] = []
        self.generations: list[TaskGeneration] = []
        self._source = source
        self._served = served
        self._metrics: dict[Task, dict[MetricKey, PairedMetric]] = {task: {} for task in source}
        for task, outcome in source.items():
            for key, items in outcome.items.items():
                aggregate = task.definition.aggregation().get(key.metric, mean)
                if not (served_items := served[task].items.get(key)):
                    raise CheckError(f"The served model's responses to {task.name} give no {key.metric}.")
                self._metrics[task][key] = PairedMetric(items, served_items, aggregate, aggregate is mean)

    def _list_metric_keys(self, node: Task | TaskGroup) -> dict[MetricKey, bool]:
        """Map each metric that `node` reports to whether its tasks are weighted by their size."""
        keys = [key for task in list_tasks(node) for key in self._metrics[task]]
        if isinstance(node, Task):
            return dict.fromkeys(keys, True)
        return {
            key: aggregation.weight_by_size
            for aggregation in node.aggregations
            for key in keys
            if key.metric == aggregation.metric and key.filter in (aggregation.filter_list or [key.filter])
        }

    def _add_rows(self, node: Task | TaskGroup, labels: dict[str, Any]) -> None:
        tasks = list_tasks(node)
        for key, weight_by_size in self._list_metric_keys(node).items():
            scored_tasks = [task for task in tasks if key in self._metrics[task]]
            statistics = compare_scores([self._metrics[task][key] for task in scored_tasks], weight_by_size)
            if not math.isfinite(statistics["source_score"]):  # such as a subset that --task-limit leaves empty
                continue
            if not math.isfinite(statistics["score"]):
                raise CheckError(f"The served model's {key.metric} on {node.name} is not finite.")
            higher_is_better = scored_tasks[0].definition.higher_is_better().get(key.metric) is not False
            self.scores.append(TaskScore(**labels, **key._asdict(), higher_is_better=higher_is_better, **statistics))
        source, served = (
            [generation for task in tasks for generation in outcomes[task].generations]
            for outcomes in (self._source, self._served)
        )
        if source:
            self.generations.append(TaskGeneration(**labels, **compare_generations(source, served)))

    def add_node(self, node: Task | TaskGroup, selected_by: str, is_subtask: bool = False) -> None:
        """Add the rows of `node` and of its members. The members of a group that has a score are subtasks."""
        has_rows = isinstance(node, Task) or bool(self._list_metric_keys(node))
        if has_rows:
            self._add_rows(node, {"task": node.name, "selected_by": selected_by, "is_subtask": is_subtask})
        for member in node.members if isinstance(node, TaskGroup) else ():
            self.add_node(member, selected_by, is_subtask or has_rows)


def compare_outcomes(
    suite: TaskSuite, source: dict[Task, TaskOutcome], served: dict[Task, TaskOutcome]
) -> TaskEvaluation:
    """Compare the results of `score_responses` on `suite` for the `source` and for the `served` checkpoint.

    Raises:
        CheckError: The served checkpoint lacks a finite score that the source has.
        InputError: A task's aggregation fails.
    """
    with use_harness("aggregate the scores"):
        comparison = _TaskComparison(source, served)
        for name, node in suite.selection.items():
            comparison.add_node(node, name)
    return TaskEvaluation(scores=comparison.scores, generations=comparison.generations)
