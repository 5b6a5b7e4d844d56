"""The stage that records the result of `promote --target-kl`. It attests nothing: only the gate's verdict does."""

from dataclasses import dataclass, replace
from typing import Any

from tessera.flows.cache.stage import Stage, StageResult, Workspace
from tessera.flows.stages.admission import AdmittedCheckpoint
from tessera.flows.stages.verdict import VerdictOutput
from tessera.flows.type_aliases import JsonObject
from tessera.gates.results import ExactEvaluation, Record
from tessera.gates.target import combine_verdicts
from tessera.gates.verdict import Outcome, Verdict, check_kl_target


@dataclass(frozen=True)
class EvaluatedProbe:
    """A plan's checkpoint, its evaluation on the search text, and the result of `predict_upper_bound` for that."""

    admitted: AdmittedCheckpoint
    evaluation: StageResult[ExactEvaluation]
    upper_bound: float

    def to_dict(self) -> JsonObject:
        """Serialize with the keys that receipts and reports use."""
        price = self.admitted.checkpoint.compute_price().to_dict()
        return {
            "checkpoint": self.admitted.checkpoint.digest,
            **{name: price[name] for name in ("encoded_bytes", "file_bytes", "bits_per_weight")},
            **self.evaluation.output.model_dump(include={"tokens", "kl_mean", "kl_low", "kl_high"}),
            "kl_bound": self.upper_bound,
        }


@dataclass(frozen=True)
class SearchResult:
    """The probes in the order of encoding. `is_saturated` is True if one is as large as the families make useful."""

    target_kl: float
    probes: list[EvaluatedProbe]
    selected: EvaluatedProbe
    is_saturated: bool

    def describe_remedy(self) -> str:
        """Return what to change if the mean KL on the confirmation text is above the target."""
        if self.selected.upper_bound <= self.target_kl:
            return "The plan met it on the search text only. Search again with more --eval-tokens, or a lower target"
        if self.is_saturated:
            return "More bits do not lower KL in this family. Raise the target, or use a more precise --family"
        bits = max(probe.to_dict()["bits_per_weight"] for probe in self.probes)
        return f"No probe met it, up to {bits:.3f} bits per weight. Promote with more --bits"


class TargetOutput(Record):
    """The first three fields are the run's: the worse of the gate's verdict and of `confirmation`."""

    verdict: str
    reason: str
    more_tokens: int | None
    confirmation: dict[str, Any]
    probes: list[dict[str, Any]]


@dataclass(frozen=True)
class DecideTargetVerdict(Stage[TargetOutput]):
    """Check the selected plan's `evaluation` on the confirmation text against the target of `search`."""

    kind = "target_verdict"
    output_type = TargetOutput

    search: SearchResult
    evaluation: StageResult[ExactEvaluation]
    gate: StageResult[VerdictOutput]
    analysis_index: int
    per_domain: bool

    def describe_inputs(self) -> JsonObject:
        return {
            "checkpoint": self.evaluation.receipt.inputs["checkpoint"],
            "target_kl": self.search.target_kl,
            "text": self.evaluation.receipt.inputs["text"],
            "search_text": self.search.selected.evaluation.receipt.inputs["text"],
            "look": self.analysis_index,
        }

    def check_evaluation(self, evaluation: ExactEvaluation) -> Verdict:
        """Check any arm's `evaluation` on the confirmation text against the target."""
        return check_kl_target(evaluation, self.search.target_kl, self.analysis_index, per_domain=self.per_domain)

    def execute(self, workspace: Workspace) -> TargetOutput:
        confirmation = self.check_evaluation(self.evaluation.output)
        if confirmation.outcome != Outcome.PASS and self.evaluation.output.kl_mean > self.search.target_kl:
            confirmation = replace(confirmation, reason=f"{confirmation.reason}. {self.search.describe_remedy()}")
        gate = self.gate.receipt.result
        verdict = combine_verdicts(confirmation, Verdict(Outcome(gate["verdict"]), gate["reason"], gate["more_tokens"]))
        probes = [probe.to_dict() for probe in self.search.probes]
        return TargetOutput(**verdict.to_dict(), confirmation=confirmation.to_dict(), probes=probes)
