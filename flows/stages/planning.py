"""The stages that choose a plan and count its bytes."""

from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from tessera.allocator.allocate import Allocator
from tessera.encoder.expert_statistics import compute_usage_factor
from tessera.encoder.groups import partition_into_batches
from tessera.encoder.sensitivity import Sensitivity, compute_sensitivities
from tessera.flows.cache.run import Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.options.selection import BudgetSelection
from tessera.flows.stages.calibration import CalibratedModel
from tessera.flows.type_aliases import JsonObject
from tessera.format.accountant import compute_price
from tessera.format.digests import digest_json
from tessera.format.inventory import EXPERT
from tessera.format.plans import Assignment, parse_assignment, serialize_assignment
from tessera.gates.results import Record


def digest_assignment(assignment: Assignment) -> str:
    """Return the digest by which receipts refer to the plan `assignment`."""
    return digest_json(serialize_assignment(assignment))


def _build_allocator(calibrated: CalibratedModel, selection: BudgetSelection, workspace: Workspace) -> Allocator:
    model = calibrated.model
    recipe = calibrated.recipe
    families = selection.families
    batches = partition_into_batches(model.inventory, selection.unit_names, model.device)
    sensitivities: dict[str, Sensitivity] = {}
    for batch in batches:
        groups = calibrated.load_groups(batch)
        names = [name for group in groups for name in group.names]
        sensitivities |= zip(names, compute_sensitivities(groups, families[0], recipe), strict=True)
        workspace.report_progress(1 / len(batches))
    for name, sensitivity in sensitivities.items():
        matrix = model.inventory.matrices[name]
        if matrix.role == EXPERT:
            factor = compute_usage_factor(calibrated.hessians.output.expert_tokens[matrix.module], matrix.expert_index)
            sensitivities[name] = Sensitivity(factor * sensitivity.cell_costs, factor * sensitivity.input_cost)
    return Allocator(model.inventory, sensitivities, families, recipe.state_bits)


class CurveOutput(Record):
    """The size and the predicted KL of optimal plans, from the smallest to the largest."""

    encoded_bytes: list[int]
    predicted_kl: list[float]


@dataclass(frozen=True)
class TraceCurve(Stage[CurveOutput]):
    """Predict KL as a function of size, for the units and families of `selection`."""

    kind = "curve"
    output_type = CurveOutput

    calibrated: CalibratedModel
    selection: BudgetSelection

    def describe_inputs(self) -> JsonObject:
        return {"families": [family.name for family in self.selection.families], **self.calibrated.describe_inputs()}

    def execute(self, workspace: Workspace) -> CurveOutput:
        points = _build_allocator(self.calibrated, self.selection, workspace).trace_curve()
        return CurveOutput(encoded_bytes=[size for size, _ in points], predicted_kl=[kl for _, kl in points])


class AllocationOutput(Record):
    """`units` is the serialized plan."""

    units: dict[str, Any]
    predicted_kl: float


@dataclass(frozen=True)
class Allocate(Stage[AllocationOutput]):
    """Choose each unit's rung to minimize the predicted KL within the budget."""

    kind = "allocate"
    output_type = AllocationOutput

    calibrated: CalibratedModel
    selection: BudgetSelection

    def describe_inputs(self) -> JsonObject:
        families = [family.name for family in self.selection.families]
        return {"families": families, "budget": self.selection.budget.to_dict(), **self.calibrated.describe_inputs()}

    def execute(self, workspace: Workspace) -> AllocationOutput:
        allocator = _build_allocator(self.calibrated, self.selection, workspace)
        assignment = allocator.allocate(self.selection.budget)
        return AllocationOutput(units=serialize_assignment(assignment), predicted_kl=allocator.predict_kl(assignment))


def allocate_plan(
    run: Run, calibrated: CalibratedModel, selection: BudgetSelection
) -> tuple[Assignment, StageResult[AllocationOutput]]:
    """Run the `Allocate` stage, and return the plan in model order together with the stage's result."""
    allocation = run.run_stage(Allocate(calibrated, selection), "allocate", [calibrated.hessians])
    rungs = parse_assignment(allocation.output.units, calibrated.recipe.name)
    return {name: rungs[name] for name in calibrated.model.inventory.matrices if name in rungs}, allocation


class PriceOutput(Record):
    """`rungs` is the serialized plan. The other keys are those of `Price.to_dict`."""

    model_config = ConfigDict(extra="allow")

    rungs: dict[str, Any]


@dataclass(frozen=True)
class PricePlan(Stage[PriceOutput]):
    """Count a plan's bytes from the shapes alone."""

    kind = "price"
    output_type = PriceOutput

    model: ModelContext
    assignment: Assignment
    recipe_name: str

    def describe_inputs(self) -> JsonObject:
        plan_digest = digest_assignment(self.assignment)
        return {"source": self.model.source.digest, "recipe": self.recipe_name, "plan": plan_digest}

    def execute(self, workspace: Workspace) -> PriceOutput:
        price = compute_price(self.model.inventory, self.assignment)
        return PriceOutput(rungs=serialize_assignment(self.assignment), **price.to_dict())

    @property
    def is_reusable(self) -> bool:
        return False  # the price depends on how the source's files are laid out, which its digest does not cover
