"""The stages that record an external checkpoint and measure its KL.

Such a checkpoint gets no `verify` receipt and no verdict, and the ledger derives every standing from those.
"""

from dataclasses import dataclass

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.contracts.runtime import Target
from tessera.contracts.scope import ServingScope
from tessera.flows.cache.run import Annotations, Parents, Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.stages.reference import Teacher
from tessera.flows.stages.serving import ServedCheckpoint, get_max_sequence_length, measure_served_kl
from tessera.flows.type_aliases import JsonObject, Report
from tessera.gates.results import ExactEvaluation, Record


class ExternalDescription(Record):
    name: str
    format: str
    file_bytes: int


@dataclass(frozen=True)
class DescribeExternal(Stage[ExternalDescription]):
    """Record the name, the format and the size under the checkpoint's digest."""

    kind = "external"
    output_type = ExternalDescription

    checkpoint: ExternalCheckpoint
    name: str

    def describe_inputs(self) -> JsonObject:
        return {"checkpoint": self.checkpoint.digest}

    def execute(self, workspace: Workspace) -> ExternalDescription:
        return ExternalDescription(name=self.name, format=self.checkpoint.format, file_bytes=self.checkpoint.file_bytes)


@dataclass(frozen=True)
class EvaluateExternal(Stage[ExactEvaluation]):
    """Measure the served KL in prefill and in decoding. There is no census, since no kernel is Tessera's."""

    kind = "evaluate"
    output_type = ExactEvaluation

    served: ServedCheckpoint
    teacher: Teacher

    def describe_inputs(self) -> JsonObject:
        checkpoint = {"checkpoint": self.served.checkpoint.digest}
        return checkpoint | self.teacher.describe_inputs() | self.served.scope.to_dict()

    def execute(self, workspace: Workspace) -> ExactEvaluation:
        return measure_served_kl(self.served.engine, self.teacher, workspace.report_progress)[0]


def record_external(run: Run, checkpoint: ExternalCheckpoint, arm: str) -> StageResult[ExternalDescription]:
    """Run the `DescribeExternal` stage for `checkpoint`. `arm` labels the stage."""
    return run.run_stage(DescribeExternal(checkpoint, checkpoint.name), f"describe {arm}")


def describe_checkpoint(checkpoint: AnyCheckpoint) -> Report:
    """Return the keys of a report that identify `checkpoint`."""
    identity: Report = {"checkpoint": str(checkpoint.directory), "digest": checkpoint.digest}
    if isinstance(checkpoint, ExternalCheckpoint):
        identity |= {"name": checkpoint.name, "format": checkpoint.format, "file_bytes": checkpoint.file_bytes}
    return identity


def evaluate_external(
    run: Run,
    checkpoint: ExternalCheckpoint,
    arm: str,
    target: Target,
    scope: ServingScope,
    teacher: Teacher,
    model_name: str,
) -> StageResult[ExactEvaluation]:
    """Record `checkpoint`, serve it, and measure its KL.

    Args:
        run: The current run.
        checkpoint: The checkpoint to serve.
        arm: Its name in logs.
        target: The engine and its settings.
        scope: The identity of that runtime.
        teacher: The source's predictions on the evaluation text.
        model_name: The source's name in the evidence.
    """
    parents: Parents = [record_external(run, checkpoint, arm), teacher.states]
    with ServedCheckpoint(run, arm, checkpoint, target, scope, get_max_sequence_length(teacher)) as served:
        stage = EvaluateExternal(served, teacher)
        return run.run_stage(stage, f"evaluate {arm}", parents, Annotations({"model": model_name}))
