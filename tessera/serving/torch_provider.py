"""The provider of the `torch` engine. It imports torch only when an engine starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tessera.contracts.runtime import Target
from tessera.serving.local_identity import RuntimeIdentity, get_local_identity

if TYPE_CHECKING:
    from tessera.serving.engine import Engine


class TorchProvider:
    """An `EngineProvider` that serves with Transformers in this process, so it writes no log and never polls."""

    def get_identity(self, device: str) -> RuntimeIdentity:
        return get_local_identity("torch", device)

    @contextmanager
    def start_engine(
        self,
        directory: Path,
        target: Target,
        max_sequence_length: int,
        log_path: Path,
        poll_callback: Callable[[], None],
        concurrency: int,
    ) -> Iterator["Engine"]:
        from tessera.serving.torch_engine import TorchEngine

        yield TorchEngine(directory, target, concurrency)
