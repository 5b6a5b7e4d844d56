"""Stages as Prefect tasks, so that its UI shows their dependencies, logs and retries."""

import errno
import logging
from contextlib import suppress
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import MissingContextError

from tessera.flows.cache.progress import RUN_LOGGER
from tessera.flows.cache.run import Annotations, Parents, Run, execute_stage
from tessera.flows.cache.stage import Stage, StageResult

# What a home or a model on a network file system can raise briefly. Every other error would recur.
TRANSIENT_ERRNOS = frozenset({errno.EAGAIN, errno.EIO, errno.ESTALE, errno.ETIMEDOUT})
RETRY_DELAYS_SECONDS = [1.0, 10.0]


class _PrefectLogHandler(logging.Handler):
    """Copies a run's log to the current Prefect task or flow."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, record.getMessage())


RUN_LOGGER.addHandler(_PrefectLogHandler())


def _is_transient_failure(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, OSError) and state.data.errno in TRANSIENT_ERRNOS


# The ledger is the cache. Prefect's own hashes tensors slowly, and misses a file that changed under the same path.
@task(
    task_run_name="{label}",
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(RETRY_DELAYS_SECONDS),
    retry_delay_seconds=RETRY_DELAYS_SECONDS,
    retry_condition_fn=_is_transient_failure,
)
def run_stage_task(
    run: Run, stage: Stage[Any], label: str, parents: Parents, annotations: Annotations
) -> StageResult[Any]:
    """Reuse or execute a stage. Prefect derives the dependency graph from the results in `stage` and `parents`."""
    return execute_stage(run, stage, label, parents, annotations)


def execute_stage_as_task(
    run: Run, stage: Stage[Any], label: str, parents: Parents, annotations: Annotations
) -> StageResult[Any]:
    """Call `execute_stage` in a task that is named after the stage's kind."""
    return run_stage_task.with_options(name=stage.kind)(run, stage, label, parents, annotations)
