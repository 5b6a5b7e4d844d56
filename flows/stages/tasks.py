"""The stages that run benchmark tasks on the source and on a checkpoint, and compare the two."""

import json
import math
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.contracts.runtime import Target
from tessera.contracts.scope import ServingScope
from tessera.errors import CheckError, InputError
from tessera.flows.cache.run import Annotations, Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.stages.serving import ServedCheckpoint
from tessera.flows.tasks.scoring import TaskOutcome, compare_outcomes, score_responses
from tessera.flows.tasks.suite import Task, TaskSuite, get_harness_version
from tessera.flows.type_aliases import JsonObject, Report
from tessera.gates.policy import Policy
from tessera.gates.results import Record, TaskEvaluation
from tessera.gates.task_limits import find_unmeasured_limits
from tessera.models.sampling.sampler import KV_CACHE_BYTES, compute_kv_bytes_per_token
from tessera.serving.identity import select_vllm_dtype
from tessera.serving.task_requests import GenerationRequest, ScoringRequest

RESPONSES_FILENAME = "responses.json"  # in the cache and not in the receipt, since generated text may be private
MAX_CONCURRENCY = 64
SCORING_CHUNK_SIZE = 128  # requests in one call, between which progress is reported
GENERATION_CHUNK_BATCHES = 2


class ResponsesOutput(Record):
    requests: int


@dataclass(frozen=True)
class CollectResponses(Stage[ResponsesOutput]):
    """Store an engine's response to each request of a suite."""

    kind = "responses"
    output_type = ResponsesOutput

    served: ServedCheckpoint
    suite: TaskSuite

    def describe_inputs(self) -> JsonObject:
        digests = {"checkpoint": self.served.checkpoint.digest, "requests": self.suite.cache_identity}
        return digests | self.served.scope.to_dict()

    def execute(self, workspace: Workspace) -> ResponsesOutput:
        engine = self.served.engine
        requests = self.suite.requests
        responses: list[Any] = [None] * len(requests)
        scoring = {index: item for index, item in enumerate(requests) if isinstance(item, ScoringRequest)}
        generation = {index: item for index, item in enumerate(requests) if isinstance(item, GenerationRequest)}

        def store_responses(indices: tuple[int, ...], results: list[Any]) -> None:
            for index, result in zip(indices, results, strict=True):
                responses[index] = result
            workspace.report_progress(len(indices) / len(requests))

        # Sorting by length minimizes padding, and an engine that lacks the memory fails on the first chunk.
        for indices in batched(sorted(scoring, key=lambda index: -len(scoring[index].tokens)), SCORING_CHUNK_SIZE):
            scores = engine.score_continuations([scoring[index] for index in indices])
            if any(math.isnan(score.log_likelihood) for score in scores):
                raise CheckError(f"The logits of the {self.served.arm} are not finite, so it has no task score.")
            store_responses(indices, scores)
        order = sorted(
            generation, key=lambda index: (generation[index].max_token_count, -len(generation[index].prompt))
        )
        for indices in batched(order, GENERATION_CHUNK_BATCHES * self.served.concurrency):
            store_responses(indices, engine.generate_until([generation[i] for i in indices], self.suite.tokenizer))
        (workspace.directory / RESPONSES_FILENAME).write_text(json.dumps(responses))
        return ResponsesOutput(requests=len(requests))


def _load_outcomes(suite: TaskSuite, responses: StageResult[ResponsesOutput]) -> dict[Task, TaskOutcome]:
    return score_responses(suite, json.loads((responses.directory / RESPONSES_FILENAME).read_text()))


class TaskRunner:
    """Runs a suite on the source when it is constructed, and then on each checkpoint in the same runtime.

    Args:
        run: The current run.
        suite: The tasks.
        model: The source model.
        model_name: Its name in the evidence.
        target: The engine and its settings.
        scope: The identity of that runtime.
    """

    def __init__(
        self, run: Run, suite: TaskSuite, model: ModelContext, model_name: str, target: Target, scope: ServingScope
    ) -> None:
        self.suite = suite
        self.model = model
        self.scope = scope
        self._run = run
        self._model_name = model_name
        self._target = target
        if suite.truncated_count:
            run.progress.warn(f"{suite.truncated_count:,} task prompts lost their start, to fit the model's context.")
        self.source_responses = self._collect_responses(
            "source", ExternalCheckpoint(model.source.directory, model_name)
        )
        self.source_outcomes = _load_outcomes(suite, self.source_responses)

    @property
    def cache_identity(self) -> object:
        return [self.model, self.source_responses]

    def _collect_responses(self, arm: str, checkpoint: AnyCheckpoint) -> StageResult[ResponsesOutput]:
        max_length = self.suite.max_sequence_length
        device_type = self._target.device
        dtype = getattr(torch, select_vllm_dtype(device_type, self.model.source.config))
        token_bytes = compute_kv_bytes_per_token(self.model.config, dtype)
        concurrency = min(max(KV_CACHE_BYTES[device_type] // (token_bytes * max_length), 1), MAX_CONCURRENCY)
        label = f"{arm} on tasks"
        with ServedCheckpoint(self._run, arm, checkpoint, self._target, self.scope, max_length, concurrency) as served:
            return self._run.run_stage(CollectResponses(served, self.suite), f"run {label}")

    def validate_policy(self, policy: Policy) -> None:
        """Raise InputError if a task limit of `policy` applies to no result of these tasks."""
        if not policy.task_limit_names:
            return
        evaluation = compare_outcomes(self.suite, self.source_outcomes, self.source_outcomes)
        if unmeasured := find_unmeasured_limits(evaluation, policy):
            metrics = ", ".join(dict.fromkeys(row.metric for row in evaluation.scores))
            raise InputError(
                f"The policy {policy.name} sets {unmeasured[0]}, which none of its tasks measures. The metrics are "
                f"{metrics}. Flips need a metric of 0 or 1 for each document, and lengths a task that generates."
            )

    def evaluate_checkpoint(self, arm: str, checkpoint: AnyCheckpoint) -> StageResult[TaskEvaluation]:
        """Run the tasks on `checkpoint`, and compare it with the source. `arm` is its name in logs."""
        responses = self._collect_responses(arm, checkpoint)
        stage = CompareTasks(self, checkpoint.digest, responses)
        annotations = Annotations({"model": self._model_name})
        return self._run.run_stage(stage, f"score {arm} on tasks", [responses, self.source_responses], annotations)


@dataclass(frozen=True)
class CompareTasks(Stage[TaskEvaluation]):
    """Score a checkpoint's responses, and pair each document's result with the source's."""

    kind = "tasks"
    output_type = TaskEvaluation

    runner: TaskRunner
    checkpoint_digest: str
    responses: StageResult[ResponsesOutput]

    @property
    def is_reusable(self) -> bool:
        return False  # a task's expected answers and metric functions can change without changing its requests

    def describe_inputs(self) -> JsonObject:
        runner = self.runner
        return runner.scope.to_dict() | {
            "checkpoint": self.checkpoint_digest,
            "teacher": runner.model.source.digest,
            "tasks": list(runner.suite.selection),
            "requests": runner.suite.cache_identity,
            "lm_eval": get_harness_version(),
        }

    def execute(self, workspace: Workspace) -> TaskEvaluation:
        suite = self.runner.suite
        return compare_outcomes(suite, self.runner.source_outcomes, _load_outcomes(suite, self.responses))


def describe_tasks(tasks: StageResult[TaskEvaluation] | None) -> Report:
    """Return the `tasks` key of a report, or nothing if no task was run."""
    return {"tasks": tasks.output.to_dict() | {"receipt": tasks.receipt.id}} if tasks else {}
