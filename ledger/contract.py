"""`Contract`: export and validation of the runtime contract, which lists what is servable and what is attested."""

import json
import tempfile
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from tessera.contracts.attested import (
    EVIDENCE_DIRECTORY,
    PACKAGED_CONTRACT_PATH,
    Entry,
    build_contract,
    load_packaged_contract,
    read_contract,
)
from tessera.errors import CheckError, InputError
from tessera.format.documents import write_new_file
from tessera.ledger.ledger import Ledger
from tessera.ledger.storage.receipts import write_durably

type Document = dict[str, Any]

VERSION_2_ENTRY_KEYS = ("policy_settings", "is_default_policy", "reason")
MAX_SCHEMA_ERROR_LENGTH = 200  # characters


def _build_packaged_attestations() -> Document:
    """Import the packaged receipts into a temporary ledger, and return its attestations."""
    with tempfile.TemporaryDirectory() as home:
        ledger = Ledger(home)
        ledger.merge(*sorted(EVIDENCE_DIRECTORY.glob("*.gz")))
        return ledger.build_attestations()


def _serialize_document(document: Document) -> bytes:
    return json.dumps(document, indent=2).encode() + b"\n"


def _count_entries(attestations: Document) -> dict[str, int]:
    return {key: len(entries) for key, entries in attestations.items()}


def _convert_to_version_1(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if key not in VERSION_2_ENTRY_KEYS}


def _build_expected_contract(attestations: Document, version: int) -> Document:
    """Return the contract of `attestations` in the format `version`."""
    contract = build_contract(attestations) | {"version": version}
    if version == 1:
        for key in ("checkpoints", "rungs"):
            contract[key] = [_convert_to_version_1(entry) for entry in attestations[key]]
    return contract


class Contract:
    """The runtime contract of a home's ledger, or the packaged one. Each `tessera contract` command is a method.

    Args:
        home: The home directory. The default is TESSERA_HOME, or else `~/.tessera`.
        packaged: Use the contract and the receipts that are distributed with Tessera, instead of the home's.
    """

    def __init__(self, home: str | PathLike[str] | None = None, packaged: bool = False) -> None:
        self.ledger = Ledger(home)
        self.packaged = packaged

    def show(self) -> Document:
        """Return the contract.

        Returns:
            A JSON document: `schema` and `version`; `engines` and `routes`, which define what is servable; the entries
            of `checkpoints` and `rungs` that are attested, failed or revoked; and the `revoked` subjects.
        """
        return load_packaged_contract() if self.packaged else build_contract(self.ledger.build_attestations())

    def schema(self) -> Document:
        """Return the contract's JSON Schema (draft 2020-12), which covers versions 1 and 2."""
        return dict(json.loads(files(__package__).joinpath("contract.schema.json").read_text()))

    def export(self, out: str | PathLike[str] | None = None) -> Document:
        """Derive the contract from the receipts, and write it as JSON.

        Args:
            out: The file to create. With `packaged`, None regenerates the packaged contract in place.

        Returns:
            `file`, the path written, and the number of entries in `checkpoints`, `rungs` and `revoked`.

        Raises:
            InputError: `out` exists or cannot be written, or it is None without `packaged`.
        """
        if out is None and not self.packaged:
            raise InputError("Pass --out FILE, or pass --packaged to regenerate the packaged contract.")
        attestations = self._build_attestations()
        if out is None:
            path = PACKAGED_CONTRACT_PATH
            write_durably(path, _serialize_document(attestations))
        else:
            path = Path(out).expanduser()
            write_new_file(path, _serialize_document(build_contract(attestations)))
        return {"file": str(path)} | _count_entries(attestations)

    def check(self, file: str | PathLike[str] | None = None) -> Document:
        """Validate a contract against the JSON Schema, and compare it with the one that the receipts give.

        Args:
            file: A contract of version 1 or 2. None checks the packaged contract against the packaged receipts.

        Returns:
            `ok`, which is true, and the number of entries in `checkpoints`, `rungs` and `revoked`.

        Raises:
            CheckError: The contract violates the schema, or differs from the one that the receipts give.
            InputError: `file` is unreadable, or is not a contract of a supported version.
        """
        from jsonschema import Draft202012Validator

        if file is None:
            label = "The packaged contract"
            contract = load_packaged_contract()
            attestations = _build_packaged_attestations()
        else:
            label = str(file)
            contract = read_contract(Path(file).expanduser())
            attestations = self._build_attestations()
        for error in Draft202012Validator(self.schema()).iter_errors(contract):
            cause = error.message[:MAX_SCHEMA_ERROR_LENGTH]
            raise CheckError(f"{label} violates the schema at {error.json_path}: {cause}.")
        expected = _build_expected_contract(attestations, contract["version"])
        if differing_keys := [key for key, value in expected.items() if contract[key] != value]:
            export_option = "--packaged" if file is None else "--out FILE"
            raise CheckError(
                f"{label} does not match the receipts in its {' and '.join(differing_keys)}. "
                f"Run `tessera contract export {export_option}`."
            )
        return {"ok": True} | _count_entries(attestations)

    def _build_attestations(self) -> Document:
        return _build_packaged_attestations() if self.packaged else self.ledger.build_attestations()
