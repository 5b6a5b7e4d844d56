"""The pipelines of `plan` and `encode`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tessera.checkpoint.output_directory import stage_output_directory
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target
from tessera.encoder.recipe import Recipe, build_recipe
from tessera.errors import InputError
from tessera.flows.cache.run import Parents, Run, start_run
from tessera.flows.context import load_model_context
from tessera.flows.datasets import Datasets, TextSpec
from tessera.flows.options.base import expand_path
from tessera.flows.options.groups import EncodingOptions
from tessera.flows.options.model_commands import EncodeOptions, PlanOptions, get_model_name
from tessera.flows.options.selection import BudgetSelection, FixedSelection, Selection, select_units
from tessera.flows.options.subjects import load_subject
from tessera.flows.stages.admission import (
    AdmissionResult,
    AdmitCheckpoint,
    AdmitPlan,
    AdmittedCheckpoint,
    admit_checkpoint,
    admit_plan,
    build_verification,
)
from tessera.flows.stages.calibration import CalibratedModel, calibrate_model
from tessera.flows.stages.encoding import Encode, Export, OutputDirectory
from tessera.flows.stages.planning import allocate_plan
from tessera.flows.stages.text import prepare_text
from tessera.flows.type_aliases import Report
from tessera.format.accountant import compute_price
from tessera.format.inventory import Inventory
from tessera.format.plans import Assignment, Plan, serialize_assignment
from tessera.serving.identity import select_default_engine

DEFAULT_EFFORTS = {"cpu": "quick", "cuda": "best"}


def select_recipe(options: EncodingOptions, device_type: str) -> Recipe:
    """Return the recipe that `options` select, with the default effort for `device_type`."""
    effort = options.effort or DEFAULT_EFFORTS[device_type]
    return build_recipe(effort, options.seed or 0, options.recipe or "default")


@dataclass(frozen=True)
class EncodingInputs:
    """The validated inputs of `plan` and `encode`."""

    datasets: Datasets
    calibration: TextSpec
    recipe: Recipe
    selection: Selection

    def calibrate(self, run: Run) -> CalibratedModel:
        """Prepare the calibration text and collect the Hessians, as stages of `run`."""
        text = prepare_text(run, self.datasets, self.calibration)
        return calibrate_model(run, self.datasets.model, text, self.recipe, self.selection.unit_names)


def load_encoding_inputs(options: PlanOptions | EncodeOptions) -> EncodingInputs:
    """Check `options` against the model, and raise InputError for all that can be refused without running it."""
    subject = load_subject(options)
    assert not isinstance(subject, Checkpoint)
    model = load_model_context(options.model, options.device, options.list_private_paths())
    recipe = select_recipe(options, model.device.type)
    selection = select_units(subject, model.inventory)
    datasets = Datasets(model, options.model, options)
    return EncodingInputs(datasets, datasets.validate_available(datasets.specify_calibration()), recipe, selection)


def resolve_assignment(run: Run, calibrated: CalibratedModel, selection: Selection) -> tuple[Assignment, Parents]:
    """Return the rungs of `selection`, allocating them under a budget, and the stages that they come from."""
    if isinstance(selection, FixedSelection):
        return selection.assignment, []
    assignment, allocation = allocate_plan(run, calibrated, selection)
    return assignment, [allocation]


@dataclass(frozen=True)
class AdmittedPlan:
    """A plan that is servable on `target` and is ready to be encoded. `arm` is its name in logs and reports."""

    arm: str
    encoding: Encode
    target: Target
    admission: AdmissionResult


def prepare_encoding(run: Run, encoding: Encode, target: Target, arm: str, parents: Parents = ()) -> AdmittedPlan:
    """Price and admit the plan of `encoding` for `target`. `parents` are the stages that the plan comes from."""
    calibrated = encoding.calibrated
    stage = AdmitPlan(calibrated.model, encoding.assignment, target)
    return AdmittedPlan(arm, encoding, target, admit_plan(run, stage, calibrated.recipe.name, arm, parents))


def build_checkpoint(
    run: Run, plan: AdmittedPlan, model_name: str, output_directory: Path | None = None
) -> AdmittedCheckpoint:
    """Encode, export, verify and admit a checkpoint.

    Args:
        run: The current run.
        plan: The plan to encode.
        model_name: The source model's name in the evidence.
        output_directory: An empty directory for the checkpoint, or None to keep it in the cache.
    """
    calibrated = plan.encoding.calibrated
    shards = run.run_stage(plan.encoding, f"encode {plan.arm}", [calibrated.hessians, plan.admission])
    destination = OutputDirectory(output_directory) if output_directory else None
    export = run.run_stage(Export(plan.encoding, shards, destination), f"export {plan.arm}", [shards])
    checkpoint = Checkpoint(output_directory or export.directory)
    stage = AdmitCheckpoint(build_verification(calibrated.model, checkpoint), plan.target)
    return admit_checkpoint(run, stage, model_name, plan.arm, [export])


@contextmanager
def _stage_output_file(path: Path) -> Iterator[Path]:
    """Yield a temporary file that becomes `path` if the block succeeds. An unusable `path` is refused first."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            raise InputError(f"{path} already exists. Choose another --out, or remove it.")
        partial_path = path.with_name(f".{path.name}.partial")
        partial_path.touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def run_plan(options: PlanOptions) -> Report:
    """Allocate a plan under the budget in `options`, and write it to `options.out`."""
    inputs = load_encoding_inputs(options)
    assert isinstance(inputs.selection, BudgetSelection)
    path = expand_path(options.out)
    with _stage_output_file(path) as partial_path:
        with start_run(options) as run:
            assignment, allocation = allocate_plan(run, inputs.calibrate(run), inputs.selection)
        partial_path.write_text(Plan(None, assignment).to_json())
    return {
        "plan": str(path),
        "source_file_bytes": inputs.datasets.model.source.file_bytes,
        **compute_price(inputs.datasets.model.inventory, assignment).to_dict(),
        "predicted_kl": allocation.output.predicted_kl,
        "rungs": serialize_assignment(assignment),
        **run.summarize(),
    }


def _estimate_file_bytes(inventory: Inventory, selection: Selection) -> int:
    """Under a budget, the files take the bytes of the lowest rung plus the rest of the budget."""
    if isinstance(selection, FixedSelection):
        return compute_price(inventory, selection.assignment).file_bytes
    budget = selection.budget
    smallest = dict.fromkeys(selection.unit_names, selection.families[0].get_nearest_rung(0))
    file_bytes = compute_price(inventory, smallest).file_bytes
    if budget.figure != "resident_bytes":
        _, max_bytes = budget.compute_byte_range(inventory, selection.unit_names, selection.families)
        file_bytes += min(budget.limit, max_bytes) - budget.compute_spent_bytes(inventory, smallest)
    return file_bytes


def _list_unencoded_modules(inventory: Inventory, assignment: Assignment) -> dict[str, str]:
    """Return each module with weights that is not encoded, with the reason."""
    reasons = dict(inventory.skipped_modules)
    for name, matrix in inventory.matrices.items():
        if name not in assignment:
            reasons[name] = (
                "the plan keeps it" if matrix.is_in_layers else "the head and the embedding are encoded only on request"
            )
    return reasons


def run_encode(options: EncodeOptions) -> Report:
    """Write the checkpoint that `options` describe into `options.out`."""
    inputs = load_encoding_inputs(options)
    model = inputs.datasets.model
    target = Target(select_default_engine(model.device.type), options.mode, model.device.type)
    path = expand_path(options.out)
    file_bytes = _estimate_file_bytes(model.inventory, inputs.selection)
    with stage_output_directory(path, file_bytes) as staging_directory, start_run(options) as run:
        calibrated = inputs.calibrate(run)
        assignment, parents = resolve_assignment(run, calibrated, inputs.selection)
        plan = prepare_encoding(run, Encode(calibrated, assignment), target, "checkpoint", parents)
        checkpoint = build_checkpoint(run, plan, get_model_name(options.model), staging_directory).checkpoint
        run.outcome.checkpoint_digest = checkpoint.digest
    return {
        "checkpoint": str(path),
        "digest": checkpoint.digest,
        "source_file_bytes": model.source.file_bytes,
        **checkpoint.compute_price().to_dict(),
        "encoder": calibrated.encoder_identity,
        "calibration_tokens": calibrated.text.output.tokens,
        "left": _list_unencoded_modules(model.inventory, assignment),
        "omitted_files": model.source.list_omitted_files(),
        "expert_tokens": calibrated.hessians.output.expert_tokens,
        **run.summarize(),
    }
