"""A run: stages that each append a receipt to the ledger, and that are reused when their cache key is on record."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tessera.errors import Cancelled, TesseraError
from tessera.flows.cache.directories import (
    IN_PROGRESS_SUFFIX,
    digest_stage_files,
    get_stage_directory,
    has_intact_files,
    lock_stage,
)
from tessera.flows.cache.keys import digest_software, get_library_versions
from tessera.flows.cache.progress import Progress
from tessera.flows.cache.stage import Stage, StageResult, Workspace, build_disk_full_error
from tessera.flows.options.base import RunOptions
from tessera.flows.type_aliases import JsonObject
from tessera.format.digests import digest_json
from tessera.gates.results import Record
from tessera.home import CACHE_DIRECTORY_NAME, create_home
from tessera.ledger.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt

type Parents = Sequence[StageResult[Any]]
type StageExecutor = Callable[["Run", Stage[Any], str, Parents, "Annotations"], StageResult[Any]]


@dataclass(frozen=True)
class Annotations:
    """Context that a new receipt records, but that is not an input: a reused receipt keeps its own.

    Attributes:
        result: Additional keys for the receipt's result, such as the name that the user gave the model.
        supersedes: The ids of the decisions that the receipt replaces.
    """

    result: JsonObject = field(default_factory=dict)
    supersedes: Sequence[str] = ()


@dataclass
class RunOutcome:
    """The result of a `run_end` receipt."""

    status: str = "done"
    verdict: str | None = None
    checkpoint_digest: str | None = None
    error: str | None = None

    def to_dict(self) -> JsonObject:
        """Serialize the fields that are set."""
        values = {"status": self.status, "verdict": self.verdict, "checkpoint": self.checkpoint_digest}
        return {name: value for name, value in (values | {"error": self.error}).items() if value is not None}


def _prepare_directory(run: "Run", directory: Path, is_recorded: bool) -> None:
    """Mark `directory` as in progress. Files that were modified after their stage ended are moved away, not deleted."""
    marker = directory.with_suffix(IN_PROGRESS_SUFFIX)
    if is_recorded and directory.exists() and not marker.exists():
        backup = directory.rename(f"{directory}.changed-{run.id[:12]}")
        run.progress.warn(f"Files in {directory} were changed, so they are made again. The old ones are in {backup}.")
    marker.touch()
    directory.mkdir(exist_ok=True)


def _compute_receipt(
    run: "Run", stage: Stage[Any], label: str, parents: Parents, annotations: Annotations, directory: Path
) -> Receipt:
    started = time.monotonic()
    recorded = run.ledger.find_stage_receipt(directory.name)
    if recorded and stage.is_reusable and has_intact_files(run.ledger.home, recorded):
        run.progress.report_status(label, "reused")
        return recorded

    _prepare_directory(run, directory, recorded is not None)
    with run.progress.track_stage(label) as report_progress:
        workspace = Workspace(directory, report_progress)
        result = stage.execute(workspace).to_dict() | annotations.result
    shutil.rmtree(workspace.scratch_directory, ignore_errors=True)
    files = digest_stage_files(directory)
    with suppress(OSError):
        directory.rmdir()  # succeeds only if the stage wrote no file
    seconds = round(time.monotonic() - started, 3)
    run.progress.report_status(label, f"{seconds:.1f} s")

    if recorded and digest_json([recorded.result, recorded.files]) == digest_json([result, files]):
        return recorded
    receipt = Receipt(
        kind=stage.kind,
        inputs=stage.describe_inputs() | {"software": digest_software()},
        result=result,
        run=run.id,
        key=directory.name,
        parents=[parent.receipt.id for parent in parents],
        files=files,
        seconds=seconds,
        supersedes=list(annotations.supersedes),
    )
    return run.ledger.append(receipt)


def execute_stage(
    run: "Run", stage: Stage[Any], label: str, parents: Parents, annotations: Annotations
) -> StageResult[Any]:
    """Reuse or execute `stage` under its lock. If it reproduces the recorded result, the recorded receipt is kept.

    `Run.run_stage` documents the parameters.
    """
    directory = get_stage_directory(run.ledger.home, stage.compute_cache_key())
    with lock_stage(directory, run.progress.raise_if_cancelled):
        receipt = _compute_receipt(run, stage, label, parents, annotations, directory)
        directory.with_suffix(IN_PROGRESS_SUFFIX).unlink(missing_ok=True)
    return StageResult(receipt, directory, stage.output_type)


class Run:
    """A run that has started, in this process or on another node.

    Args:
        run_id: The id of the run's first receipt.
        options: Select the home, and whether progress is printed.
        sweep_run_id: The sweep that the run is an arm of.
        executor: `execute_stage`, or a function that calls it, such as a Prefect task.
    """

    def __init__(
        self, run_id: str, options: RunOptions, sweep_run_id: str | None = None, executor: StageExecutor = execute_stage
    ) -> None:
        self.id = run_id
        self.ledger = Ledger(options.home)
        self.progress = Progress(options.progress, self.ledger.home, [run_id, *filter(None, [sweep_run_id])])
        self.receipts: list[Receipt] = []
        self.outcome = RunOutcome()
        self._executor = executor

    def run_stage[Output: Record](
        self, stage: Stage[Output], label: str, parents: Parents = (), annotations: Annotations | None = None
    ) -> StageResult[Output]:
        """Reuse or execute a stage, and add its receipt to the run.

        Args:
            stage: The stage with its inputs.
            label: Its name in the log and in Prefect.
            parents: The stages that its receipt links to, in the stored order.
            annotations: Context for a new receipt.
        """
        result: StageResult[Output] = self._executor(self, stage, label, parents, annotations or Annotations())
        if result.receipt not in self.receipts:
            self.receipts.append(result.receipt)
        return result

    def prepare_shared_stage(self, stage: Stage[Any]) -> Workspace | None:
        """Return a workspace in which several processes may each do a part of `stage`, or None if it is cached."""
        directory = get_stage_directory(self.ledger.home, stage.compute_cache_key())
        with lock_stage(directory, self.progress.raise_if_cancelled):
            recorded = self.ledger.find_stage_receipt(directory.name)
            if recorded and has_intact_files(self.ledger.home, recorded):
                return None
            _prepare_directory(self, directory, recorded is not None)
        return Workspace(directory, lambda _: self.progress.raise_if_cancelled())

    def summarize(self) -> JsonObject:
        """Return the `run` and `stages` keys of a report."""
        stages = [
            {"stage": receipt.kind, "receipt": receipt.id, "reused": receipt.run != self.id, "seconds": receipt.seconds}
            for receipt in self.receipts
        ]
        return {"run": self.id, "stages": stages}


def describe_error(error: Exception) -> str:
    """Return the message of `error`, preceded by its type unless it is one of Tessera's."""
    return str(error) if isinstance(error, TesseraError) else f"{type(error).__name__}: {error}"


def _record_end(run: Run) -> None:
    outcome = run.outcome
    run.progress.logger.info(": ".join(filter(None, (outcome.status, outcome.verdict, outcome.error))))
    parent_ids = [receipt.id for receipt in run.receipts]
    run.ledger.append(Receipt("run_end", {}, outcome.to_dict(), run.id, parents=parent_ids))
    if any(receipt.kind.endswith("verdict") for receipt in run.receipts):
        run.ledger.publish()
    else:  # the contract is unchanged
        run.ledger.index.update()


@contextmanager
def _translate_disk_full(ledger: Ledger) -> Iterator[None]:
    create_home(ledger.home, CACHE_DIRECTORY_NAME, "logs", ledger.store.directory)
    try:
        ledger.store.reserve_disk_space()
        yield
    except Exception as error:
        if os.strerror(errno.ENOSPC) not in str(error):  # each library has its own exception class for it
            raise
        raise build_disk_full_error(describe_error(error), ledger.home) from error


@contextmanager
def start_run(
    options: RunOptions, inputs: JsonObject | None = None, executor: StageExecutor = execute_stage
) -> Iterator[Run]:
    """Record a run's start, and then its end with its outcome and its stages, however the block exits.

    Args:
        options: The command's options.
        inputs: The inputs of the run's receipt, if they are more than `options.to_run_inputs()`.
        executor: Executes each stage.
    """
    receipt = Receipt("run", inputs or options.to_run_inputs(), {"versions": get_library_versions()})
    run = Run(receipt.id, options, receipt.inputs.get("sweep"), executor)
    with _translate_disk_full(run.ledger), run.ledger.register_run(receipt):
        run.progress.report_status(f"{options.command} run", run.id[:12])
        try:
            yield run
        except Cancelled:
            run.outcome = RunOutcome("cancelled")
            raise
        except Exception as error:
            run.outcome = RunOutcome("failed", error=describe_error(error))
            raise
        except BaseException:
            run.outcome = RunOutcome("interrupted")
            raise
        finally:
            # The error that stopped the run may also prevent this, and must not be replaced by a second error.
            with nullcontext() if run.outcome.status == "done" else suppress(Exception):
                _record_end(run)
