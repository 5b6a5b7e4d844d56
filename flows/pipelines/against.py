"""`--against`: the checkpoint that a candidate is compared with, besides its control."""

from pathlib import Path

from tessera.checkpoint.external import AnyCheckpoint, open_any_checkpoint
from tessera.errors import CheckError, InputError
from tessera.flows.releases.aliases import open_release
from tessera.flows.type_aliases import StrPath
from tessera.ledger.ledger import Ledger


def is_alias(name: str, home: StrPath | None) -> bool:
    """Return whether the ledger in `home` has a release of `name`, its own or an imported one."""
    return bool(Ledger(home).aliases(name))


def resolve_against(against: str, home: StrPath | None) -> str:
    """Make `against` absolute if it is a directory and no alias in `home`, so that a later run or a node finds it."""
    path = Path(against).expanduser()
    return str(path.absolute()) if against and path.is_dir() and not is_alias(against, home) else against


def open_against(against: str, home: StrPath | None) -> AnyCheckpoint:
    """Open what `against` names: an alias in `home`, or else a directory, or else a hub repository.

    Raises:
        InputError: It is missing or damaged. CheckError's exit status would read as a failed gate.
    """
    if is_alias(against, home):
        return open_release(against, home)
    if "/" not in against and not (against and Path(against).exists()):
        raise InputError(f"There is no alias {against!r}, nor such a directory. `tessera ledger aliases` lists them.")
    try:
        return open_any_checkpoint(against)
    except CheckError as error:
        raise InputError(str(error)) from error
