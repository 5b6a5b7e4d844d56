"""Token sequences: batching, serialization, digests and overlap."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tessera.format.digests import digest_json

MAX_BATCH_TOKENS = {"cpu": 512, "cuda": 8192}  # including padding. A longer sequence is a batch by itself
OVERLAP_NGRAM_LENGTH = 32  # unrelated texts rarely share this many consecutive tokens
DEFAULT_DOMAIN = "text"


def iterate_batches(
    sequences: Sequence[Tensor], device: torch.device, masks: Sequence[Tensor] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Group consecutive sequences into right-padded batches of at most MAX_BATCH_TOKENS.

    Causal attention keeps the padding from affecting the other positions.

    Args:
        sequences: int64 [length] each.
        device: The device of the batches.
        masks: bool [length] for each sequence. By default, every position is True.

    Yields:
        int64 [batch_size, max_length] tokens, and a bool mask of that shape, which is False at the padding.
    """
    start = 0
    while start < len(sequences):
        stop = start + 1
        max_length = len(sequences[start])
        while stop < len(sequences):
            max_length = max(max_length, len(sequences[stop]))
            if max_length * (stop + 1 - start) > MAX_BATCH_TOKENS[device.type]:
                break
            stop += 1
        tokens = pad_sequence(list(sequences[start:stop]), batch_first=True, padding_value=-1).to(device)
        mask = tokens >= 0 if masks is None else pad_sequence(list(masks[start:stop]), batch_first=True).to(device)
        yield tokens.clamp_min(0), mask
        start = stop


def digest_sequences(sequences: Sequence[Tensor]) -> str:
    """Return the digest of the values of `sequences`."""
    return digest_json([sequence.tolist() for sequence in sequences])


@dataclass(frozen=True)
class Tokens:
    """A calibration or evaluation text.

    Attributes:
        sequences: int64 [length] each.
        contexts: The excerpts that the overlap check compares. They need not correspond to `sequences` one to one.
        masks: bool [length] for each sequence, True where the prediction at that position is scored. Each has at
            least one True.
        domains: For each sequence, the name under which evaluation reports it.
    """

    sequences: list[Tensor]
    contexts: list[Tensor]
    masks: list[Tensor]
    domains: list[str]

    @classmethod
    def from_sequences(cls, sequences: Sequence[Tensor], domain: str = DEFAULT_DOMAIN) -> Self:
        """Build a text of one `domain` in which every position of `sequences` is scored."""
        masks = [torch.ones_like(sequence, dtype=torch.bool) for sequence in sequences]
        return cls(list(sequences), list(sequences), masks, [domain] * len(sequences))

    @classmethod
    def concatenate(cls, parts: Sequence["Tokens"]) -> Self:
        """Join `parts` into one text, in order."""
        return cls(
            sequences=[sequence for part in parts for sequence in part.sequences],
            contexts=[context for part in parts for context in part.contexts],
            masks=[mask for part in parts for mask in part.masks],
            domains=[domain for part in parts for domain in part.domains],
        )

    @property
    def token_count(self) -> int:
        """The number of scored positions."""
        return sum(int(mask.sum()) for mask in self.masks)

    @property
    def context_length(self) -> int:
        """The length of the longest sequence."""
        return max(map(len, self.sequences))

    def compute_digest(self) -> str:
        """Return the digest of the sequences and masks, which are hashed only once.

        Checkpoints record it, so all-True masks must not change it.
        """
        return self._digest

    @cached_property
    def _digest(self) -> str:
        digest = digest_sequences(self.sequences)
        if all(mask.all() for mask in self.masks):
            return digest
        return digest_json([digest, digest_sequences(self.masks)])

    @cached_property
    def contexts_digest(self) -> str:
        """The digest of `contexts`."""
        return digest_sequences(self.contexts)

    def save(self, path: Path) -> None:
        """Write the text to the safetensors file `path`. The keys are part of the stored format."""
        tensors = {
            "masks": torch.cat(self.masks),
            "sequences": torch.cat(self.sequences),
            "sequences_lengths": torch.tensor([len(sequence) for sequence in self.sequences]),
            "contexts": torch.cat(self.contexts),
            "contexts_lengths": torch.tensor([len(context) for context in self.contexts]),
        }
        save_file(tensors, path, {"domains": json.dumps(self.domains)})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the text that `save` wrote to `path`. Files of release 0.1.0 have neither masks nor domains."""
        with safe_open(path, "pt") as file:
            lengths = file.get_tensor("sequences_lengths").tolist()
            sequences = list(file.get_tensor("sequences").split(lengths))
            contexts = list(file.get_tensor("contexts").split(file.get_tensor("contexts_lengths").tolist()))
            if (metadata := file.metadata()) is None:
                return replace(cls.from_sequences(sequences), contexts=contexts)
            masks = list(file.get_tensor("masks").split(lengths))
            return cls(sequences, contexts, masks, json.loads(metadata["domains"]))


def _list_ngrams(sequence: Tensor) -> list[bytes]:
    """Return the bytes of each n-gram of `sequence`. A sequence shorter than OVERLAP_NGRAM_LENGTH is one n-gram."""
    data = sequence.numpy().tobytes()
    token_bytes = torch.int64.itemsize
    ngram_bytes = token_bytes * min(OVERLAP_NGRAM_LENGTH, len(sequence))
    return [data[start : start + ngram_bytes] for start in range(0, len(data) - ngram_bytes + 1, token_bytes)]


def compute_overlap(sequences: Sequence[Tensor], reference_sequences: Sequence[Tensor]) -> float:
    """Return the fraction of the n-grams of `sequences` that also occur in `reference_sequences`.

    Each sequence is int64 [length] on the CPU, and n is OVERLAP_NGRAM_LENGTH.
    """
    reference_ngrams = {ngram for sequence in reference_sequences for ngram in _list_ngrams(sequence)}
    matches = [ngram in reference_ngrams for sequence in sequences for ngram in _list_ngrams(sequence)]
    return sum(matches) / len(matches)
