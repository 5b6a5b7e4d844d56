"""The pipeline of `eval`, and the steps of it that `promote` shares."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint, open_any_checkpoint
from tessera.checkpoint.ranks import validate_rank_count
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target, is_compiled_by_default
from tessera.contracts.scope import ServingScope
from tessera.errors import InputError
from tessera.flows.cache.run import Run, start_run
from tessera.flows.cache.stage import StageResult
from tessera.flows.context import ModelContext, load_model_context
from tessera.flows.datasets import Datasets, TextSpec
from tessera.flows.options.model_commands import ComparisonOptions, EvalOptions, get_model_name
from tessera.flows.stages.admission import (
    AdmitCheckpoint,
    AdmittedCheckpoint,
    admit_checkpoint,
    build_verification,
    verify_checkpoint,
)
from tessera.flows.stages.endpoint import BoundEndpointKl, describe_endpoint
from tessera.flows.stages.external import describe_checkpoint, evaluate_external, record_external
from tessera.flows.stages.reference import Teacher, prepare_teacher
from tessera.flows.stages.serving import ServedEvaluation, serve_and_evaluate
from tessera.flows.stages.tasks import TaskRunner, describe_tasks
from tessera.flows.stages.text import TextResult, find_cached_text, prepare_text, validate_no_overlap
from tessera.flows.stages.verdict import compute_checkpoint_size
from tessera.flows.tasks.suite import TaskSuite, load_task_suite
from tessera.flows.type_aliases import Report, StrPath
from tessera.gates.policy import EXACT_KL, KL_BOUND, Policy
from tessera.gates.results import EvaluationResult, ExactEvaluation, TaskEvaluation
from tessera.gates.verdict import check_policy
from tessera.models.devices import choose_device
from tessera.models.loading import load_config
from tessera.models.text.reader import TextReader
from tessera.serving.endpoint import Endpoint
from tessera.serving.identity import build_serving_scope, select_default_engine

DEFAULT_PROBABILITY_FLOOR = 1e-9


@dataclass(frozen=True)
class EvaluationInputs:
    """The validated inputs for evaluating checkpoints of one source model.

    Attributes:
        model_argument: The model as the user gave it.
        calibration: The calibration text that the options give. An existing checkpoint may have had another.
        task_suite: The tasks that the options and the policy name, if there are any.
    """

    model_argument: StrPath
    datasets: Datasets
    calibration: TextSpec
    evaluation: TextSpec
    target: Target
    policy: Policy
    task_suite: TaskSuite | None

    @property
    def model_name(self) -> str:
        return get_model_name(self.model_argument)

    @property
    def uses_text_files(self) -> bool:
        return self.evaluation.file_tokens is not None

    @cached_property
    def scope(self) -> ServingScope:
        return build_serving_scope(self.target)

    def can_overlap(self, checkpoint: Checkpoint) -> bool:
        """Whether the evaluation text may overlap the calibration text of `checkpoint`: both come from files."""
        return self.uses_text_files and not checkpoint.manifest.provenance.calibration_sampled

    def find_calibration_text(self, run: Run, checkpoint: Checkpoint, is_required: bool) -> TextResult | None:
        """Return the text that `checkpoint` was calibrated on: from this home's cache, or else from the options.

        Args:
            run: The current run.
            checkpoint: An existing checkpoint.
            is_required: Whether to sample the default text if that is what the options give.

        Raises:
            InputError: The options give another text.
        """
        digest = checkpoint.manifest.provenance.calibration
        text = find_cached_text(run.ledger, digest)
        if text or not digest or not (is_required or self.calibration.file_tokens):
            return text
        text = prepare_text(run, self.datasets, self.datasets.validate_available(self.calibration))
        if text.output.text != digest and self.calibration.context_length:  # it may be meant for evaluation alone
            text = prepare_text(run, self.datasets, self.datasets.specify_calibration(uses_context_length=False))
        if text.output.text != digest:
            raise InputError(
                f"{checkpoint.directory} was calibrated on other text. Give the --calibration, --calibration-tokens "
                "and --context-length that made it, or run this in the home where it was made."
            )
        return text

    def prepare_evaluation_text(self, run: Run, calibration: TextResult | None) -> TextResult:
        """Store the evaluation text, and raise InputError if it overlaps `calibration`."""
        text = prepare_text(run, self.datasets, self.evaluation)
        if calibration:
            validate_no_overlap(text, calibration)
        return text

    def admit_checkpoint(self, run: Run, checkpoint: Checkpoint, arm: str) -> AdmittedCheckpoint:
        """Verify an existing `checkpoint` and admit it for the target, under the name `arm`."""
        stage = AdmitCheckpoint(build_verification(self.datasets.model, checkpoint), self.target)
        return admit_checkpoint(run, stage, self.model_name, arm)

    def evaluate_checkpoint(self, run: Run, admitted: AdmittedCheckpoint, teacher: Teacher) -> ServedEvaluation:
        """Serve `admitted` on the target, and measure its KL from `teacher`."""
        return serve_and_evaluate(run, admitted, self.target, self.scope, teacher, self.datasets.tokenizer)

    def evaluate_external(
        self, run: Run, checkpoint: ExternalCheckpoint, arm: str, teacher: Teacher
    ) -> StageResult[ExactEvaluation]:
        """Serve an external `checkpoint` on the target under the name `arm`, and measure its KL from `teacher`."""
        return evaluate_external(run, checkpoint, arm, self.target, self.scope, teacher, self.model_name)

    def prepare_tasks(self, run: Run) -> TaskRunner | None:
        """Run any tasks on the source. Raise InputError if they do not measure all that the policy limits."""
        if self.task_suite is None:
            return None
        runner = TaskRunner(run, self.task_suite, self.datasets.model, self.model_name, self.target, self.scope)
        runner.validate_policy(self.policy)
        return runner


def resolve_target(options: EvalOptions | ComparisonOptions, policy: Policy) -> Target:
    """Return the runtime that `options` and `policy` select. This needs no model, so call it before one is downloaded.

    Raises:
        InputError: The engine cannot run with these options, or is not the policy's.
    """
    device_type = choose_device(options.device).type
    engine = options.engine or policy.engine or select_default_engine(device_type)
    compiled = is_compiled_by_default(engine, device_type) if options.compiled is None else options.compiled
    target = Target(engine, options.mode, device_type, compiled, options.ranks)
    if policy.engine not in (None, engine):
        raise InputError(f"{options.policy} requires the {policy.engine} engine. Leave out --engine {engine}.")
    return target


def _has_other_token_ids(checkpoint: ExternalCheckpoint, model: ModelContext) -> bool:
    """Whether a token has another id in `checkpoint` than in `model`. Exporters add tokens, such as one for padding."""
    with suppress(InputError):  # one of them has no tokenizer
        expected, actual = (
            TextReader(directory, model.vocabulary_size).tokenizer.get_vocab()
            for directory in (model.source.directory, checkpoint.directory)
        )
        return any(actual.get(token, token_id) != token_id for token, token_id in expected.items())
    return False


def validate_checkpoint(
    checkpoint: AnyCheckpoint, model: ModelContext, model_argument: StrPath, target: Target
) -> None:
    """Raise InputError if `checkpoint` cannot run on the ranks of `target`, or has another vocabulary than `model`."""
    if isinstance(checkpoint, Checkpoint):
        validate_rank_count(checkpoint, target.ranks)
    has_other_size = load_config(checkpoint.directory).get_text_config().vocab_size != model.vocabulary_size
    if has_other_size or (isinstance(checkpoint, ExternalCheckpoint) and _has_other_token_ids(checkpoint, model)):
        raise InputError(
            f"{model_argument} has another vocabulary than {checkpoint.directory}. Give the checkpoint's source."
        )


def _load_tasks(datasets: Datasets, options: EvalOptions | ComparisonOptions, policy: Policy) -> TaskSuite | None:
    if not (names := options.list_task_names(policy)):
        return None
    directory = datasets.model.source.directory
    if (tokenizer := datasets.tokenizer) is None:
        raise InputError(f"Tasks are text, and {directory} has no tokenizer that loads. Add its tokenizer files.")
    return load_task_suite(names, options, directory, tokenizer, datasets.max_context_length)


def load_evaluation_inputs(
    model: ModelContext,
    model_argument: StrPath,
    options: EvalOptions | ComparisonOptions,
    target: Target,
    policy: Policy,
    added_token_counts: tuple[int, ...] = (),
) -> EvaluationInputs:
    """Read and tokenize any text files and tasks. That can be slow, so call this after every other check.

    Args:
        model: The source model, or the teacher.
        model_argument: That model as the user gave it.
        options: The texts and the tasks.
        target: The result of `resolve_target`.
        policy: The content of `options.policy`.
        added_token_counts: The evaluation tokens that each --extend added.

    Raises:
        InputError: A text or a task cannot be used.
    """
    datasets = Datasets(model, model_argument, options)
    calibration = datasets.specify_calibration()
    evaluation = datasets.specify_evaluation(options, policy.min_positions, added_token_counts)
    return EvaluationInputs(
        model_argument, datasets, calibration, evaluation, target, policy, _load_tasks(datasets, options, policy)
    )


def _prepare_teacher(run: Run, inputs: EvaluationInputs, checkpoint: AnyCheckpoint) -> Teacher:
    if isinstance(checkpoint, ExternalCheckpoint):  # only --calibration can say what it was calibrated on
        has_calibration = inputs.calibration.file_tokens is not None
        text = prepare_text(run, inputs.datasets, inputs.calibration) if has_calibration else None
        return prepare_teacher(run, inputs.datasets, inputs.prepare_evaluation_text(run, text))
    calibration = inputs.find_calibration_text(run, checkpoint, is_required=False)
    if calibration is None and inputs.can_overlap(checkpoint):
        run.progress.warn("The checkpoint's calibration text is not in this home, so overlap was not checked.")
    if checkpoint.manifest.provenance.source not in ("", inputs.datasets.model.source.digest):
        run.progress.warn(
            f"The checkpoint was not made from {inputs.model_argument}, so this KL is not its encoding's alone."
        )
    return prepare_teacher(run, inputs.datasets, inputs.prepare_evaluation_text(run, calibration))


class _Measurement(NamedTuple):
    """The results that a policy is checked on, and their keys in the report."""

    evaluation: EvaluationResult
    tasks: TaskEvaluation | None
    details: Report


def _evaluate_in_engine(options: EvalOptions, inputs: EvaluationInputs, checkpoint: AnyCheckpoint) -> _Measurement:
    serving: Report = {"engine": inputs.target.engine}
    with start_run(options) as run:
        run.outcome.checkpoint_digest = checkpoint.digest
        if isinstance(checkpoint, ExternalCheckpoint):
            evaluation = inputs.evaluate_external(
                run, checkpoint, "checkpoint", _prepare_teacher(run, inputs, checkpoint)
            )
        else:
            admitted = inputs.admit_checkpoint(run, checkpoint, "checkpoint")
            census, evaluation = inputs.evaluate_checkpoint(run, admitted, _prepare_teacher(run, inputs, checkpoint))
            serving |= {"mode": inputs.target.mode, "routes": sorted(census.output.native)}
        runner = inputs.prepare_tasks(run)
        tasks = runner.evaluate_checkpoint("checkpoint", checkpoint) if runner else None
    details = evaluation.output.summarize() | serving | describe_tasks(tasks) | run.summarize()
    return _Measurement(evaluation.output, tasks.output if tasks else None, details)


def _record_checkpoint(run: Run, inputs: EvaluationInputs, checkpoint: AnyCheckpoint) -> StageResult[Any]:
    if isinstance(checkpoint, ExternalCheckpoint):
        return record_external(run, checkpoint, "checkpoint")
    return verify_checkpoint(
        run, build_verification(inputs.datasets.model, checkpoint), inputs.model_name, "checkpoint"
    )


def _evaluate_endpoint(options: EvalOptions, inputs: EvaluationInputs, checkpoint: AnyCheckpoint) -> _Measurement:
    datasets = inputs.datasets
    vocabulary_size = datasets.model.vocabulary_size
    endpoint = Endpoint(str(options.endpoint), options.served_name, lambda: datasets.reader.tokenizer)
    top_k = min(options.top_k, vocabulary_size)
    floor = options.floor or DEFAULT_PROBABILITY_FLOOR
    if floor > (max_floor := 0.1 / vocabulary_size):
        raise InputError(
            f"No model gives every token a probability of {floor:g}. Give a --floor below {max_floor:.1g}."
        )
    endpoint.fetch_top_logprobs([0], top_k)  # so that a server's refusal comes before the slow work

    with start_run(options) as run:
        run.outcome.checkpoint_digest = checkpoint.digest
        description = _record_checkpoint(run, inputs, checkpoint)
        teacher = _prepare_teacher(run, inputs, checkpoint)
        stage = BoundEndpointKl(endpoint, checkpoint.digest, teacher, top_k, floor, datasets.max_context_length - 1)
        bounds = run.run_stage(stage, "bound the endpoint's KL", [description, teacher.states]).output
    return _Measurement(bounds, None, describe_endpoint(endpoint) | bounds.to_dict() | run.summarize())


def run_eval(options: EvalOptions) -> Report:
    """Measure or bound the KL of `options.checkpoint`, and check it against `options.policy` if that is given."""
    policy = options.read_policy()
    if options.endpoint is not None and options.policy and (policy.engine or policy.grade == EXACT_KL):
        raise InputError(f'To judge an endpoint, {options.policy} must set grade = "{KL_BOUND}", and no engine.')
    if options.endpoint is not None and options.list_task_names(policy):
        raise InputError("Tasks run in an engine that Tessera starts. Leave out --endpoint, or the tasks.")
    target = resolve_target(options, policy)
    checkpoint = open_any_checkpoint(str(options.checkpoint))
    if isinstance(checkpoint, ExternalCheckpoint) and policy.memory_bytes_ceiling is not None:
        raise InputError(
            f"{options.policy} sets memory_bytes_ceiling, and only a Tessera checkpoint's memory is known. "
            "Use file_bytes_ceiling."
        )
    model = load_model_context(options.teacher, options.device, options.list_private_paths())
    validate_checkpoint(checkpoint, model, options.teacher, target)
    inputs = load_evaluation_inputs(model, options.teacher, options, target, policy)

    evaluate = _evaluate_in_engine if options.endpoint is None else _evaluate_endpoint
    evaluation, tasks, details = evaluate(options, inputs, checkpoint)
    size = compute_checkpoint_size(checkpoint, options.mode)
    report = describe_checkpoint(checkpoint) | details | size.to_dict()
    if options.policy:
        report |= check_policy(evaluation, size, policy, per_domain=inputs.uses_text_files, tasks=tasks).to_dict()
    return report
