"""The interface through which evidence is measured in an inference engine, and the registry of engines.

To add an engine, implement `EngineProvider`, register it in `ENGINES`, and list its capabilities in
contracts/engines.json. Ledger queries import this module, so a provider must import torch only when it starts.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from tessera.contracts.census import MemoryUsage, RouteCounts
from tessera.contracts.runtime import Target
from tessera.errors import InputError
from tessera.serving.local_identity import RuntimeIdentity
from tessera.serving.task_requests import ContinuationScore, GenerationRequest, ScoringRequest
from tessera.serving.torch_provider import TorchProvider
from tessera.serving.vllm.provider import VllmProvider

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


class Engine(Protocol):
    """A running engine that has loaded one checkpoint.

    Attributes:
        digest: The digest of the checkpoint that the engine loaded. An external checkpoint has an empty digest, no
            route counts and no memory usage.
    """

    digest: str

    def compute_logits(self, tokens: "Tensor") -> "Tensor":
        """Prefill each sequence.

        Args:
            tokens: int64 [sequence_count, length].

        Returns:
            float32 [sequence_count, length, vocabulary_size], on the device of `tokens`.
        """

    def decode_teacher_forced(self, tokens: "Tensor", prefill_length: int) -> tuple["Tensor", list[RouteCounts]]:
        """Prefill the start of each sequence, then feed the remaining tokens one decode step at a time.

        Args:
            tokens: int64 [sequence_count, length].
            prefill_length: The number of tokens to prefill, from 1 to `length - 1`.

        Returns:
            The decode steps' logits as float32 [sequence_count, length - prefill_length, vocabulary_size], and each
            rank's route counts up to the end of the prefill. `collect_route_counts` then gives those of decoding.
        """

    def generate_greedy(self, prompt: list[int], token_count: int) -> list[int]:
        """Return the `token_count` tokens that greedy decoding appends to `prompt`."""

    def score_continuations(self, requests: Sequence[ScoringRequest]) -> list[ContinuationScore]:
        """Return the score of each of `requests`."""

    def generate_until(
        self, requests: Sequence[GenerationRequest], tokenizer: "PreTrainedTokenizerBase"
    ) -> list[list[int]]:
        """Return the tokens generated for each of `requests`, up to and including the one that stopped it.

        Args:
            requests: The prompts, with their limits and stop conditions.
            tokenizer: Decodes the tokens, to detect stop strings. It must have been loaded from a directory.
        """

    def collect_route_counts(self) -> list[RouteCounts]:
        """Return each rank's route counts since the last collection, and reset them."""

    def get_memory_usage(self) -> list[MemoryUsage]:
        """Return the allocated and priced bytes of each rank's encoded modules."""


class EngineProvider(Protocol):
    """Identifies and starts one kind of engine."""

    def get_identity(self, device: str) -> RuntimeIdentity:
        """Identify the software that would serve on `device`, quickly and without importing torch.

        Raises:
            InputError: The engine is not installed, or cannot serve on `device`.
        """

    def start_engine(
        self,
        directory: Path,
        target: Target,
        max_sequence_length: int,
        log_path: Path,
        poll_callback: Callable[[], None],
        concurrency: int,
    ) -> AbstractContextManager[Engine]:
        """Implement this module's `start_engine`, which documents the parameters."""


ENGINES: Mapping[str, EngineProvider] = {
    "torch": TorchProvider(),
    "vllm": VllmProvider(),
}


def get_provider(engine_name: str) -> EngineProvider:
    """Look up `engine_name` in `ENGINES`.

    Raises:
        InputError: No provider is registered under that name.
    """
    if engine_name not in ENGINES:
        raise InputError(f"The engine {engine_name!r} has no implementation. Use one of: {', '.join(ENGINES)}.")
    return ENGINES[engine_name]


def start_engine(
    directory: Path,
    target: Target,
    max_sequence_length: int,
    log_path: Path,
    poll_callback: Callable[[], None],
    concurrency: int = 1,
) -> AbstractContextManager[Engine]:
    """Load a checkpoint in the engine that `target` names, for the duration of a `with` block.

    Args:
        directory: The checkpoint to load: one of Tessera, or an external one.
        target: The configuration to serve in.
        max_sequence_length: The number of tokens in the longest sequence that the engine will receive.
        log_path: The file that receives the output of an engine that runs in a subprocess.
        poll_callback: Called periodically while waiting for such an engine. It may raise to cancel the wait.
        concurrency: The number of sequences of that length that `generate_until` may decode at once.

    Raises:
        InputError: The engine has no provider, is not installed, or cannot load this external checkpoint.
        EngineError: The engine's subprocess exited or timed out.
    """
    provider = get_provider(target.engine)
    return provider.start_engine(directory, target, max_sequence_length, log_path, poll_callback, concurrency)
