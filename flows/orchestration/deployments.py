"""The flows that Prefect's UI launches. Each form is generated from the command's option model."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from prefect import Flow, flow, get_client, serve
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType
from pydantic.fields import FieldInfo

from tessera.flows.options.base import PYTHON_ONLY_OPTIONS, Options
from tessera.flows.options.model_commands import GateOptions, PromoteOptions, SweepOptions
from tessera.flows.options.signatures import apply_signature
from tessera.flows.orchestration.promotion import (
    execute_campaign,
    execute_promotion,
    run_campaign_flow,
    run_promotion_flow,
)
from tessera.flows.pipelines.extend import resolve_request
from tessera.flows.pipelines.result_files import run_with_result_files
from tessera.flows.type_aliases import Report


def _get_form_type(field: FieldInfo) -> Any:
    return Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation


def define_form_flow[T: Options](options_type: type[T]) -> Callable[[Callable[[T], None]], Flow[..., None]]:
    """Turn a function of one `options_type` instance into a flow with a parameter for each option."""

    def decorate(implementation: Callable[[T], None]) -> Flow[..., None]:
        @wraps(implementation)
        def call(*args: Any, **kwargs: Any) -> None:
            values = dict(zip(call.__annotations__, args, strict=False)) | kwargs
            implementation(options_type.parse({name: value for name, value in values.items() if value != ""}))

        del call.__wrapped__  # Prefect would use the signature of `implementation`
        apply_signature(call, options_type, {*PYTHON_ONLY_OPTIONS, "dry_run"}, _get_form_type)
        return flow(name=f"tessera-{options_type.command}", persist_result=False, validate_parameters=False)(call)

    return decorate


def _execute_options(options: PromoteOptions | GateOptions) -> Report:
    return execute_promotion(resolve_request(options))


@define_form_flow(PromoteOptions)
def run_promote_form(options: PromoteOptions) -> None:
    """Encode, serve and evaluate a model, under a budget or at one rung. Paths are on the machine that serves this."""
    run_with_result_files(options, _execute_options)


@define_form_flow(GateOptions)
def run_gate_form(options: GateOptions) -> None:
    """Compare a plan with its byte-matched uniform control. Paths are on the machine that serves this."""
    run_with_result_files(options, _execute_options)


@define_form_flow(SweepOptions)
def run_sweep_form(options: SweepOptions) -> None:
    """Promote every arm of a campaign. Its path is on the machine that serves this."""
    execute_campaign(options)


DEPLOYED_FLOWS = {"promote": run_promote_form, "gate": run_gate_form, "sweep": run_sweep_form}


def mark_killed_runs() -> None:
    """Mark Tessera's running flow runs as crashed, which a killed process cannot do. Call it only if none is active."""
    flow_names = [run_promotion_flow.name, run_campaign_flow.name, *(form.name for form in DEPLOYED_FLOWS.values())]
    flow_filter = FlowFilter.model_validate({"name": {"any_": flow_names}})
    run_filter = FlowRunFilter.model_validate({"state": {"type": {"any_": ["RUNNING"]}}})
    with get_client(sync_client=True) as client:
        for flow_run in client.read_flow_runs(flow_filter=flow_filter, flow_run_filter=run_filter):
            client.set_flow_run_state(flow_run.id, Crashed(message="Its process was killed."), force=True)


def serve_deployments() -> None:
    """Serve DEPLOYED_FLOWS until interrupted. One run executes at a time, because each uses the whole device."""
    deployments: list[Any] = [
        deployed_flow.to_deployment(name, entrypoint_type=EntrypointType.MODULE_PATH)
        for name, deployed_flow in DEPLOYED_FLOWS.items()
    ]
    serve(*deployments, limit=1, query_seconds=2, print_starting_message=False)
