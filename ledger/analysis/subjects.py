"""Resolution of an argument of `ledger why` or `ledger diff` to a rung, an alias, a checkpoint or a run."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from tessera.errors import InputError
from tessera.format.rungs import Rung
from tessera.ledger.digests import find_checkpoint_digest

if TYPE_CHECKING:
    from tessera.ledger.ledger import Ledger


class Subject(NamedTuple):
    """`identifier` is a rung in canonical form, an alias, a checkpoint's full digest or a run's full id."""

    kind: Literal["rung", "alias", "checkpoint", "run"]
    identifier: str


def _read_checkpoint_digest(directory: Path) -> str:
    from tessera.checkpoint.manifest import MANIFEST, read_manifest  # imports NumPy

    if not (directory / MANIFEST).is_file():
        raise InputError(f"{directory} has no {MANIFEST}. For another checkpoint, give the digest that `eval` printed.")
    return read_manifest(directory).digest


def _resolve_receipt(ledger: "Ledger", prefix: str) -> Subject:
    """A receipt other than a run's stands for its checkpoint, or else for the run that wrote it."""
    receipt = ledger.get_receipt(prefix)
    if receipt.kind == "run":
        return Subject("run", receipt.id)
    if digest := receipt.inputs.get("checkpoint"):
        return Subject("checkpoint", digest)
    if receipt.run and ledger.store.get_path(receipt.run).exists():
        return Subject("run", receipt.run)
    raise InputError(f"{prefix} is a receipt of no checkpoint or run in this ledger. `tessera ledger show` prints it.")


def resolve_subject(ledger: "Ledger", argument: str) -> Subject:
    """Interpret `argument` as the first of these that it can be: a rung, an alias, a directory, or a digest prefix.

    Raises:
        InputError: It is none of them, or is a prefix of several digests.
    """
    rung_error = None
    try:
        return Subject("rung", str(Rung.parse_stored(argument)))
    except InputError as error:
        rung_error = error if "@" in argument else None
    if ledger.aliases(argument):
        return Subject("alias", argument)
    if argument and (directory := Path(argument).expanduser()).is_dir():
        return Subject("checkpoint", _read_checkpoint_digest(directory))
    if re.fullmatch(r"\s*[0-9a-fA-F]+\s*", argument):
        digest = find_checkpoint_digest(ledger, argument)
        receipt_ids = ledger.list_receipt_ids(argument)
        if digest and receipt_ids:
            raise InputError(
                f"{argument!r} matches checkpoint {digest} and receipt {receipt_ids[0]}. Give more digits."
            )
        if digest:
            return Subject("checkpoint", digest)
        if receipt_ids:
            return _resolve_receipt(ledger, argument)
    raise rung_error or InputError(
        f"{argument[:200]!r} is not a rung, an alias, a checkpoint's directory or digest, or a run. "
        "`tessera ledger aliases` and `tessera ledger runs` list them."
    )
