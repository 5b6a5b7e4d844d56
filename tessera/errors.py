"""The exceptions that are reported to users, each with its command-line exit status."""

MAX_SUMMARY_LENGTH = 240


class TesseraError(Exception):
    """The base class of all errors that Tessera reports."""

    exit_status = 4


class CheckError(TesseraError):
    """A gate or a check failed."""

    exit_status = 1


class FormatError(CheckError):
    """Stored bytes are corrupt, or do not conform to the format that they declare."""


class InputError(TesseraError):
    """An argument or an input file is invalid. The message gives the cause and the remedy."""

    exit_status = 2


class EngineError(TesseraError):
    """An inference engine or the host failed. This is no evidence about the weights."""


class Cancelled(TesseraError):
    """The run was cancelled on request."""

    exit_status = 130


def summarize_error(error: BaseException) -> str:
    """Format a library's `error` as one line: its class name and the start of its message."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:MAX_SUMMARY_LENGTH]}"
