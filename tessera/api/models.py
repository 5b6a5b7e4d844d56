"""The commands that take a source model. Each returns what the command prints with --json.

The pipelines import torch and the flows import Prefect, so each is imported after the options are validated.
"""

from tessera.checkpoint.reader import Checkpoint
from tessera.flows.options.campaigns import read_campaign
from tessera.flows.options.model_commands import (
    EncodeOptions,
    EvalOptions,
    GateOptions,
    PlanOptions,
    PriceOptions,
    PromoteOptions,
    ScreenOptions,
    SweepOptions,
)
from tessera.flows.options.selection import FixedSelection, select_units
from tessera.flows.options.signatures import bind_options
from tessera.flows.options.subjects import load_subject
from tessera.flows.orchestration.server import start_server
from tessera.flows.type_aliases import Report, StrPath
from tessera.format.accountant import compute_price
from tessera.home import resolve_home, validate_home_disk_space
from tessera.models.source import SourceModel


def _start_prefect(home: StrPath | None) -> None:
    validate_home_disk_space(resolve_home(home))  # on a full disk Prefect's server hangs without a message
    start_server(home)


def _launch_promotion(options: PromoteOptions | GateOptions) -> Report:
    from tessera.flows.pipelines.extend import resolve_request

    request = resolve_request(options)
    from tessera.flows.pipelines.comparison import load_promotion_inputs

    # Bad input is refused before Prefect has to start. With Ray a node does that, since only it may have the device.
    inputs = load_promotion_inputs(request) if options.ray is None else None
    _start_prefect(options.home)
    from tessera.flows.orchestration.promotion import launch_promotion_flow

    return launch_promotion_flow(request, inputs)


@bind_options(PromoteOptions)
def promote(options: PromoteOptions) -> Report:
    """Encode a model, serve it, measure its KL, and record whether it is attested.

    Give one of `bits`, `size`, `memory`, `target_kl`, `rung`, `plan` and `checkpoint`, or `extend` an inconclusive run.
    """
    from tessera.flows.pipelines.result_files import run_with_result_files

    return run_with_result_files(options, _launch_promotion)


@bind_options(GateOptions)
def gate(options: GateOptions) -> Report:
    """Compare a per-layer plan with its byte-matched uniform control, or `extend` an inconclusive run."""
    from tessera.flows.pipelines.result_files import run_with_result_files

    return run_with_result_files(options, _launch_promotion)


@bind_options(SweepOptions)
def sweep(options: SweepOptions) -> Report:
    """Promote every arm of a campaign."""
    arms = read_campaign(options)
    if options.dry_run:
        from tessera.flows.pipelines.estimates import estimate_campaign

        return estimate_campaign(arms)
    _start_prefect(options.home)
    from tessera.flows.orchestration.promotion import run_campaign_flow

    return run_campaign_flow(options)


@bind_options(PlanOptions)
def plan(options: PlanOptions) -> Report:
    """Allocate per-unit bit rates to minimize the predicted KL within a budget, and write the plan.

    Give one of `bits`, `size` and `memory`.
    """
    from tessera.flows.pipelines.encode import run_plan

    return run_plan(options)


@bind_options(PriceOptions)
def price(options: PriceOptions) -> Report:
    """Count the bytes of a `rung`, a `plan` or a `ladder` from the model's shapes alone."""
    subject = load_subject(options)
    assert not isinstance(subject, Checkpoint)
    source = SourceModel(str(options.model))
    from tessera.models.structure import build_inventory

    inventory = build_inventory(source)
    selection = select_units(subject, inventory)
    assert isinstance(selection, FixedSelection)
    return {"source_file_bytes": source.file_bytes, **compute_price(inventory, selection.assignment).to_dict()}


@bind_options(EncodeOptions)
def encode(options: EncodeOptions) -> Report:
    """Write a checkpoint, without evaluating it.

    Give one of `bits`, `size`, `memory`, `rung`, `plan` and `ladder`.
    """
    from tessera.flows.pipelines.encode import run_encode

    return run_encode(options)


@bind_options(ScreenOptions)
def screen(options: ScreenOptions) -> Report:
    """Compare recipes and rungs on some layers by their output error. This attests nothing."""
    from tessera.flows.pipelines.screen import run_screen

    return run_screen(options)


@bind_options(EvalOptions)
def eval(options: EvalOptions) -> Report:
    """Serve a checkpoint and measure its KL from a teacher. With a `policy`, also check that policy's limits."""
    from tessera.flows.pipelines.evaluate import run_eval
    from tessera.flows.pipelines.result_files import run_with_result_files

    return run_with_result_files(options, run_eval)
