"""KL in teacher-forced decoding, which uses other kernels than prefill: first of one sequence, then of batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tessera.contracts.census import RouteCounts
from tessera.errors import CheckError
from tessera.gates.divergence import BatchLogits, compute_token_kl
from tessera.gates.results import DecodeKl
from tessera.models.text.tokens import Tokens
from tessera.serving.engine import Engine

MAX_SEQUENCE_COUNT = 16
MAX_BATCH_COUNT = 4
STEP_COUNT = 32
PROMPT_LENGTH = 96  # longer where the scored positions come later
MAX_PREFILL_TOKENS = MAX_SEQUENCE_COUNT * PROMPT_LENGTH  # vLLM must prefill a batch's prompts in one step


class DecodeBatch(NamedTuple):
    """Sequences that are decoded together, from position `start` up to `stop`."""

    sequence_indices: list[int]
    start: int
    stop: int


def plan_decode_batches(masks: Sequence[Tensor]) -> Iterator[DecodeBatch]:
    """Batch the longest sequences, given their `masks`, so that each batch decodes the most scored positions."""

    def build_batch(anchor_index: int, max_size: int) -> DecodeBatch:
        positions = masks[anchor_index][1:].nonzero()[:, 0] + 1  # position 0 is always prefilled
        stop = int(positions[positions < max(PROMPT_LENGTH, int(positions[0])) + STEP_COUNT][-1]) + 1
        start = max(stop - STEP_COUNT, 1)
        members = [index for index in remaining if len(masks[index]) >= stop and masks[index][start:stop].any()]
        return DecodeBatch(members[: min(max_size, max(MAX_PREFILL_TOKENS // start, 1))], start, stop)

    def count_positions(batch: DecodeBatch) -> int:
        return sum(int(masks[index][batch.start : batch.stop].sum()) for index in batch.sequence_indices)

    decodable = (index for index, mask in enumerate(masks) if mask[1:].any())
    remaining = sorted(decodable, key=lambda index: -len(masks[index]))[:MAX_SEQUENCE_COUNT]
    for max_size in (1, *[MAX_SEQUENCE_COUNT] * (MAX_BATCH_COUNT - 1)):
        if remaining:
            batch = max((build_batch(anchor_index, max_size) for anchor_index in remaining), key=count_positions)
            remaining = [index for index in remaining if index not in batch.sequence_indices]
            yield batch


class DecodeCheck:
    """Decodes when it is constructed, and compares with the teacher and with prefill as their batches arrive.

    Args:
        engine: The engine that serves the student.
        text: The evaluation text.
        device: The device of the logits.
    """

    def __init__(self, engine: Engine, text: Tokens, device: torch.device) -> None:
        self.routes: dict[str, list[RouteCounts]] = {}
        self._decoded: dict[int, tuple[Tensor, Tensor]] = {}  # by sequence: its scored positions, and their logits
        self._kl: list[Tensor] = []
        self._sequence_offset = 0
        for number, (indices, start, stop) in enumerate(plan_decode_batches(text.masks), 1):
            tokens = torch.stack([text.sequences[index][:stop] for index in indices]).to(device)
            for index, logits in zip(indices, engine.decode_teacher_forced(tokens, start)[0], strict=True):
                mask = text.masks[index][start:stop].to(device)
                self._decoded[index] = mask.nonzero()[:, 0] + start, logits[mask]
            self.routes[f"the evaluation's decoding of {len(indices)} at once (batch {number})"] = (
                engine.collect_route_counts()
            )

    def compare_batch(self, teacher: BatchLogits, prefill: Tensor) -> tuple[BatchLogits, Tensor]:
        """Compare with the logits `teacher` and `prefill` of the text's next batch, and return them unchanged."""
        for row in range(len(prefill)):
            if (decoded := self._decoded.pop(self._sequence_offset + row, None)) is not None:
                positions, logits = decoded
                index = torch.full_like(positions, row), positions
                expected = teacher[index]
                self._kl.append(
                    torch.stack([compute_token_kl(expected, student) for student in (logits, prefill[index])])
                )
        self._sequence_offset += len(prefill)
        return teacher, prefill

    def summarize_kl(self) -> DecodeKl | None:
        """Return the mean KL, or None if no position was decoded. Raise CheckError if it is not finite."""
        if not self._kl:
            return None
        decoded, prefilled = torch.cat(self._kl, 1).double()
        if not decoded.isfinite().all():
            raise CheckError("The served model's logits are not finite in decoding, so it has no KL.")
        return DecodeKl(kl_mean=decoded.mean().item(), prefill_kl_mean=prefilled.mean().item(), tokens=len(decoded))
