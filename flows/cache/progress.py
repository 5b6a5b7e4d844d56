"""A run's progress: its log file, its lines and progress bar on standard error, and its cancellation marker."""

import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBars

from tessera.errors import Cancelled
from tessera.flows.type_aliases import ProgressCallback

LOG_INTERVAL_SECONDS = 15
LABEL_WIDTH = 28

# Receives every run's records. It does not propagate them, so a program's own logging configuration stays silent.
RUN_LOGGER = logging.getLogger("tessera.runs")
RUN_LOGGER.propagate = False


def get_log_path(home: Path, run_id: str) -> Path:
    """Return the log file of the run `run_id` in `home`."""
    return home / "logs" / f"{run_id}.log"


def get_cancellation_path(home: Path, run_id: str) -> Path:
    """Return the file whose existence cancels the run. Unlike a signal, it reaches every node and no other process."""
    return home / "logs" / f"{run_id}.cancel"


class _RunLogger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        """Always true: `tessera status` and `tessera logs` need the log even if a program calls `logging.disable`."""
        return True


class _RunLogHandler(logging.FileHandler):
    """Appends to a run's log. It opens the file for each record, since other processes and nodes append to it too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, delay=True, errors="replace")
        formatter = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the run reports a full disk itself
            super().emit(record)
            self.close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write, for which the default prints a traceback."""


class Progress:
    """Reports one run's progress.

    Args:
        is_visible: Whether to print on standard error as well as to the log.
        home: The directory that holds the logs.
        run_ids: The run, and the sweep that it belongs to if there is one. Both get each line, and either can cancel.
    """

    def __init__(self, is_visible: bool, home: Path, run_ids: Sequence[str]) -> None:
        self._console = Console(
            stderr=True, quiet=not is_visible, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._cancellation_paths = [get_cancellation_path(home, run_id) for run_id in run_ids]
        self.logger = _RunLogger(RUN_LOGGER.name)  # unregistered, so that it is freed with the run
        self.logger.parent = RUN_LOGGER
        for run_id in run_ids:
            self.logger.addHandler(_RunLogHandler(get_log_path(home, run_id)))

    def raise_if_cancelled(self) -> None:
        """Raise Cancelled if `tessera cancel` was called on the run or its sweep."""
        if any(path.exists() for path in self._cancellation_paths):
            raise Cancelled("The run was cancelled. Run the same command again to resume.")

    def report_status(self, label: str, status: str, *, is_printed: bool = True) -> None:
        """Log the `status` of the step `label`, and print it unless `is_printed` is False."""
        line = f"{label:<{LABEL_WIDTH}} {status}"
        self.logger.info(line)
        if is_printed:
            self._console.print(line)

    def warn(self, message: str) -> None:
        """Log and print `message`. If progress is not visible, issue it as a Python warning."""
        if self._console.quiet:
            warnings.warn(message, stacklevel=2)
        self.logger.warning("warning: %s", message)
        self._console.print(f"warning: {message}")

    @contextmanager
    def track_stage(self, label: str) -> Iterator[ProgressCallback]:
        """Yield the progress callback of the stage `label`. A terminal shows a bar, and a log gets periodic lines."""
        description = TextColumn(f"{{task.description:<{LABEL_WIDTH}}}")
        columns = (description, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        bars = ProgressBars(*columns, console=self._console, transient=True, redirect_stdout=False)
        task_id = bars.add_task(label, total=1)
        shows_bar = self._console.is_terminal and not self._console.quiet
        last_log_time = time.monotonic()

        def report_progress(fraction: float) -> None:
            nonlocal last_log_time
            self.raise_if_cancelled()
            bars.advance(task_id, fraction)
            if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                self.report_status(label, f"{bars.tasks[0].percentage:.0f}%", is_printed=not shows_bar)
                last_log_time = time.monotonic()

        self.report_status(label, "started", is_printed=False)
        with bars if shows_bar else nullcontext():
            yield report_progress
