"""The files that --summary and --junit write for a CI system. They are written however the command ends."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tessera.errors import InputError
from tessera.flows.cache.run import describe_error
from tessera.flows.formatting.junit import JUNIT_HEADER, format_junit
from tessera.flows.formatting.markdown import SUMMARY_HEADER, format_markdown_summary
from tessera.flows.formatting.reports import list_evaluation_sections, list_promotion_sections
from tessera.flows.formatting.text import Section, format_sections
from tessera.flows.options.base import format_flag
from tessera.flows.options.model_commands import ComparisonOptions, EvalOptions, get_model_name
from tessera.flows.type_aliases import Report

type CommandOptions = ComparisonOptions | EvalOptions

HEADERS = {"summary": SUMMARY_HEADER, "junit": JUNIT_HEADER}  # the start of each option's file
SUBJECT_PATH_OPTIONS = ("plan", "checkpoint")
SUBJECT_VALUE_OPTIONS = ("rung", "bits", "size", "memory", "target_kl", "extend")


def _validate_path(name: str, path: Path) -> None:
    """Raise InputError unless `path` can be written, and is new, empty or an earlier result of the option `name`."""
    header = HEADERS[name].encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab"):
            pass
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(header)) not in (b"", header):
                    raise InputError(f"{path} exists, and {format_flag(name)} did not write it. Choose another file.")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another {format_flag(name)}.") from error


def _describe_subject(options: CommandOptions) -> str:
    """Name the model and the subject without their directories, so that the name is the same in every CI job."""
    values = options.get_changed_values()
    model = values.get("model") or values.get("teacher")
    parts = [get_model_name(values[name]) for name in SUBJECT_PATH_OPTIONS if name in values]
    parts += [
        f"{format_flag(name)} {values[name]}".removesuffix(".0") for name in SUBJECT_VALUE_OPTIONS if name in values
    ]
    return " ".join([*parts, f"on {get_model_name(model)}"] if model else parts)


def _write_files(
    options: CommandOptions, outcome: str, reason: str | None, report: Report, sections: list[Section], seconds: float
) -> None:
    subject = _describe_subject(options)
    if options.summary:
        summary = format_markdown_summary(f"tessera {options.command} {subject}", outcome, reason, sections)
        Path(options.summary).write_text(summary, encoding="utf-8")
    if options.junit:
        details = format_sections(sections)
        junit = format_junit(options.command, subject, outcome, reason, report=report, details=details, seconds=seconds)
        Path(options.junit).write_text(junit, encoding="utf-8")


def run_with_result_files[T: CommandOptions](options: T, execute: Callable[[T], Report]) -> Report:
    """Return the report of `execute`, and write it, or else its error, to `options.summary` and `options.junit`.

    Raises:
        InputError: A file cannot be written or has other content. That is checked before `execute` is called.
    """
    paths = {name: Path(path) for name in HEADERS if (path := getattr(options, name))}
    if not paths:
        return execute(options)
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError("--summary and --junit name the same file. Give each its own.")
    for name, path in paths.items():
        _validate_path(name, path)
    for path in paths.values():
        path.write_bytes(b"")  # a killed run must not leave an earlier pass in place
    start_time = time.monotonic()
    try:
        report = execute(options)
    except Exception as error:
        with suppress(OSError):  # a full disk must not replace the error that it caused
            _write_files(options, "error", describe_error(error), {}, [], time.monotonic() - start_time)
        raise
    sections = list_evaluation_sections(report) if isinstance(options, EvalOptions) else list_promotion_sections(report)
    outcome = report.get("verdict", "done")
    _write_files(options, outcome, report.get("reason"), report, sections, time.monotonic() - start_time)
    return report
