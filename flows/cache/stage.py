"""The interface of a stage: typed inputs, a typed output, and a directory in the cache."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from tessera.errors import EngineError
from tessera.flows.cache.keys import digest_software, get_cache_identity
from tessera.flows.type_aliases import JsonObject, ProgressCallback
from tessera.format.digests import digest_json
from tessera.gates.results import Record
from tessera.ledger.storage.receipts import Receipt

SCRATCH_DIRECTORY_NAME = ".scratch"


def build_disk_full_error(cause: str, home: Path) -> EngineError:
    """Describe a full disk. `cause` is the failed operation's message, and `home` the directory to free space in."""
    return EngineError(
        f"A disk is full ({cause}). Free space in {home}, and in any --out. Then run the same command again to resume."
    )


@dataclass(frozen=True)
class Workspace:
    """What a stage may use besides its inputs.

    Attributes:
        directory: Receives the stage's files. It may hold the partial output of a run that was killed.
        report_progress: Takes each completed fraction of the work, and raises Cancelled if the run was cancelled.
    """

    directory: Path
    report_progress: ProgressCallback

    @property
    def scratch_directory(self) -> Path:
        """A path for temporary files, which is removed when the stage ends."""
        return self.directory / SCRATCH_DIRECTORY_NAME

    def require_disk_space(self, size_bytes: int) -> None:
        """Raise EngineError unless `directory` can grow to `size_bytes`, counting the files that it already holds."""
        used_bytes = sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())
        required_bytes = size_bytes - used_bytes
        if (free_bytes := shutil.disk_usage(self.directory).free) < required_bytes:
            cause = f"a stage needs at least {required_bytes:,} bytes, and {free_bytes:,} are free"
            raise build_disk_full_error(cause, self.directory.parents[1])


class Stage[Output: Record](ABC):
    """A cached computation. A subclass is a frozen dataclass whose fields are its inputs, and it reads nothing else.

    Attributes:
        kind: The receipt's kind, which is stored.
        output_type: The receipt's result, whose field names are stored.
    """

    kind: ClassVar[str]
    output_type: type[Output]

    @property
    def is_reusable(self) -> bool:
        """False if the stage reads or writes outside the cache, so that it must be executed every time."""
        return True

    @abstractmethod
    def describe_inputs(self) -> JsonObject:
        """Return the receipt's `inputs`, which the ledger's views read. The cache key covers every field regardless."""

    @abstractmethod
    def execute(self, workspace: Workspace) -> Output:
        """Do the work, and write any files into `workspace.directory`."""

    def compute_cache_key(self) -> str:
        """Hash the kind, every field, the recorded inputs and the software."""
        return digest_json([self.kind, get_cache_identity(self), self.describe_inputs(), digest_software()])


class StageResult[Output: Record]:
    """A finished stage. It is not a dataclass, so that Prefect tracks it as one value and does not traverse it.

    Args:
        receipt: The stage's receipt.
        directory: Holds the files that the receipt lists.
        output_type: The type to parse the receipt's result as.
    """

    def __init__(self, receipt: Receipt, directory: Path, output_type: type[Output]) -> None:
        self.receipt = receipt
        self.directory = directory
        self.output = output_type.model_validate(receipt.result)

    @cached_property
    def files_digest(self) -> str:
        return digest_json(self.receipt.files)

    @cached_property
    def cache_identity(self) -> str:
        """A digest of the content, so that later stages are reused whichever run produced it."""
        return digest_json([self.receipt.kind, self.receipt.result, self.receipt.files])
