"""Receipt storage: one file for each receipt, and an append-only journal of their ids that detects a deleted file."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tessera.errors import FormatError
from tessera.format.digests import digest_bytes
from tessera.ledger.storage.receipts import Receipt, parse_receipt, write_durably

REMEDY = "Import an export that contains it, or restore it from a backup"
RESERVE_BYTES = 2**18
ID_LENGTH = 64
SUFFIX = ".json"


@dataclass(frozen=True)
class DamagedIds:
    """The result of checking every receipt. Both lists are sorted.

    Attributes:
        altered: Receipts whose file does not match its id, or is invalid.
        missing: Receipts that have no file, although the journal or another receipt's `parents` lists them.
    """

    altered: list[str]
    missing: list[str]


class Store:
    """The receipt files and the journal in `ledger_directory`. They are the ledger's source of truth."""

    def __init__(self, ledger_directory: Path) -> None:
        self.directory = ledger_directory / "receipts"
        self.journal_path = ledger_directory / "journal"
        self.reserve_path = ledger_directory / "reserve"

    def get_path(self, receipt_id: str) -> Path:
        """Return the path of the file for `receipt_id`, whether or not it exists."""
        return self.directory / f"{receipt_id}{SUFFIX}"

    def list_ids(self) -> set[str]:
        """Return the ids of the receipt files that exist."""
        if not self.directory.is_dir():
            return set()
        filenames = os.listdir(self.directory)  # noqa: PTH208 (much faster than Path.iterdir)
        return {filename[:ID_LENGTH] for filename in filenames if filename[ID_LENGTH:] == SUFFIX}

    def list_journaled_ids(self) -> set[str]:
        """Return the ids in the journal."""
        if not self.journal_path.exists():
            return set()
        # Match the end of each line only: an interrupted write leaves part of an id at the start of the next line.
        return set(re.findall("([0-9a-f]{64})\n", self.journal_path.read_text(errors="replace")))

    def reserve_disk_space(self) -> None:
        """Create the reserve file, which `add` deletes to record the end of a run on a full disk."""
        if not self.reserve_path.exists():
            # Random bytes, because zeros would occupy no space on a compressing file system.
            write_durably(self.reserve_path, os.urandom(RESERVE_BYTES))

    def add(self, receipts: Sequence[Receipt]) -> None:
        """Write `receipts` and journal their ids. When this returns, they are durable."""
        try:
            self._write_receipts(receipts)
        except OSError:
            if {receipt.kind for receipt in receipts} != {"run_end"}:
                raise
            self.reserve_path.unlink(missing_ok=True)
            self._write_receipts(receipts)

    def _write_receipts(self, receipts: Sequence[Receipt]) -> None:
        with ThreadPoolExecutor() as executor:
            list(executor.map(lambda receipt: write_durably(self.get_path(receipt.id), receipt.data), receipts))
        with self.journal_path.open("ab", buffering=0) as journal:
            journal.write("".join(f"{receipt.id}\n" for receipt in receipts).encode())
            os.fsync(journal.fileno())

    def read_bytes(self, receipt_id: str) -> bytes:
        """Return the contents of the file for `receipt_id`.

        Raises:
            FormatError: The file is missing, or its digest is not `receipt_id`.
        """
        path = self.get_path(receipt_id)
        if not path.exists():
            raise FormatError(f"The receipt {path} is missing. {REMEDY}.")
        data = path.read_bytes()
        if digest_bytes(data) != receipt_id:
            raise FormatError(f"The receipt {path} has been altered. {REMEDY}.")
        return data

    def read(self, receipt_id: str) -> Receipt:
        """Return the receipt with the full id `receipt_id`.

        Raises:
            FormatError: The file is missing, altered or invalid.
        """
        return parse_receipt(self.read_bytes(receipt_id), str(self.get_path(receipt_id)))

    def read_with_ancestors(self, receipt_ids: Iterable[str]) -> list[Receipt]:
        """Return the receipts of `receipt_ids` and their transitive `parents`, earliest first."""
        receipts_by_id: dict[str, Receipt] = {}
        unvisited_ids = list(receipt_ids)
        while unvisited_ids:
            receipt_id = unvisited_ids.pop()
            if receipt_id not in receipts_by_id:
                receipts_by_id[receipt_id] = self.read(receipt_id)
                unvisited_ids += receipts_by_id[receipt_id].parents
        return sorted(receipts_by_id.values(), key=lambda receipt: receipt.created_at)

    def find_damaged_ids(self) -> DamagedIds:
        """Read every receipt, and return the ids of those that are altered or missing."""
        referenced_ids = self.list_journaled_ids()
        existing_ids = self.list_ids()
        altered_ids = []
        for receipt_id in existing_ids:
            try:
                referenced_ids.update(self.read(receipt_id).parents)
            except FormatError:
                altered_ids.append(receipt_id)
        # List the files again, because another process may have added receipts during the scan.
        missing_ids = referenced_ids - existing_ids - self.list_ids()
        return DamagedIds(altered=sorted(altered_ids), missing=sorted(missing_ids))
