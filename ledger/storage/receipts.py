"""The receipt format: an immutable JSON file, named by the SHA-256 digest of its bytes."""

import json
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tessera.errors import FormatError
from tessera.format.digests import digest_bytes, serialize_canonical_json

SCHEMA = "tessera.receipt"
VERSION = 2
DIGEST_PATTERN = re.compile("[0-9a-f]{64}")


def _format_timestamp(timestamp: datetime) -> str:
    """Format `timestamp` in UTC at a fixed width, so that the strings sort chronologically."""
    return timestamp.astimezone(UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Receipt:
    """The record of one stage, decision, or start or end of a run.

    Attributes:
        kind: The type of record, such as `encode`, `verdict` or `run`.
        inputs: The settings, and the digests of the data that was read.
        result: The outputs, as JSON values.
        run: The id of the `run` receipt of the run that wrote this receipt.
        key: A stage's cache key. It is equal for stages that would do the same work.
        parents: The ids of the receipts that this one depends on.
        files: The digest of each file that the stage wrote, by its path relative to the stage's cache directory.
        seconds: The stage's duration.
        created_at: An ISO 8601 timestamp, in UTC with microseconds.
        supersedes: The ids of the decisions that this one replaces. Version 1 does not store it.
        version: The format version. A receipt is always serialized in its own version, which preserves its id.
    """

    kind: str
    inputs: dict[str, Any]
    result: dict[str, Any] = field(default_factory=dict)
    run: str | None = None
    key: str | None = None
    parents: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    created_at: str = field(default_factory=lambda: _format_timestamp(datetime.now(UTC)))
    supersedes: list[str] = field(default_factory=list)
    version: int = VERSION

    def to_dict(self) -> dict[str, Any]:
        """Serialize with the stored keys of this receipt's `version`, except `schema`."""
        return {
            "kind": self.kind,
            "inputs": self.inputs,
            "result": self.result,
            "run": self.run,
            "key": self.key,
            "parents": self.parents,
            "files": self.files,
            "seconds": self.seconds,
            "created_at": self.created_at,
            **({"supersedes": self.supersedes} if self.version > 1 else {}),
            "version": self.version,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Parse the result of `to_dict`, without validation. Use `parse_receipt` for the contents of a file."""
        return cls(
            kind=stored["kind"],
            inputs=stored["inputs"],
            result=stored["result"],
            run=stored["run"],
            key=stored["key"],
            parents=stored["parents"],
            files=stored["files"],
            seconds=stored["seconds"],
            created_at=stored["created_at"],
            supersedes=stored["supersedes"] if stored["version"] > 1 else [],
            version=stored["version"],
        )

    @cached_property
    def data(self) -> bytes:
        """The contents of the receipt's file, in canonical JSON."""
        return serialize_canonical_json({"schema": SCHEMA, **self.to_dict()})

    @cached_property
    def id(self) -> str:
        """The SHA-256 digest of `data`, in hexadecimal."""
        return digest_bytes(self.data)


def _has_valid_types(receipt: Receipt) -> bool:
    return (
        type(receipt.kind) is str
        and type(receipt.inputs) is dict
        and type(receipt.result) is dict
        and type(receipt.parents) is list
        and type(receipt.supersedes) is list
        and type(receipt.version) is int
        and type(receipt.seconds) in (int, float)
    )


def _is_valid_receipt(receipt: Receipt) -> bool:
    """Check the types and formats of the fields.

    `key` names a cache directory and `files` are paths within it, so neither may allow path traversal.
    """
    digests = [*filter(None, (receipt.run, receipt.key)), *receipt.parents, *receipt.supersedes]
    return (
        _has_valid_types(receipt)
        and _format_timestamp(datetime.fromisoformat(receipt.created_at)) == receipt.created_at
        and (receipt.kind != "revoke" or type(receipt.inputs.get("subject")) is str)
        and all(map(DIGEST_PATTERN.fullmatch, [*digests, *receipt.files.values()]))
        and not any(path.startswith("/") or ".." in path.split("/") for path in receipt.files)
    )


def parse_receipt(data: bytes, error_context: str) -> Receipt:
    """Parse and validate the contents of a receipt's file.

    Args:
        data: Canonical JSON. Serializing the result must reproduce it exactly.
        error_context: The origin of `data`, such as a path. It starts the error message.

    Raises:
        FormatError: `data` is not a valid receipt of a supported version.
    """
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        stored = json.loads(data)
        if stored["schema"] != SCHEMA or stored["version"] not in range(1, VERSION + 1):
            raise FormatError(
                f"{error_context} is not a {SCHEMA} of version 1 to {VERSION}. "
                "If it has a later version, upgrade Tessera."
            )
        receipt = Receipt.from_dict(stored)
        if receipt.data == data and _is_valid_receipt(receipt):
            return receipt
    raise FormatError(f"{error_context} is not a receipt: it must be canonical JSON with the fields of {SCHEMA}.")


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path` with `data` atomically, and flush the file and its directory to disk.

    A crash never leaves a partially written file at `path`.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
