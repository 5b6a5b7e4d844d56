"""The export format, which transfers receipts between homes.

An export is gzipped JSON Lines: a header with the count and the digest of the receipt ids, then one receipt a line.
"""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path

from tessera.errors import FormatError, InputError
from tessera.format.digests import digest_json, serialize_canonical_json
from tessera.format.documents import MAX_DOCUMENT_BYTES, write_new_file
from tessera.ledger.storage.receipts import Receipt, parse_receipt
from tessera.ledger.storage.store import Store

SCHEMA = "tessera.ledger"
VERSION = 1
WRITE_BATCH_SIZE = 1000  # receipts
# The kind of receipt that lists imported releases. It applies to one home only, so it is never exported or imported.
IMPORT_KIND = "import"


@dataclass(frozen=True)
class MergeCounts:
    """The number of receipts in an export, and the number of them that were written to the store."""

    receipt_count: int
    added_count: int


def _build_header(receipt_ids: list[str]) -> dict[str, object]:
    return {"schema": SCHEMA, "version": VERSION, "receipts": len(receipt_ids), "sha256": digest_json(receipt_ids)}


def write_export(store: Store, receipt_ids: list[str], output_path: Path) -> None:
    """Write the receipts of `receipt_ids` to the new file `output_path`. The same list gives the same bytes."""
    buffer = io.BytesIO()
    with gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=6, mtime=0) as file:
        file.write(serialize_canonical_json(_build_header(receipt_ids)) + b"\n")
        for receipt_id in receipt_ids:
            file.write(store.read_bytes(receipt_id) + b"\n")
    write_new_file(output_path, buffer.getvalue())


def read_export(path: Path) -> Iterator[Receipt]:
    """Yield the receipts in the export at `path`. They are checked against the header only after the last one."""
    receipt_ids = []
    try:
        with gzip.open(path) as file:
            lines = iter(partial(file.readline, MAX_DOCUMENT_BYTES), b"")
            header = json.loads(next(lines, b""))
            if not isinstance(header, dict) or (header.get("schema"), header.get("version")) != (SCHEMA, VERSION):
                raise InputError(
                    f"{path} is not a {SCHEMA} of version {VERSION}. If it has a later version, upgrade Tessera."
                )
            for line_number, line in enumerate(lines, start=2):
                receipt = parse_receipt(line.rstrip(), f"Line {line_number} of {path}")
                receipt_ids.append(receipt.id)
                yield receipt
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}. Pass a file written by `tessera ledger export`.") from error
    if header != _build_header(receipt_ids):
        raise FormatError(f"Receipts in {path} were altered, added or removed. Export it again.")


def _has_intact_copy(store: Store, receipt: Receipt) -> bool:
    path = store.get_path(receipt.id)
    return path.exists() and path.read_bytes() == receipt.data


def merge_export(store: Store, path: Path) -> MergeCounts:
    """Add to `store` each receipt in the export at `path` that is missing or altered there.

    The first pass validates the whole file and the second writes, so an invalid file adds nothing.

    Raises:
        InputError: The file is unreadable, or is not an export of a supported version.
        FormatError: A receipt is invalid, or the receipts do not match the header.
    """
    should_add: dict[str, bool] = {}  # by receipt id
    release_ids = set()
    for receipt in read_export(path):
        should_add[receipt.id] = receipt.kind != IMPORT_KIND and not _has_intact_copy(store, receipt)
        if receipt.kind == "release":
            release_ids.add(receipt.id)
    # Mark other homes' releases as imported before adding them, so that none counts as local after a crash.
    if foreign_ids := release_ids - store.list_ids() - store.list_journaled_ids():
        store.add([Receipt(IMPORT_KIND, {"release_ids": sorted(foreign_ids)})])
    new_receipts = (receipt for receipt in read_export(path) if should_add.get(receipt.id))
    for batch in batched(new_receipts, WRITE_BATCH_SIZE):
        store.add(batch)
    return MergeCounts(receipt_count=len(should_add), added_count=sum(should_add.values()))
