"""The stages that run a checkpoint in an engine: serve, census and evaluate."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.census import RouteCounts, find_census_errors, find_memory_errors
from tessera.contracts.runtime import Target, load_runtime_contract
from tessera.contracts.scope import ServingScope
from tessera.errors import CheckError
from tessera.flows.cache.run import Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.stages.admission import AdmittedCheckpoint
from tessera.flows.stages.decode_check import DecodeCheck
from tessera.flows.stages.reference import Teacher
from tessera.flows.stages.text import load_token_batches, load_tokens
from tessera.flows.type_aliases import JsonObject, ProgressCallback
from tessera.format.digests import digest_json
from tessera.format.inventory import group_by_launch
from tessera.format.plans import Assignment
from tessera.gates.divergence import compute_kl_metrics
from tessera.gates.results import ExactEvaluation, Record
from tessera.serving.engine import Engine, start_engine


def validate_loaded_checkpoint(checkpoint: AnyCheckpoint, loaded_digest: str) -> None:
    """Raise CheckError if `checkpoint` changed before an engine loaded it and reported `loaded_digest`."""
    if checkpoint.is_modified if isinstance(checkpoint, ExternalCheckpoint) else loaded_digest != checkpoint.digest:
        raise CheckError(f"{checkpoint.directory} changed during the run. Run the command again.")


class ServedCheckpoint:
    """A checkpoint in an engine that starts on first use, so that cached stages start none. Use it in a `with` block.

    Args:
        run: Receives the engine's log, and can cancel the wait for it.
        arm: The checkpoint's name in logs and messages.
        checkpoint: One of Tessera's that has been admitted, or an external one.
        target: The engine and its settings.
        scope: The identity of that runtime.
        max_length: The number of tokens in the longest sequence that the engine must support.
        concurrency: The number of such sequences that it may decode at once.
    """

    def __init__(
        self,
        run: Run,
        arm: str,
        checkpoint: AnyCheckpoint,
        target: Target,
        scope: ServingScope,
        max_length: int,
        concurrency: int = 1,
    ) -> None:
        self.arm = arm
        self.checkpoint = checkpoint
        self.concurrency = concurrency
        self.target = target
        self.scope = scope
        self._run = run
        self._max_length = max_length
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        vars(self).pop("engine", None)  # frees the weights, although Prefect may keep a reference to this object
        self._exit_stack.__exit__(*exception)

    @property
    def cache_identity(self) -> object:
        return [self.checkpoint, self.target, self.scope]

    @cached_property
    def engine(self) -> Engine:
        log_path = self._run.ledger.home / "logs" / f"{self._run.id}.{self.arm}.log"
        checkpoint = self.checkpoint
        poll_callback = self._run.progress.raise_if_cancelled
        engine = self._exit_stack.enter_context(
            start_engine(checkpoint.directory, self.target, self._max_length, log_path, poll_callback, self.concurrency)
        )
        validate_loaded_checkpoint(checkpoint, engine.digest)
        return engine


def get_max_sequence_length(teacher: Teacher) -> int:
    """Return the length of the longest sequence in the text of `teacher`, or of its sample generation."""
    generation = teacher.states.output.generation
    generation_length = len(generation.prompt) + len(generation.source) if generation else 0
    return max(2, generation_length, load_tokens(teacher.text).context_length)


def measure_served_kl(
    engine: Engine, teacher: Teacher, report_progress: ProgressCallback
) -> tuple[ExactEvaluation, dict[str, list[RouteCounts]]]:
    """Return the KL of `engine` from `teacher` in prefill and in decoding, and each rank's route counts by phase."""
    device = teacher.model.device
    tokens = load_tokens(teacher.text)
    engine.collect_route_counts()
    decode_check = DecodeCheck(engine, tokens, device)
    student_logits = map(engine.compute_logits, load_token_batches(teacher.text, device))
    pairs = map(decode_check.compare_batch, teacher.iterate_logits(), student_logits)
    evaluation = compute_kl_metrics(pairs, tokens, device, report_progress)
    if decode_kl := decode_check.summarize_kl():
        evaluation = evaluation.model_copy(update={"decode": decode_kl})
    return evaluation, {"the evaluation's prefill": engine.collect_route_counts(), **decode_check.routes}


def _list_declared_modules(checkpoint: Checkpoint) -> Assignment:
    """Return the rung of each module that must run, by the name under which the engine counts its routes."""
    manifest = checkpoint.manifest
    return {name: manifest.rungs[experts[0][0]] for name, experts in group_by_launch(manifest.matrices).items()}


def _find_route_errors(
    checkpoint: Checkpoint, target: Target, phases_by_rank: Iterable[dict[str, RouteCounts]]
) -> list[str]:
    declared = _list_declared_modules(checkpoint)
    return [
        f"{error} on rank {rank}" if target.ranks > 1 else error
        for rank, phases in enumerate(phases_by_rank)
        for error in find_census_errors(declared, phases, target)
    ]


def _raise_census_errors(arm: str, errors: Sequence[str]) -> None:
    if errors:
        suffix = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise CheckError(f"The census of the {arm} failed: {errors[0]}{suffix}.")


class RankTelemetry(Record):
    """One rank's route counts by phase and module, and its held and priced bytes by module."""

    routes: dict[str, Any]
    memory: dict[str, Any]


class ServingOutput(Record):
    """`generation` has the sample prompt, and the source's and the student's continuation, as text."""

    ranks: list[RankTelemetry]
    generation: dict[str, str] | None


@dataclass(frozen=True)
class Serve(Stage[ServingOutput]):
    """Record each rank's memory, its routes in one prefill and one decoding step, and a short generation."""

    kind = "serve"
    output_type = ServingOutput

    served: ServedCheckpoint
    teacher: Teacher
    tokenizer: PreTrainedTokenizerBase | None

    def describe_inputs(self) -> JsonObject:
        checkpoint = {"checkpoint": self.served.checkpoint.digest}
        return checkpoint | self.teacher.describe_inputs() | self.served.scope.to_dict()

    def execute(self, workspace: Workspace) -> ServingOutput:
        engine = self.served.engine
        sequence = max(load_tokens(self.teacher.text).sequences, key=len)
        tokens = sequence.repeat(2 if len(sequence) == 1 else 1)[None].to(self.teacher.model.device)
        engine.collect_route_counts()
        _, prefill_routes = engine.decode_teacher_forced(tokens, tokens.shape[1] - 1)
        telemetry = zip(prefill_routes, engine.collect_route_counts(), engine.get_memory_usage(), strict=True)
        ranks = [
            RankTelemetry(routes={"prefill": prefill, "decode": decode}, memory=dict(memory))
            for prefill, decode, memory in telemetry
        ]
        generation = self.teacher.states.output.generation
        tokenizer = self.tokenizer
        if generation is None or tokenizer is None:
            return ServingOutput(ranks=ranks, generation=None)
        student = engine.generate_greedy(generation.prompt, len(generation.source))
        token_ids = {"prompt": generation.prompt, "source": generation.source, "student": student}
        texts = {name: str(tokenizer.decode(ids)) for name, ids in token_ids.items()}
        return ServingOutput(ranks=ranks, generation=texts)


class CensusOutput(Record):
    """`native` says, for each route that ran, whether it is its family's native multiply."""

    errors: list[str] = Field(validation_alias="faults", serialization_alias="faults")
    modules: int
    native: dict[str, bool]


@dataclass(frozen=True)
class TakeCensus(Stage[CensusOutput]):
    """Compare the routes that ran and the memory that was held with the contract and the price."""

    kind = "census"
    output_type = CensusOutput

    checkpoint: Checkpoint
    target: Target
    serving: StageResult[ServingOutput]

    def describe_inputs(self) -> JsonObject:
        contract_digest = digest_json(load_runtime_contract())
        return {"checkpoint": self.checkpoint.digest, "served": self.serving.receipt.id, "contract": contract_digest}

    def execute(self, workspace: Workspace) -> CensusOutput:
        ranks = self.serving.output.ranks
        declared = _list_declared_modules(self.checkpoint)
        errors = _find_route_errors(self.checkpoint, self.target, (rank.routes for rank in ranks))
        errors += [error for rank in ranks for error in find_memory_errors(rank.memory)]
        allowed_routes: dict[str, bool] = {}
        for family_name in {rung.family.name for rung in declared.values()}:
            allowed_routes |= self.target.get_allowed_routes(family_name)
        phases = (phase for rank in ranks for phase in rank.routes.values())
        used_routes = {route for phase in phases for counts in phase.values() for route in counts}
        native = {route: allowed_routes.get(route, False) for route in used_routes}
        return CensusOutput(errors=errors, modules=len(declared), native=native)


@dataclass(frozen=True)
class EvaluateCheckpoint(Stage[ExactEvaluation]):
    """Measure the served KL in prefill and in decoding, and check every route that this takes."""

    kind = "evaluate"
    output_type = ExactEvaluation

    served: ServedCheckpoint
    teacher: Teacher
    census: StageResult[CensusOutput]

    def describe_inputs(self) -> JsonObject:
        digests = {"checkpoint": self.served.checkpoint.digest, "census": self.census.receipt.id}
        return digests | self.teacher.describe_inputs() | self.served.scope.to_dict()

    def execute(self, workspace: Workspace) -> ExactEvaluation:
        served = self.served
        assert isinstance(served.checkpoint, Checkpoint)
        evaluation, routes = measure_served_kl(served.engine, self.teacher, workspace.report_progress)
        phases_by_rank = (
            {phase: counts[rank] for phase, counts in routes.items()} for rank in range(served.target.ranks)
        )
        _raise_census_errors(served.arm, _find_route_errors(served.checkpoint, served.target, phases_by_rank))
        return evaluation


class ServedEvaluation(NamedTuple):
    census: StageResult[CensusOutput]
    evaluation: StageResult[ExactEvaluation]


def serve_and_evaluate(
    run: Run,
    admitted: AdmittedCheckpoint,
    target: Target,
    scope: ServingScope,
    teacher: Teacher,
    tokenizer: PreTrainedTokenizerBase | None,
) -> ServedEvaluation:
    """Run the serve, census and evaluate stages in one engine.

    Args:
        run: The current run.
        admitted: The checkpoint to serve.
        target: The engine and its settings.
        scope: The identity of that runtime.
        teacher: The source's predictions on the evaluation text.
        tokenizer: Decodes the sample generation.

    Raises:
        CheckError: The census failed, or the logits are not finite.
    """
    arm = admitted.arm
    with ServedCheckpoint(run, arm, admitted.checkpoint, target, scope, get_max_sequence_length(teacher)) as served:
        serving = run.run_stage(Serve(served, teacher, tokenizer), f"serve {arm}", [admitted.admission, teacher.text])
        census = run.run_stage(TakeCensus(admitted.checkpoint, target, serving), f"census {arm}", [serving])
        _raise_census_errors(arm, census.output.errors)
        stage = EvaluateCheckpoint(served, teacher, census)
        return ServedEvaluation(census, run.run_stage(stage, f"evaluate {arm}", [census, teacher.states]))
