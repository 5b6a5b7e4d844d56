"""The stages that record that a checkpoint is readable, and that it or a plan is servable."""

from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict

from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target, load_runtime_contract, validate_servable
from tessera.flows.cache.run import Annotations, Parents, Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.context import ModelContext
from tessera.flows.stages.planning import PricePlan, digest_assignment
from tessera.flows.type_aliases import JsonObject
from tessera.format.digests import digest_json
from tessera.format.inventory import LAYER, Inventory
from tessera.format.plans import Assignment, get_uniform_rung
from tessera.gates.results import Record


def find_represented_rung(inventory: Inventory, checkpoint: Checkpoint) -> str | None:
    """Return the rung that `checkpoint` is evidence for: the one that all layer matrices, and no others, are at.

    Rank slices represent no rung, since they record a ladder's terminal as a rung of its own.
    """
    manifest = checkpoint.manifest
    rung = get_uniform_rung(manifest.rungs)
    is_complete = manifest.rungs.keys() == set(inventory.layer_matrix_names) and manifest.slicing is None
    return str(rung) if rung and is_complete else None


class VerificationOutput(Record):
    """The other keys are those of the checkpoint's price and provenance. `rung` is set only with its own source."""

    model_config = ConfigDict(extra="allow")

    level: Literal["readable"]
    structure: str
    weights_digest: str
    rung: str | None = None


@dataclass(frozen=True)
class VerifyCheckpoint(Stage[VerificationOutput]):
    """Record what opening the checkpoint has established: that every byte matches its digest."""

    kind = "verify"
    output_type = VerificationOutput

    checkpoint: Checkpoint
    source_digest: str
    source_revision: str | None
    source_file_bytes: int
    rung: str | None

    @property
    def is_own_source(self) -> bool:
        return self.checkpoint.manifest.provenance.source == self.source_digest

    def describe_inputs(self) -> JsonObject:
        revision = {"revision": self.source_revision} if self.source_revision else {}
        return {"checkpoint": self.checkpoint.digest, "source": self.source_digest, **revision}

    def execute(self, workspace: Workspace) -> VerificationOutput:
        manifest = self.checkpoint.manifest
        details: JsonObject = self.checkpoint.compute_price().to_dict() | manifest.provenance.to_dict()
        if self.is_own_source:
            details |= {"rung": self.rung, "source_file_bytes": self.source_file_bytes}
        return VerificationOutput(
            level="readable", structure=manifest.structure, weights_digest=manifest.weights_digest, **details
        )


def build_verification(model: ModelContext, checkpoint: Checkpoint) -> VerifyCheckpoint:
    """Build the stage that verifies `checkpoint`. `model` is its source, or the teacher that it is evaluated with."""
    rung = find_represented_rung(model.inventory, checkpoint)
    return VerifyCheckpoint(checkpoint, model.source.digest, model.source.revision, model.source.file_bytes, rung)


def verify_checkpoint(
    run: Run, stage: VerifyCheckpoint, model_name: str, arm: str, parents: Parents = ()
) -> StageResult[VerificationOutput]:
    """Run `stage`, and record `model_name` if that model is the checkpoint's source. `arm` labels the stage."""
    annotations = Annotations({"model": model_name} if stage.is_own_source else {})
    return run.run_stage(stage, f"verify {arm}", parents, annotations)


class AdmissionOutput(Record):
    level: Literal["servable"]


type AdmissionResult = StageResult[AdmissionOutput]


def _describe_target(target: Target) -> JsonObject:
    return {"target": target.to_dict(), "contract": digest_json(load_runtime_contract())}


@dataclass(frozen=True)
class AdmitPlan(Stage[AdmissionOutput]):
    """Check before encoding that the target has a route for each rung, and that each module can be replaced."""

    kind = "admit"
    output_type = AdmissionOutput

    model: ModelContext
    assignment: Assignment
    target: Target

    def describe_inputs(self) -> JsonObject:
        plan_digest = digest_assignment(self.assignment)
        return {"plan": plan_digest, "source": self.model.source.digest, **_describe_target(self.target)}

    def execute(self, workspace: Workspace) -> AdmissionOutput:
        validate_servable(self.assignment, self.target)
        matrices = self.model.inventory.matrices
        self.model.layerwise_model.validate_replaceable(
            [name for name in self.assignment if matrices[name].role == LAYER]
        )
        return AdmissionOutput(level="servable")


def admit_plan(run: Run, stage: AdmitPlan, recipe_name: str, arm: str, parents: Parents = ()) -> AdmissionResult:
    """Price the plan of `stage` under the recipe `recipe_name`, and then run `stage`. `arm` labels both."""
    price = run.run_stage(PricePlan(stage.model, stage.assignment, recipe_name), f"price {arm}", parents)
    return run.run_stage(stage, f"admit {arm}", [price])


@dataclass(frozen=True)
class AdmitCheckpoint(Stage[AdmissionOutput]):
    """Check that the target has a route for each rung of a written checkpoint."""

    kind = "admit"
    output_type = AdmissionOutput

    verification: VerifyCheckpoint
    target: Target

    def describe_inputs(self) -> JsonObject:
        return self.verification.describe_inputs() | _describe_target(self.target)

    def execute(self, workspace: Workspace) -> AdmissionOutput:
        validate_servable(self.verification.checkpoint.manifest.rungs, self.target)
        return AdmissionOutput(level="servable")


@dataclass(frozen=True)
class AdmittedCheckpoint:
    """A checkpoint that is readable and servable. `arm` is its name in logs and reports."""

    arm: str
    checkpoint: Checkpoint
    admission: AdmissionResult


def admit_checkpoint(
    run: Run, stage: AdmitCheckpoint, model_name: str, arm: str, parents: Parents = ()
) -> AdmittedCheckpoint:
    """Verify the checkpoint of `stage` as `verify_checkpoint` does, and then run `stage`."""
    verification = verify_checkpoint(run, stage.verification, model_name, arm, parents)
    admission = run.run_stage(stage, f"admit written {arm}", [verification])
    return AdmittedCheckpoint(arm, stage.verification.checkpoint, admission)
