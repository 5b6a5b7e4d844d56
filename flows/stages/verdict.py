"""The stage that records a verdict, from which the ledger derives what is attested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.scope import Scope
from tessera.flows.cache.run import Annotations, Parents, Run
from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.stages.superseding import RecordedVerdict, VerdictSubject, find_superseded, list_related_verdicts
from tessera.flows.type_aliases import JsonObject
from tessera.gates.policy import CheckpointSize, Policy
from tessera.gates.results import ExactEvaluation, Record, TaskEvaluation
from tessera.gates.verdict import (
    BaselineKind,
    Outcome,
    Verdict,
    compare_domains,
    compute_confidence,
    compute_kl_ratio,
    compute_verdict,
)
from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_list


def compute_checkpoint_size(checkpoint: AnyCheckpoint, mode: str) -> CheckpointSize:
    """Return the size of `checkpoint` on disk, and in memory when it is served in `mode`."""
    if isinstance(checkpoint, ExternalCheckpoint):
        return CheckpointSize(checkpoint.file_bytes, None)
    price = checkpoint.compute_price()
    return CheckpointSize(price.file_bytes, price.resident_bytes if mode == "resident" else price.streamed_bytes)


@dataclass(frozen=True)
class Evidence:
    """The evaluations on one text that a verdict is computed from, and the rules for it.

    Attributes:
        checkpoint: The candidate.
        rung: The rung that a pass attests together with the checkpoint.
        encoder_code: The digest of the encoder's code, if there is a rung and this installation made the checkpoint.
        released: The evaluation of the checkpoint that --against names.
        per_domain: Whether each domain must meet the KL ceiling separately.
        released_name: Names the checkpoint of `released` in a reason.
        tasks: The candidate's task results.
    """

    checkpoint: Checkpoint
    rung: str | None
    encoder_code: str | None
    scope: Scope
    text_digest: str
    candidate: StageResult[ExactEvaluation]
    baseline: StageResult[Any]
    baseline_kind: BaselineKind
    released: StageResult[ExactEvaluation] | None
    policy: Policy
    per_domain: bool
    released_name: str = "the release"
    tasks: StageResult[TaskEvaluation] | None = None

    @property
    def evaluations(self) -> list[StageResult[ExactEvaluation]]:
        return [self.candidate, self.baseline, *filter(None, [self.released])]


class VerdictOutput(Record):
    """The other keys are those of `Verdict.to_dict`, the ratio to the release, and the annotations."""

    model_config = ConfigDict(extra="allow")

    verdict: str
    confidence: float
    kl_mean: float
    tokens: int
    context_length: int
    texts: list[dict[str, Any]]


@dataclass(frozen=True)
class DecideVerdict(Stage[VerdictOutput]):
    """Compare the candidate with its baseline, and apply the policy. A pass attests the checkpoint."""

    kind = "verdict"
    output_type = VerdictOutput

    evidence: Evidence
    analysis_index: int

    def describe_inputs(self) -> JsonObject:
        evidence = self.evidence
        slicing = evidence.checkpoint.manifest.slicing
        return {
            "checkpoint": evidence.checkpoint.digest,
            "rung": evidence.rung,
            "sliced_from": [slicing.whole, slicing.whole_rung] if slicing else [],
            "rival": evidence.baseline_kind.value,
            "scope": evidence.scope.to_dict(),
            "encoder_code": evidence.encoder_code,
            "text": evidence.text_digest,
            "look": self.analysis_index,
            "evaluations": [evaluation.receipt.id for evaluation in evidence.evaluations],
            "policy": evidence.policy.to_dict(),
            **({"tasks": evidence.tasks.receipt.id} if evidence.tasks else {}),
        }

    def compute_verdict(self) -> Verdict:
        """Apply the rules of `gates.verdict` to the evidence."""
        evidence = self.evidence
        released = evidence.released
        # The checkpoint that is already released does not have to be better than itself.
        is_other_release = released is not None and released.receipt != evidence.candidate.receipt
        return compute_verdict(
            evidence.candidate.output,
            evidence.baseline.output,
            evidence.baseline_kind,
            compute_checkpoint_size(evidence.checkpoint, evidence.scope.serving.mode),
            evidence.policy,
            self.analysis_index,
            released=released.output if released and is_other_release else None,
            released_name=evidence.released_name,
            per_domain=evidence.per_domain,
            tasks=evidence.tasks.output if evidence.tasks else None,
        )

    def execute(self, workspace: Workspace) -> VerdictOutput:
        candidate = self.evidence.candidate.output
        fields = self.compute_verdict().to_dict()
        if released := self.evidence.released:
            ratio = compute_kl_ratio(candidate, released.output, self.analysis_index)
            fields |= ratio.to_fields("against_ratio", "against_ratio")
        return VerdictOutput(
            **fields,
            confidence=compute_confidence(self.analysis_index),
            kl_mean=candidate.kl_mean,
            tokens=candidate.tokens,
            context_length=candidate.context_length,
            texts=compare_domains(candidate, self.evidence.baseline.output),
        )


class DecideControlVerdict(DecideVerdict):
    """A run's second verdict: on its uniform control, against round-to-nearest."""

    kind = "rung_verdict"


def _compute_analysis_index(subject: VerdictSubject, related: Sequence[RecordedVerdict]) -> int:
    """A text keeps the index of its first verdict. Each other text on which the checkpoint did not pass counts."""
    verdicts = [verdict for verdict in related if verdict.checkpoint_digest == subject.checkpoint_digest]
    if indices := [int(verdict.analysis_index) for verdict in verdicts if verdict.text_digest == subject.text_digest]:
        return min(indices)
    return 1 + len({verdict.text_digest for verdict in verdicts if verdict.outcome != Outcome.PASS})


def _find_predicted_ratio(ledger: Ledger, evidence: Evidence) -> float | None:
    """Return the encoder's predicted KL for the plan over that for its control, if this home encoded both."""
    if evidence.baseline_kind != BaselineKind.CONTROL:
        return None
    digests = [evidence.checkpoint.digest, evidence.baseline.receipt.inputs["checkpoint"]]
    rows = ledger.sql(f"SELECT checkpoint, predicted_kl FROM encodes WHERE checkpoint IN {format_sql_list(digests)}")
    plan_kl, control_kl = map({row["checkpoint"]: row["predicted_kl"] for row in rows}.get, digests)
    return plan_kl / control_kl if plan_kl and control_kl else None


def record_verdict(
    run: Run, evidence: Evidence, model_name: str, stage_type: type[DecideVerdict] = DecideVerdict
) -> StageResult[VerdictOutput]:
    """Run a verdict stage, with the analysis index and the superseded verdicts that the ledger's history gives.

    Args:
        run: The current run.
        evidence: The evaluations and the policy.
        model_name: The source model's name in the evidence.
        stage_type: Selects the receipt's kind.
    """
    subject = VerdictSubject(
        checkpoint_digest=evidence.checkpoint.digest,
        rung=evidence.rung,
        scope=evidence.scope.to_dict(),
        policy_settings=evidence.policy.settings,
        text_digest=evidence.text_digest,
        evaluation_id=evidence.candidate.receipt.id,
    )
    related = list_related_verdicts(run.ledger, subject)
    stage = stage_type(evidence, _compute_analysis_index(subject, related))
    other_run_ids = {verdict.run_id for verdict in related if verdict.text_digest == subject.text_digest} - {run.id}
    history = {
        "model": model_name,
        "predicted_ratio": _find_predicted_ratio(run.ledger, evidence),
        "attempts": len(other_run_ids),
    }
    superseded = find_superseded(run.ledger, subject, stage.compute_verdict().outcome, related)
    label = f"verdict on {evidence.rung or 'the checkpoint'}"
    parents: Parents = [*evidence.evaluations, *filter(None, [evidence.tasks])]
    return run.run_stage(stage, label, parents, Annotations(history, superseded))
