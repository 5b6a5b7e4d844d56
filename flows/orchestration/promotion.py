"""Promotions and campaigns as Prefect flows. Evidence and cached results stay in the ledger's home, not in Prefect.

Call `server.start_server` before importing this module, because Prefect reads its settings at import.
"""

import textwrap
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING

from prefect import flow
from prefect.artifacts import create_markdown_artifact

from tessera.flows.cache.progress import get_cancellation_path
from tessera.flows.cache.run import Run, RunOutcome, describe_error, start_run
from tessera.flows.formatting.reports import format_campaign, format_promotion
from tessera.flows.options.campaigns import describe_arm, read_campaign
from tessera.flows.options.model_commands import PromoteOptions, PromotionRequest, SweepOptions, get_model_name
from tessera.flows.orchestration.tasks import execute_stage_as_task
from tessera.flows.pipelines.best import select_best_arms
from tessera.flows.type_aliases import Report

if TYPE_CHECKING:
    from tessera.flows.pipelines.comparison import PromotionInputs

# Inputs that were validated before Prefect started. They hold the user's tokens, so they must not be a flow parameter,
# which Prefect stores.
_LOADED_INPUTS: ContextVar["PromotionInputs | None"] = ContextVar("loaded_inputs", default=None)


def _create_text_artifact(key: str, text: str) -> None:
    create_markdown_artifact(textwrap.indent(text, "    "), key=key)  # a code block, so that names are not Markdown


def execute_promotion(request: PromotionRequest) -> Report:
    """Run `request` within the current flow, on this machine or on Ray, and attach the verdict as an artifact."""
    options = request.options
    if options.ray is None:
        from tessera.flows.pipelines.comparison import load_promotion_inputs  # imports torch
        from tessera.flows.pipelines.promote import run_promotion

        inputs = _LOADED_INPUTS.get() or load_promotion_inputs(request)
        with start_run(options, request.to_run_inputs(), execute_stage_as_task) as run:
            report = run_promotion(run, inputs)
    else:
        from tessera.flows.orchestration.cluster import connect_cluster

        with (
            connect_cluster(options.ray, options.device) as cluster,
            start_run(options, request.to_run_inputs()) as run,
        ):
            report = cluster.run_promotion(run, request)
    _create_text_artifact("verdict", format_promotion(report))
    return report


@flow(name="tessera-promotion", persist_result=False, validate_parameters=False)
def run_promotion_flow(request: PromotionRequest) -> Report:
    """Encode, serve and evaluate a model, and record the verdict."""
    return execute_promotion(request)


def launch_promotion_flow(request: PromotionRequest, inputs: "PromotionInputs | None") -> Report:
    """Call `run_promotion_flow` on `request`, reusing `inputs` if they have been loaded."""
    token = _LOADED_INPUTS.set(inputs)
    try:
        return run_promotion_flow(request)
    finally:
        _LOADED_INPUTS.reset(token)


def _run_arm(sweep_run: Run, arm: PromoteOptions) -> Report:
    """An arm's error becomes its row. Only cancelling the sweep itself stops the other arms."""
    progress = sweep_run.progress
    progress.raise_if_cancelled()
    row = describe_arm(arm)
    arm_name = " ".join(filter(None, row.values()))
    progress.report_status("arm", arm_name)
    try:
        report = run_promotion_flow(PromotionRequest(options=arm, sweep_run_id=sweep_run.id))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Prefect keeps the error, and its frames hold the arm's tensors
        progress.raise_if_cancelled()
        progress.report_status("arm", f"{arm_name}: {describe_error(error)}")
        return row | {"verdict": None, "error": describe_error(error)}
    row["bits_per_weight"] = next(iter(report["arms"].values()))["bits_per_weight"]
    row["source"] = report["scope"]["model"]
    return row | {key: report[key] for key in ("kl_mean", "ratio", "verdict", "reason", "checkpoint", "best", "run")}


def _run_arms_concurrently(sweep_run: Run, arms: Sequence[PromoteOptions], concurrency: int) -> list[Report]:
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            futures = [pool.submit(copy_context().run, _run_arm, sweep_run, arm) for arm in arms]
            return [future.result() for future in futures]
        except BaseException:
            get_cancellation_path(sweep_run.ledger.home, sweep_run.id).touch()  # Ctrl-C reaches only this thread
            raise


def execute_campaign(options: SweepOptions) -> Report:
    """Promote each arm of `options.campaign` as a subflow of the current flow, and attach the verdicts."""
    arms = read_campaign(options)
    model_names = ", ".join(dict.fromkeys(get_model_name(str(arm.model)) for arm in arms))
    with start_run(options, options.to_run_inputs() | {"model": model_names}) as run:
        if options.ray is None:
            rows = [_run_arm(run, arm) for arm in arms]
        else:
            from tessera.flows.orchestration.cluster import connect_cluster

            with connect_cluster(options.ray, None) as cluster:
                rows = _run_arms_concurrently(run, arms, cluster.slot_count)
        if error_count := sum("error" in row for row in rows):
            run.outcome = RunOutcome("failed", error=f"{error_count} of {len(rows)} arms reached no verdict")
    report = {"ok": not error_count, "arms": rows, **select_best_arms(rows), "run": run.id}
    _create_text_artifact("verdicts", format_campaign(report))
    return report


@flow(name="tessera-campaign", persist_result=False, validate_parameters=False)
def run_campaign_flow(options: SweepOptions) -> Report:
    """Promote every arm of a campaign."""
    return execute_campaign(options)
