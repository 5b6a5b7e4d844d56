"""The pipeline of `promote` and `gate`: evaluate every arm, record the verdicts, and build the report."""

from collections.abc import Sequence
from typing import Any

from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.scope import ServingScope
from tessera.flows.cache.run import Parents, Run
from tessera.flows.cache.stage import StageResult
from tessera.flows.options.model_commands import PromoteOptions
from tessera.flows.pipelines.best import select_best_checkpoint
from tessera.flows.pipelines.comparison import (
    CONTROL_ARM,
    PLAN_ARM,
    RUNG_ARM,
    UNIFORM_ARM,
    PromotionInputs,
    prepare_comparison,
)
from tessera.flows.stages.admission import find_represented_rung
from tessera.flows.stages.external import describe_checkpoint
from tessera.flows.stages.reference import EvaluateRtn, Teacher
from tessera.flows.stages.target import DecideTargetVerdict, SearchResult
from tessera.flows.stages.tasks import describe_tasks
from tessera.flows.stages.verdict import (
    DecideControlVerdict,
    DecideVerdict,
    Evidence,
    VerdictOutput,
    compute_checkpoint_size,
    record_verdict,
)
from tessera.flows.type_aliases import Report
from tessera.format.plans import get_uniform_rung
from tessera.gates.baselines import select_rtn_quantizer
from tessera.gates.results import ExactEvaluation, TaskEvaluation
from tessera.gates.verdict import BaselineKind, Outcome
from tessera.ledger.analysis.units import list_costliest_units
from tessera.ledger.identity import digest_encoder_code
from tessera.ledger.ledger import Ledger
from tessera.ledger.sql.index import format_sql_list
from tessera.ledger.storage.receipts import Receipt
from tessera.serving.identity import build_scope


def _describe_checkpoint_arm(checkpoint: Checkpoint, mode: str) -> Report:
    rung = get_uniform_rung(checkpoint.manifest.rungs)
    return {
        "checkpoint": str(checkpoint.directory),
        "digest": checkpoint.digest,
        "rung": rung and str(rung),
        **checkpoint.compute_price().to_dict(),
        **compute_checkpoint_size(checkpoint, mode).to_dict(),
    }


def build_rtn_stage(teacher: Teacher, checkpoint: Checkpoint, scope: ServingScope) -> EvaluateRtn:
    """Build the stage that evaluates the baseline of the uniform `checkpoint` against `teacher`, in `scope`."""
    manifest = checkpoint.manifest
    rung = next(iter(manifest.rungs.values()))
    slicing = manifest.slicing
    encoded_bytes = slicing.whole_encoded_bytes if slicing else checkpoint.compute_price().encoded_bytes
    quantizer = select_rtn_quantizer(manifest.matrices.values(), encoded_bytes)
    return EvaluateRtn(teacher, sorted(manifest.matrices), quantizer, rung.family, scope)


def _list_standings(ledger: Ledger, verdicts: Sequence[Receipt], policy_settings: Report) -> list[Report]:
    """Return the current status of the subjects of `verdicts`, in their scope and under their policy."""
    subjects = [verdict.inputs[name] or "" for verdict in verdicts for name in ("checkpoint", "rung")]
    rows = ledger.sql(f"FROM standings WHERE subject IN {format_sql_list(subjects)} ORDER BY subject")
    verdict_ids = {verdict.id for verdict in verdicts}
    return [
        {
            "kind": "checkpoint" if row["subject"] == row["checkpoint"] else "rung",
            **{name: row[name] for name in ("subject", "status", "verdict", "reason", "receipt")},
            "is_other_verdict": row["receipt"] not in verdict_ids,
        }
        for row in rows
        if row["scope"] == verdicts[0].inputs["scope"] and row["policy_settings"] == policy_settings
    ]


class _Promotion:
    """The measurements and verdicts of the arms of one run.

    Attributes:
        rows: The report's row for each arm, and for round-to-nearest.
        verdicts: The verdict on each arm that has one. The first is the candidate's.
    """

    def __init__(self, run: Run, inputs: PromotionInputs) -> None:
        self.run = run
        self.inputs = inputs
        self.comparison = prepare_comparison(run, inputs)
        self.checkpoints: dict[str, Checkpoint] = {}
        self.evaluations: dict[str, StageResult[ExactEvaluation]] = {}
        self.tasks: dict[str, StageResult[TaskEvaluation] | None] = {}
        self.rows: dict[str, Report] = {}
        self.verdicts: dict[str, StageResult[VerdictOutput]] = {}

    def measure_arms(self, arms: Sequence[str]) -> None:
        """Encode each of `arms` that is a plan, then measure the KL of each, and then run any tasks."""
        comparison = self.comparison
        self.checkpoints |= {arm: comparison.build_arm(arm).checkpoint for arm in arms if arm in comparison.arms}
        self.evaluations |= {arm: comparison.evaluate_arm(arm) for arm in arms}
        self.tasks |= {arm: comparison.evaluate_tasks(arm) for arm in arms}
        for arm in arms:
            if arm in self.checkpoints:
                row = _describe_checkpoint_arm(self.checkpoints[arm], self.inputs.evaluation.target.mode)
            else:
                row = describe_checkpoint(comparison.external_arms[arm])
            self.rows[arm] = row | self.evaluations[arm].output.summarize() | describe_tasks(self.tasks[arm])

    def decide_arm(
        self, arm: str, baseline: StageResult[Any], baseline_kind: BaselineKind, stage_type: type[DecideVerdict]
    ) -> None:
        """Record a verdict of `stage_type` on `arm`, against the evaluation `baseline` of `baseline_kind`."""
        inputs = self.inputs
        settings = inputs.evaluation
        checkpoint = self.checkpoints[arm]
        scope = build_scope(checkpoint.manifest, settings.scope)
        is_plan = baseline_kind == BaselineKind.CONTROL
        rung = None if is_plan else find_represented_rung(inputs.model.inventory, checkpoint)
        evidence = Evidence(
            checkpoint=checkpoint,
            rung=rung,
            encoder_code=digest_encoder_code() if rung and scope.encoder == inputs.encoder_identity else None,
            scope=scope,
            text_digest=self.comparison.text.output.text,
            candidate=self.evaluations[arm],
            baseline=baseline,
            baseline_kind=baseline_kind,
            released=self.evaluations.get(inputs.against_arm),
            policy=settings.policy,
            per_domain=settings.uses_text_files,
            released_name=inputs.against_name,
            tasks=self.tasks[arm],
        )
        verdict = self.verdicts[arm] = record_verdict(self.run, evidence, settings.model_name, stage_type)
        self.rows[arm] |= {name: verdict.receipt.result[name] for name in ("verdict", "reason")}

    def decide_uniform_arm(self, arm: str, stage_type: type[DecideVerdict]) -> None:
        """Record a verdict of `stage_type` on `arm`, which has one rung, against round-to-nearest."""
        stage = build_rtn_stage(self.comparison.teacher, self.checkpoints[arm], self.inputs.evaluation.scope)
        baseline = self.run.run_stage(stage, "evaluate round-to-nearest", [self.comparison.teacher.states])
        self.rows[BaselineKind.ROUND_TO_NEAREST.value] = {
            "rounding": str(stage.quantizer),
            "bits_per_weight": 8 * baseline.output.encoded_bytes / self.rows[arm]["weights"],
            **baseline.output.summarize(),
        }
        self.decide_arm(arm, baseline, BaselineKind.ROUND_TO_NEAREST, stage_type)

    def decide_control(self) -> None:
        """Judge the control if that can attest its rung, or if the plan did not pass.

        Only a single rung can pass without a control of its own, so the lower rate replaces a control of two rates.
        """
        control = self.checkpoints[CONTROL_ARM]
        rungs = control.manifest.rungs
        has_plan_passed = self.verdicts[PLAN_ARM].output.verdict == Outcome.PASS
        is_within_ceiling = self.evaluations[CONTROL_ARM].output.kl_mean <= self.inputs.evaluation.policy.kl_ceiling
        needs_alternative = is_within_ceiling and not has_plan_passed
        if get_uniform_rung(rungs):
            is_useful = needs_alternative or find_represented_rung(self.inputs.model.inventory, control)
            if is_useful and control.digest != self.checkpoints[PLAN_ARM].digest:
                self.decide_uniform_arm(CONTROL_ARM, DecideControlVerdict)
        elif needs_alternative and len({rung.family for rung in rungs.values()}) == 1:
            assert self.comparison.calibrated is not None
            lower_rung = min(rungs.values(), key=lambda rung: rung.q256)
            self.comparison.add_plan(UNIFORM_ARM, self.comparison.calibrated, dict.fromkeys(rungs, lower_rung))
            self.measure_arms([UNIFORM_ARM])
            self.decide_uniform_arm(UNIFORM_ARM, DecideControlVerdict)

    def confirm_target(self, search: SearchResult) -> Report:
        """Check the candidate against the target of `search`, and return the keys that this changes in the report."""
        arm, gate = next(iter(self.verdicts.items()))
        analysis_index = 1 + len(self.inputs.request.added_token_counts)
        per_domain = self.inputs.evaluation.uses_text_files
        stage = DecideTargetVerdict(search, self.evaluations[arm], gate, analysis_index, per_domain)
        parents: Parents = [gate, self.evaluations[arm], *(probe.evaluation for probe in search.probes)]
        receipt = self.run.run_stage(stage, "confirm the target", parents).receipt
        for name in self.verdicts:
            self.rows[name]["target_verdict"] = stage.check_evaluation(self.evaluations[name].output).outcome.value
        result = dict(receipt.result)
        target = {"kl": search.target_kl, **result.pop("confirmation"), "probes": result.pop("probes")}
        return result | {"target": target | {"receipt": receipt.id}}

    def build_report(self) -> Report:
        """Return the report, in which the verdict is the gate's."""
        inputs = self.inputs
        options = inputs.request.options
        verdicts = [verdict.receipt for verdict in self.verdicts.values()]
        candidate = self.checkpoints[next(iter(self.verdicts))]
        standings = _list_standings(self.run.ledger, verdicts, inputs.evaluation.policy.settings)
        attested = [row for row in standings if row["status"] == "attested"]
        is_existing = isinstance(inputs.candidate, Checkpoint)
        # `release` refuses a checkpoint with extra files.
        releasable_rows = {arm: self.rows[arm] for arm in self.verdicts if not self.checkpoints[arm].extra_files}
        return {
            **verdicts[0].result,
            **{name: verdicts[0].inputs[name] for name in ("look", "policy", "scope")},
            "model": inputs.request.model,
            "checkpoint": str(candidate.directory),
            "digest": candidate.digest,
            "against": options.against,
            "source_file_bytes": inputs.model.source.file_bytes,
            "file_bytes": candidate.compute_price().file_bytes,
            "arms": self.rows,
            "attested": {
                f"{kind}s": [row["subject"] for row in attested if row["kind"] == kind]
                for kind in ("checkpoint", "rung")
            },
            "standings": standings,
            "costliest_units": list_costliest_units(self.run.ledger, verdicts[0]),
            "best": select_best_checkpoint(releasable_rows, standings, options.policy),
            "omitted_files": [] if is_existing else inputs.model.source.list_omitted_files(),
            "receipt": verdicts[0].id,
            **self.run.summarize(),
        }


def run_promotion(run: Run, inputs: PromotionInputs) -> Report:
    """Compare a plan with its uniform control, and a uniform checkpoint with round-to-nearest.

    `promote` also records a verdict on a plan's control, which can attest the control's rung. `gate` does not.

    Args:
        run: A run that was started for `inputs.request`.
        inputs: The result of `load_promotion_inputs`.
    """
    promotion = _Promotion(run, inputs)
    comparison = promotion.comparison
    promotion.measure_arms([*comparison.arms, *comparison.external_arms])
    if RUNG_ARM in comparison.arms:
        promotion.decide_uniform_arm(RUNG_ARM, DecideVerdict)
    else:
        promotion.decide_arm(PLAN_ARM, promotion.evaluations[CONTROL_ARM], BaselineKind.CONTROL, DecideVerdict)
        if isinstance(inputs.request.options, PromoteOptions):
            promotion.decide_control()
    target_fields = promotion.confirm_target(comparison.search) if comparison.search else {}
    report = promotion.build_report() | target_fields
    run.outcome.verdict = report["verdict"]
    run.outcome.checkpoint_digest = report["digest"]
    return report
