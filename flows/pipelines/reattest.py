"""The pipeline of `reattest`: repeating a release's recorded evaluation on this runtime. It encodes nothing."""

from dataclasses import dataclass
from typing import Any, cast

from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.scope import ServingScope
from tessera.errors import CheckError, InputError
from tessera.flows.cache.run import Run, start_run
from tessera.flows.cache.stage import StageResult
from tessera.flows.context import load_model_context
from tessera.flows.options.model_commands import EvalOptions
from tessera.flows.options.release_commands import ReattestOptions
from tessera.flows.pipelines.evaluate import (
    EvaluationInputs,
    load_evaluation_inputs,
    resolve_target,
    validate_checkpoint,
)
from tessera.flows.pipelines.promote import build_rtn_stage
from tessera.flows.pipelines.recorded import Baseline, RecordedEvaluation
from tessera.flows.releases.admission import resolve_attestation
from tessera.flows.releases.aliases import get_attested_release, open_release_checkpoint, renew_release
from tessera.flows.stages.reference import Teacher, prepare_teacher
from tessera.flows.stages.text import StoreText, TextResult, prepare_text, store_text
from tessera.flows.stages.verdict import Evidence, record_verdict
from tessera.flows.type_aliases import JsonObject, Report
from tessera.gates.verdict import BaselineKind, Outcome
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt
from tessera.models.devices import choose_device
from tessera.models.text.tokens import Tokens
from tessera.serving.identity import build_scope

TASK_OPTIONS = ("task_path", "task_limit", "task_chat")


@dataclass(frozen=True)
class _Reattestation:
    """The validated inputs of `reattest`.

    Attributes:
        tokens: The recorded text, or None if it is default text that must be sampled again.
        control: None for a uniform checkpoint, whose baseline is round-to-nearest.
        against: What the recorded run's --against named.
    """

    recorded: RecordedEvaluation
    checkpoint: Checkpoint
    options: EvalOptions
    inputs: EvaluationInputs
    tokens: Tokens | None
    control: Baseline | None
    against: Baseline | None

    @property
    def reused_baselines(self) -> list[str]:
        """The digests of the baselines that are not served again, because their files are not in this home."""
        baselines = (self.control, self.against)
        return [baseline.receipt.inputs["checkpoint"] for baseline in baselines if isinstance(baseline, StageResult)]


def _build_eval_options(options: ReattestOptions, recorded: RecordedEvaluation, checkpoint: Checkpoint) -> EvalOptions:
    """Combine the recorded settings with the user's `options`, which take precedence."""
    scope = ServingScope.from_dict(recorded.verdict.inputs["scope"])
    policy = recorded.policy
    if policy.engine and options.engine not in (None, policy.engine):
        raise InputError(f"The policy {policy.name} requires the {policy.engine} engine. Leave out --engine.")
    engine = options.engine or scope.runtime["engine"]
    compiled = scope.select_compiled(engine, choose_device(options.device).type)
    values: JsonObject = {"engine": engine, "mode": scope.mode, "compiled": compiled}
    if engine == scope.runtime["engine"]:  # another engine may not support several ranks
        values["ranks"] = scope.rank_count
    if not recorded.text.result["sampled"]:
        values["context_length"] = recorded.run_inputs.get("context_length")
    else:
        values["eval_tokens"] = recorded.text.result["tokens"]
    if policy.tasks:
        values["tasks"] = recorded.chain[recorded.verdict.inputs["tasks"]].inputs["tasks"]
        values |= {name: recorded.run_inputs.get(name) for name in TASK_OPTIONS}
    overridable_names = EvalOptions.model_fields.keys() - {"eval_text"}
    values |= {name: value for name, value in options.get_changed_values().items() if name in overridable_names}
    model = options.model or recorded.locate_model()
    return EvalOptions.parse(values | {"checkpoint": checkpoint.directory, "teacher": model})


def _load_reattestation(options: ReattestOptions) -> _Reattestation:
    """Find every input, and raise InputError for all that can be refused without running the model."""
    ledger = Ledger(options.home)
    release, verdict = get_attested_release(ledger, options.alias)
    checkpoint = open_release_checkpoint(ledger, release)
    recorded = RecordedEvaluation.read(ledger, verdict)
    is_default_text = recorded.text.result["sampled"]
    if is_default_text and options.eval_text:
        raise InputError(f"{options.alias} was evaluated on the default text. Leave out --eval-text.")
    eval_options = _build_eval_options(options, recorded, checkpoint)
    target = resolve_target(eval_options, recorded.policy)
    model = load_model_context(eval_options.teacher, options.device)
    if model.source.digest != (source_digest := checkpoint.manifest.provenance.source):
        raise InputError(
            f"{eval_options.teacher} is not the source of {options.alias}, which is {verdict.result['model']} "
            f"(digest {source_digest[:12]}). Give that as --model."
        )
    validate_checkpoint(checkpoint, model, eval_options.teacher, target)
    inputs = load_evaluation_inputs(model, eval_options.teacher, eval_options, target, recorded.policy)
    if inputs.task_suite:
        tasks = recorded.chain[verdict.inputs["tasks"]].inputs
        if inputs.task_suite.cache_identity != tasks["requests"]:
            raise InputError(
                f"The tasks {', '.join(tasks['tasks'])} differ from those recorded (digest {tasks['requests'][:12]}). "
                "Give the --task-path, --task-limit and --task-chat of the release's promotion."
            )

    tokens = None if options.eval_text else recorded.find_stored_tokens(checkpoint.directory)
    if tokens is None and not is_default_text:
        tokens = recorded.read_text_files(inputs.datasets, list(cast(tuple[str, ...], options.eval_text)))
    _, baseline_id, *against_ids = verdict.inputs["evaluations"]
    has_control = verdict.inputs["rival"] == BaselineKind.CONTROL
    control = recorded.find_baseline(baseline_id) if has_control else None
    against = recorded.find_baseline(against_ids[0]) if against_ids else None
    return _Reattestation(recorded, checkpoint, eval_options, inputs, tokens, control, against)


def _prepare_recorded_text(run: Run, job: _Reattestation) -> TextResult:
    recorded_text = job.recorded.text.result
    if job.tokens:
        stage = StoreText(job.tokens, recorded_text["sampled"])
        return store_text(run, stage, "evaluation", recorded_text.get("reading"))
    text = prepare_text(run, job.inputs.datasets, job.inputs.evaluation)
    if text.output.text != recorded_text["text"]:
        cause = "The recorded sample of the default text is not in this home, and sampling here gives another"
        if job.reused_baselines:
            raise InputError(
                f"{cause}, on which the baseline {job.reused_baselines[0][:12]} was never measured. "
                "Publish the release from the home that promoted it, and pull it here."
            )
        run.progress.warn(f"{cause}, which is used instead.")
    return text


def _decide_verdict(run: Run, job: _Reattestation, teacher: Teacher) -> Receipt:
    inputs = job.inputs
    recorded = job.recorded.verdict

    def evaluate_arm(arm: str, subject: Baseline) -> StageResult[Any]:
        if isinstance(subject, StageResult):
            run.progress.report_status(f"evaluate {arm}", "recorded result, as its checkpoint is not in this home")
            return subject
        return inputs.evaluate_checkpoint(run, inputs.admit_checkpoint(run, subject, arm), teacher).evaluation

    candidate = evaluate_arm("release", job.checkpoint)
    if job.control:
        baseline = evaluate_arm("control", job.control)
    else:
        stage = build_rtn_stage(teacher, job.checkpoint, inputs.scope)
        baseline = run.run_stage(stage, "evaluate round-to-nearest", [teacher.states])
    task_runner = inputs.prepare_tasks(run)
    evidence = Evidence(
        checkpoint=job.checkpoint,
        rung=recorded.inputs["rung"],
        encoder_code=recorded.inputs["encoder_code"],
        scope=build_scope(job.checkpoint.manifest, inputs.scope),
        text_digest=teacher.text.output.text,
        candidate=candidate,
        baseline=baseline,
        baseline_kind=BaselineKind(recorded.inputs["rival"]),
        released=evaluate_arm("baseline", job.against) if job.against else None,
        policy=inputs.policy,
        per_domain=not teacher.text.output.sampled,
        released_name="the baseline",
        tasks=task_runner.evaluate_checkpoint("release", job.checkpoint) if task_runner else None,
    )
    return record_verdict(run, evidence, recorded.result["model"]).receipt


def run_reattest(options: ReattestOptions) -> Report:
    """Repeat the evaluation that attests `options.alias`. After a pass, the alias depends on the new verdict.

    Raises:
        CheckError: The release is damaged or not attested, or an earlier decision overrules the new pass.
        InputError: The source model, the user's text or the tasks are absent or differ.
    """
    job = _load_reattestation(options)
    digest = job.checkpoint.digest
    # A later `reattest` reads these from this run.
    settings = job.options.model_dump(by_alias=True, include={"teacher", *TASK_OPTIONS}, exclude_defaults=True)
    with start_run(options, options.to_run_inputs() | settings) as run:
        teacher = prepare_teacher(run, job.inputs.datasets, _prepare_recorded_text(run, job))
        verdict = _decide_verdict(run, job, teacher)
        run.outcome.verdict = verdict.result["verdict"]
        run.outcome.checkpoint_digest = digest
    if run.outcome.verdict == Outcome.PASS:
        with run.ledger.lock_decisions():
            attestation = resolve_attestation(run.ledger, digest, verdict.inputs["scope"], job.inputs.policy.settings)
            if attestation.receipt_id is None:
                raise CheckError(f"{options.alias} passed again, but is not attested here: {attestation.reason}.")
            renew_release(run.ledger, options, job.checkpoint, run.ledger.store.read(attestation.receipt_id))
    return {
        "alias": options.alias,
        **verdict.result,
        **{name: verdict.inputs[name] for name in ("policy", "scope")},
        "recorded_kl_mean": job.recorded.verdict.result["kl_mean"],
        "reused_baselines": job.reused_baselines,
        "checkpoint": str(job.checkpoint.directory),
        "digest": digest,
        "receipt": verdict.id,
        **run.summarize(),
    }
