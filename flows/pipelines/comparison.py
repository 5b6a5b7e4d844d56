"""The arms that `promote` and `gate` compare on one text: the candidate, its control, and what --against names."""

from dataclasses import dataclass, replace
from functools import cached_property

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.checkpoint.ranks import TensorParallelLayout
from tessera.checkpoint.reader import Checkpoint
from tessera.encoder.identity import compute_encoder_identity
from tessera.encoder.recipe import Recipe, build_recipe
from tessera.errors import CheckError, InputError
from tessera.flows.cache.run import Parents, Run
from tessera.flows.cache.stage import StageResult
from tessera.flows.context import ModelContext, load_model_context
from tessera.flows.options.groups import EncodingOptions
from tessera.flows.options.model_commands import PromotionRequest
from tessera.flows.options.selection import BudgetSelection, FixedSelection, Selection, select_units
from tessera.flows.options.subjects import KlTarget, load_subject
from tessera.flows.pipelines.against import is_alias, open_against
from tessera.flows.pipelines.encode import (
    AdmittedPlan,
    build_checkpoint,
    prepare_encoding,
    resolve_assignment,
    select_recipe,
)
from tessera.flows.pipelines.evaluate import (
    EvaluationInputs,
    load_evaluation_inputs,
    resolve_target,
    validate_checkpoint,
)
from tessera.flows.pipelines.search import prepare_search_texts, search_smallest_plan
from tessera.flows.stages.admission import AdmittedCheckpoint
from tessera.flows.stages.calibration import CalibratedModel, calibrate_model
from tessera.flows.stages.encoding import Encode
from tessera.flows.stages.reference import Teacher, prepare_teacher
from tessera.flows.stages.target import SearchResult
from tessera.flows.stages.tasks import TaskRunner
from tessera.flows.stages.text import TextResult, find_cached_text, prepare_text, validate_no_overlap
from tessera.format.plans import Assignment, get_uniform_rung
from tessera.gates.control import build_uniform_control
from tessera.gates.results import ExactEvaluation, TaskEvaluation

# The arms' names, which are keys of a report. The candidate is PLAN_ARM, or RUNG_ARM if it has one rung.
PLAN_ARM = "plan"
RUNG_ARM = "rung"
CONTROL_ARM = "control"
UNIFORM_ARM = "uniform"  # one rung, in place of a control of two rates, if the plan does not pass
RELEASED_ARM = "released"  # --against names an alias
BASELINE_ARM = "baseline"  # it names a directory or a hub repository


@dataclass(frozen=True)
class PromotionInputs:
    """The validated inputs of `promote` and `gate`.

    Attributes:
        candidate: The units to encode, or an existing checkpoint.
        against: The checkpoint that --against names.
        against_arm: The name of its arm.
    """

    request: PromotionRequest
    evaluation: EvaluationInputs
    recipe: Recipe
    candidate: Selection | Checkpoint
    against: AnyCheckpoint | None
    against_arm: str

    @property
    def model(self) -> ModelContext:
        return self.evaluation.datasets.model

    @property
    def against_name(self) -> str:
        """Names `against` in a verdict's reason, which must hold no local path."""
        if isinstance(self.against, ExternalCheckpoint):
            return self.against.name
        return "the release" if self.against_arm == RELEASED_ARM else "the baseline"

    @property
    def encoder_identity(self) -> str:
        return compute_encoder_identity(self.recipe, self.model.device)


def _get_recorded_recipe(checkpoint: Checkpoint, options: EncodingOptions, device_type: str) -> Recipe:
    """A control must be encoded with the recipe of the checkpoint that it is compared with."""
    provenance = checkpoint.manifest.provenance
    if not provenance.recipe:
        return select_recipe(options, device_type)
    for name in ("recipe", "effort", "seed"):
        if getattr(options, name) not in (None, recorded := getattr(provenance, name)):
            raise InputError(f"The checkpoint was made with --{name} {recorded}. Leave that option out.")
    return build_recipe(provenance.effort, provenance.seed, provenance.recipe)


def load_promotion_inputs(request: PromotionRequest) -> PromotionInputs:
    """Check `request` against the model, and raise InputError for all that can be refused without running it."""
    options = request.options
    policy = options.read_policy()
    if policy.against_ceiling is not None and options.against is None:
        raise InputError(f"{options.policy} sets against_ceiling. Give --against an alias or a checkpoint.")
    target = resolve_target(options, policy)
    subject = load_subject(options)
    if isinstance(subject, KlTarget) and subject.kl > policy.kl_ceiling:
        raise InputError(
            f"--target-kl {subject.kl:g} is above the policy's kl_ceiling of {policy.kl_ceiling:g}, so the result "
            "would fail. Lower the target, or give a --policy with a higher ceiling."
        )
    if isinstance(subject, Checkpoint):
        recipe = _get_recorded_recipe(subject, options, target.device)
    else:
        recipe = select_recipe(options, target.device)
    against = None if options.against is None else open_against(options.against, options.home)
    against_arm = RELEASED_ARM if options.against and is_alias(options.against, options.home) else BASELINE_ARM

    model = load_model_context(request.model, options.device, options.list_private_paths())
    candidate = subject if isinstance(subject, Checkpoint) else select_units(subject, model.inventory)
    if isinstance(candidate, Checkpoint):
        validate_checkpoint(candidate, model, request.model, target)
    elif options.ranks > 1:  # raises InputError unless the model can be split
        TensorParallelLayout(model.source.config, model.inventory.matrices, options.ranks, expert_parallel=False)
    if isinstance(against, Checkpoint) and against.manifest.provenance.source not in ("", model.source.digest):
        raise InputError(f"{options.against} was not made from {request.model}. Compare checkpoints of one model.")
    if against:
        validate_checkpoint(against, model, request.model, target)

    evaluation = load_evaluation_inputs(model, request.model, options, target, policy, request.added_token_counts)
    if not isinstance(candidate, Checkpoint):  # a checkpoint's calibration text may be in the home
        evaluation.datasets.validate_available(evaluation.calibration)
    return PromotionInputs(request, evaluation, recipe, candidate, against, against_arm)


class Comparison:
    """The arms of one run. Each is admitted when it is added, and is encoded only when its checkpoint is needed.

    Args:
        run: The current run.
        inputs: The model's name, the runtime and the texts.
        text: The evaluation text.

    Attributes:
        arms: The arms that are Tessera checkpoints, by name.
        external_arms: The others. They can only be measured.
        calibrated: The model that plans are encoded from, if there are any.
        search: The search that selected the candidate, with --target-kl.
    """

    def __init__(self, run: Run, inputs: EvaluationInputs, text: TextResult) -> None:
        self.text = text
        self.arms: dict[str, AdmittedPlan | AdmittedCheckpoint] = {}
        self.external_arms: dict[str, ExternalCheckpoint] = {}
        self.calibrated: CalibratedModel | None = None
        self.search: SearchResult | None = None
        self._task_runner: TaskRunner | None = None
        self._run = run
        self._inputs = inputs

    def add_plan(self, arm: str, calibrated: CalibratedModel, assignment: Assignment, parents: Parents = ()) -> None:
        """Add the plan `assignment` as `arm`. `parents` are the stages that the plan comes from."""
        self.calibrated = calibrated
        self.arms[arm] = prepare_encoding(self._run, Encode(calibrated, assignment), self._inputs.target, arm, parents)

    def add_checkpoint(self, arm: str, checkpoint: Checkpoint) -> None:
        """Add the existing `checkpoint` as `arm`."""
        self.arms[arm] = self._inputs.admit_checkpoint(self._run, checkpoint, arm)

    def build_arm(self, arm: str) -> AdmittedCheckpoint:
        """Return the checkpoint of `arm`, encoding it on the first call."""
        if isinstance(admitted := self.arms[arm], AdmittedPlan):
            self.arms[arm] = admitted = build_checkpoint(self._run, admitted, self._inputs.model_name)
        return admitted

    @cached_property
    def teacher(self) -> Teacher:
        return prepare_teacher(self._run, self._inputs.datasets, self.text)

    def evaluate_arm(self, arm: str) -> StageResult[ExactEvaluation]:
        """Serve the checkpoint of `arm`, and measure its KL."""
        if arm in self.external_arms:
            return self._inputs.evaluate_external(self._run, self.external_arms[arm], arm, self.teacher)
        return self._inputs.evaluate_checkpoint(self._run, self.build_arm(arm), self.teacher).evaluation

    def prepare_tasks(self) -> TaskRunner | None:
        """Run any tasks on the source, on the first call."""
        self._task_runner = self._task_runner or self._inputs.prepare_tasks(self._run)
        return self._task_runner

    def evaluate_tasks(self, arm: str) -> StageResult[TaskEvaluation] | None:
        """Run the tasks on the checkpoint of `arm`, if the run has any."""
        if (runner := self.prepare_tasks()) is None:
            return None
        return runner.evaluate_checkpoint(arm, self.external_arms.get(arm) or self.build_arm(arm).checkpoint)


def _compare_selection(run: Run, inputs: PromotionInputs, selection: Selection) -> Comparison:
    evaluation = inputs.evaluation
    calibration_text = prepare_text(run, evaluation.datasets, evaluation.calibration)
    comparison = Comparison(run, evaluation, evaluation.prepare_evaluation_text(run, calibration_text))
    calibrated = calibrate_model(run, inputs.model, calibration_text, inputs.recipe, selection.unit_names)
    assignment, parents = resolve_assignment(run, calibrated, selection)
    if isinstance(selection, FixedSelection) and selection.is_uniform:
        comparison.add_plan(RUNG_ARM, calibrated, assignment, parents)
    else:
        comparison.add_plan(PLAN_ARM, calibrated, assignment, parents)
        comparison.add_plan(CONTROL_ARM, calibrated, build_uniform_control(inputs.model.inventory, assignment), parents)
    return comparison


def _compare_search_result(run: Run, inputs: PromotionInputs, selection: BudgetSelection) -> Comparison:
    evaluation = inputs.evaluation
    calibration_text = prepare_text(run, evaluation.datasets, evaluation.calibration)
    search_text, confirmation_text = prepare_search_texts(run, evaluation, inputs.request, calibration_text)
    comparison = Comparison(run, evaluation, confirmation_text)
    calibrated = calibrate_model(run, inputs.model, calibration_text, inputs.recipe, selection.unit_names)
    comparison.search = search_smallest_plan(run, evaluation, calibrated, selection, search_text)
    selected = comparison.search.selected.admitted
    assignment = selected.checkpoint.manifest.rungs
    if get_uniform_rung(assignment):  # at the family's lowest rate
        comparison.arms[RUNG_ARM] = replace(selected, arm=RUNG_ARM)
    else:
        comparison.arms[PLAN_ARM] = replace(selected, arm=PLAN_ARM)
        comparison.add_plan(CONTROL_ARM, calibrated, build_uniform_control(inputs.model.inventory, assignment))
    return comparison


def _compare_checkpoint(run: Run, inputs: PromotionInputs, checkpoint: Checkpoint) -> Comparison:
    evaluation = inputs.evaluation
    provenance = checkpoint.manifest.provenance
    assignment = checkpoint.manifest.rungs
    needs_control = get_uniform_rung(assignment) is None
    directory = checkpoint.directory
    if not provenance.source:
        raise InputError(
            f"{directory} does not record its source, so it cannot be attested. `tessera eval` gives its KL."
        )
    if provenance.source != inputs.model.source.digest:
        raise InputError(f"{directory} was not made from {inputs.request.model}. Give its own source as MODEL.")
    if needs_control and provenance.encoder != inputs.encoder_identity:
        raise InputError(
            f"{directory} was made by another encoder or device, so its control cannot be made here. "
            "Promote it where it was made, or promote its plan with --plan."
        )
    is_text_required = needs_control or evaluation.can_overlap(checkpoint)
    calibration_text = evaluation.find_calibration_text(run, checkpoint, is_text_required)
    comparison = Comparison(run, evaluation, evaluation.prepare_evaluation_text(run, calibration_text))
    comparison.add_checkpoint(PLAN_ARM if needs_control else RUNG_ARM, checkpoint)
    if needs_control and calibration_text:
        calibrated = calibrate_model(run, inputs.model, calibration_text, inputs.recipe, list(assignment))
        comparison.add_plan(CONTROL_ARM, calibrated, build_uniform_control(inputs.model.inventory, assignment))
    return comparison


def prepare_comparison(run: Run, inputs: PromotionInputs) -> Comparison:
    """Run the stages that the arms of `inputs` share, and admit every arm before any is encoded.

    An external arm is evaluated and the source's tasks are run here, so that neither can fail after the encoding.
    A search for --target-kl encodes its probes here, because the plan is not known before.
    """
    if isinstance(inputs.candidate, Checkpoint):
        comparison = _compare_checkpoint(run, inputs, inputs.candidate)
    elif isinstance(inputs.candidate, BudgetSelection) and inputs.candidate.target_kl:
        comparison = _compare_search_result(run, inputs, inputs.candidate)
    else:
        comparison = _compare_selection(run, inputs, inputs.candidate)
    if isinstance(against := inputs.against, ExternalCheckpoint):
        comparison.external_arms[inputs.against_arm] = against
        try:
            comparison.evaluate_arm(inputs.against_arm)
        except CheckError as error:  # its exit status would read as a failed gate
            raise InputError(f"{against.name} cannot be a baseline. {error}") from error
    elif against:
        if calibration_text := find_cached_text(run.ledger, against.manifest.provenance.calibration):
            validate_no_overlap(comparison.text, calibration_text)
        comparison.add_checkpoint(inputs.against_arm, against)
    comparison.prepare_tasks()
    return comparison
