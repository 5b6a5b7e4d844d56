"""A promotion distributed over a Ray cluster whose nodes share the home.

Each task goes through the promotion's stages from the start, reuses those that are cached, and adds its own. So only
the request is sent to a node, and a task whose worker dies can be run again.
"""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import torch
from prefect import Task, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.settings import PREFECT_API_URL, temporary_settings

from tessera.errors import InputError
from tessera.flows.cache.keys import digest_software
from tessera.flows.cache.run import Run
from tessera.flows.options.model_commands import PromotionRequest
from tessera.flows.pipelines.comparison import PromotionInputs, load_promotion_inputs, prepare_comparison
from tessera.flows.pipelines.encode import AdmittedPlan
from tessera.flows.pipelines.promote import run_promotion
from tessera.flows.type_aliases import Report

if TYPE_CHECKING:
    from prefect_ray import RayTaskRunner

MAX_WORKER_RETRIES = 3
CONNECT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class RemoteRun:
    """What a node needs in order to join a run, and to compute the same bytes as the driver would."""

    run_id: str
    request: PromotionRequest
    software_digest: str
    thread_count: int  # a CPU's summation order depends on it

    def join(self) -> tuple[Run, PromotionInputs]:
        """Open the run on this node. Raise InputError if the node has other software, or another home."""
        options = self.request.options
        run = Run(self.run_id, options, self.request.sweep_run_id)
        if digest_software() != self.software_digest or not run.ledger.store.get_path(self.run_id).exists():
            raise InputError(
                f"The node {socket.gethostname()} must have the same Tessera and libraries as this machine, "
                f"and see the same directory at {options.home}."
            )
        torch.set_num_threads(self.thread_count)
        return run, load_promotion_inputs(self.request)


class ArmNames(NamedTuple):
    """`partitionable` lists the arms to be encoded without drift correction, whose groups are independent."""

    all: list[str]
    partitionable: list[str]


@task(name="prepare", cache_policy=NO_CACHE, persist_result=False)
def prepare_arms(remote_run: RemoteRun) -> ArmNames:
    """Run the stages that the arms share."""
    run, inputs = remote_run.join()
    arms = prepare_comparison(run, inputs).arms
    plans = [name for name, arm in arms.items() if isinstance(arm, AdmittedPlan)]
    return ArmNames(list(arms), [] if inputs.recipe.drift else plans)


@task(name="encode", cache_policy=NO_CACHE, persist_result=False)
def encode_partition(remote_run: RemoteRun, arm: str, partition_index: int, partition_count: int) -> None:
    """Encode one of `partition_count` partitions of the groups of `arm`."""
    run, inputs = remote_run.join()
    plan = prepare_comparison(run, inputs).arms[arm]
    assert isinstance(plan, AdmittedPlan)
    status = f"share {partition_index + 1} of {partition_count}, process {os.getpid()} on {socket.gethostname()}"
    run.progress.report_status(f"encode {arm}", status)
    if workspace := run.prepare_shared_stage(plan.encoding):
        plan.encoding.encode_partition(workspace, partition_index, partition_count)


@task(name="measure", cache_policy=NO_CACHE, persist_result=False)
def evaluate_arm(remote_run: RemoteRun, arm: str) -> None:
    """Finish the checkpoint of `arm`, and measure its KL."""
    prepare_comparison(*remote_run.join()).evaluate_arm(arm)


@task(name="promote", cache_policy=NO_CACHE, persist_result=False)
def finish_promotion(remote_run: RemoteRun) -> Report:
    """Record the verdicts, and build the report."""
    return run_promotion(*remote_run.join())


@dataclass(frozen=True)
class Cluster:
    """A connection to Ray. Each task reserves `task_resources`, and `slot_count` tasks can run at once."""

    runner: "RayTaskRunner[Any]"
    task_resources: dict[str, int]
    slot_count: int

    def _map_task[R](self, run: Run, remote_task: Task[Any, R], calls: Sequence[dict[str, Any]]) -> list[R]:
        from prefect_ray.context import remote_options

        run.progress.report_status(remote_task.name, f"{len(calls)} to do on Ray")
        with remote_options(max_retries=MAX_WORKER_RETRIES, **self.task_resources):
            futures = [self.runner.submit(remote_task, parameters) for parameters in calls]
        for future in futures:
            future.wait()  # even after one has failed, so that none writes after the run has ended
        return [future.result() for future in futures]

    def run_promotion(self, run: Run, request: PromotionRequest) -> Report:
        """Do the work of `pipelines.promote.run_promotion` for `request` on the nodes, as part of `run`."""
        node_options = request.options.model_copy(update={"home": str(run.ledger.home), "progress": False})
        node_request = request.model_copy(update={"options": node_options})
        shared = {"remote_run": RemoteRun(run.id, node_request, digest_software(), torch.get_num_threads())}
        (arms,) = self._map_task(run, prepare_arms, [shared])
        partitions = [
            shared | {"arm": arm, "partition_index": index, "partition_count": self.slot_count}
            for arm in arms.partitionable
            for index in range(self.slot_count)
        ]
        if partitions:
            self._map_task(run, encode_partition, partitions)
        self._map_task(run, evaluate_arm, [shared | {"arm": arm} for arm in arms.all])
        (report,) = self._map_task(run, finish_promotion, [shared])
        run.receipts = [run.ledger.store.read(stage["receipt"]) for stage in report["stages"]]
        run.outcome.verdict = report["verdict"]
        run.outcome.checkpoint_digest = report["digest"]
        return report


def _validate_address(address: str) -> None:
    """Ray would retry for minutes, and with an empty address it would start a cluster on every interface."""
    if find_spec("prefect_ray") is None:
        raise InputError('--ray needs the extra: run pip install ".[ray]" in the clone, here and on each node.')
    if address == "auto":
        return
    try:
        url = urlsplit(address if "//" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("it has no host and port")
        socket.create_connection((url.hostname, url.port), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address!r}: {error}. Give its head's HOST:PORT, or auto."
        ) from error


@contextmanager
def connect_cluster(address: str, device_name: str | None) -> Iterator[Cluster]:
    """Connect to the Ray cluster at `address`. Each task takes one GPU, unless there is none or `device_name` is cpu.

    Raises:
        InputError: The cluster is unreachable, or its nodes cannot reach Prefect's server.
    """
    _validate_address(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from prefect_ray import RayTaskRunner

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints on standard output when a worker dies
            ray.init(address, log_to_driver=False, logging_level="error")
            stack.callback(ray.shutdown)
        nodes = [node for node in ray.nodes() if node["Alive"]]
        api_url = str(get_client(sync_client=True).api_url)
        has_remote_nodes = {node["NodeManagerHostname"] for node in nodes} != {socket.gethostname()}
        if has_remote_nodes and urlsplit(api_url).hostname in ("127.0.0.1", "localhost"):
            raise InputError(
                "Nodes on other machines cannot reach Prefect here. Set PREFECT_API_URL to a server that they can."
            )
        stack.enter_context(temporary_settings({PREFECT_API_URL: api_url}))  # or each node would start its own server

        gpu_count = sum(int(node["Resources"].get("GPU", 0)) for node in nodes)
        if gpu_count and device_name != "cpu":
            task_resources = {"num_gpus": 1}
            slot_count = gpu_count
        else:
            cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in nodes]
            cpus_per_task = max(min(torch.get_num_threads(), max(cpu_counts)), 1)
            task_resources = {"num_cpus": cpus_per_task}
            slot_count = sum(count // cpus_per_task for count in cpu_counts)
        yield Cluster(stack.enter_context(RayTaskRunner(address)), task_resources, max(slot_count, 1))
