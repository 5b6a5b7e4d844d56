"""Split tokenized documents into windows, and select windows up to a token budget.

A position is counted if its prediction is scored. The other positions of a window only provide context.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tessera.models.text.tokens import OVERLAP_NGRAM_LENGTH, Tokens

# Unrelated documents share shorter prefixes, such as a start token or a role marker.
MIN_PREFIX_LENGTH = OVERLAP_NGRAM_LENGTH


@dataclass(frozen=True)
class TokenBudget:
    """How much of a text to select.

    Attributes:
        token_count: Counted positions to select.
        context_length: Maximum length of a sequence.
        max_counted_length: Maximum number of counted positions in a sequence. None keeps documents whole up to
            `context_length`.
        min_sequence_count: Selection continues past `token_count` until it has this many sequences.
        max_total_length: Selection ends early once the sequences, with their uncounted positions, are this long.
    """

    token_count: int
    context_length: int
    max_counted_length: int | None = None
    min_sequence_count: int = 0
    max_total_length: int | None = None

    @property
    def window_length(self) -> int:
        """The maximum number of counted positions in a window."""
        return min(self.max_counted_length or self.context_length, self.context_length)


@dataclass
class Document:
    """A tokenized record, or a chunk of a long one.

    Attributes:
        ids: int64 [length].
        mask: bool [length], True at the counted positions.
        bos_length: 1 if `ids` starts with a token that every sequence must start with, else 0.
        is_record_start: False for the later chunks of a long record.
        shared_prefix_length: Length of the longest prefix that another selected document shares.
    """

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    bos_length: int = 0
    is_record_start: bool = True
    shared_prefix_length: int = 0


class Window(NamedTuple):
    """A sequence: `indices` selects its tokens from `document.ids`, and `mask` its counted positions."""

    document: Document
    indices: NDArray[np.int64]
    mask: NDArray[np.bool_]


def _measure_common_prefix(first_ids: NDArray[np.int64], second_ids: NDArray[np.int64]) -> int:
    length = min(len(first_ids), len(second_ids))
    return int(np.append(first_ids[:length] != second_ids[:length], True).argmax())


def _mask_repeated_prefixes(documents: Iterable[Document]) -> Iterator[Document]:
    """Count a prefix only in the first document that has it, and drop duplicate documents."""
    sorted_keys: list[bytes] = []  # the longest common prefix of a key is with an adjacent key
    # Each document, with its coverage: the positions that it or an earlier document with the same prefix counts.
    entries: dict[bytes, tuple[Document, NDArray[np.bool_]]] = {}
    for document in documents:
        if document.is_record_start and len(document.ids) >= MIN_PREFIX_LENGTH:
            key = document.ids.tobytes()
            if key in entries:
                continue
            index = bisect_left(sorted_keys, key)
            coverage = document.mask.copy()
            for adjacent_key in sorted_keys[max(index - 1, 0) : index + 1]:
                adjacent_document, adjacent_coverage = entries[adjacent_key]
                prefix_length = _measure_common_prefix(document.ids, adjacent_document.ids)
                if prefix_length >= MIN_PREFIX_LENGTH:
                    # The prefix's last position predicts the first token that differs, so it is still counted.
                    prefix = slice(prefix_length - 1)
                    document.mask[prefix] &= ~adjacent_coverage[prefix]
                    coverage[prefix] |= adjacent_coverage[prefix]
                    document.shared_prefix_length = max(document.shared_prefix_length, prefix_length)
                    adjacent_document.shared_prefix_length = max(adjacent_document.shared_prefix_length, prefix_length)
            sorted_keys.insert(index, key)
            entries[key] = document, coverage
        yield document


def _split_unmasked(document: Document, budget: TokenBudget) -> Iterator[Window]:
    """Split a `document` in which every position is counted into consecutive windows."""
    stride = budget.window_length - document.bos_length
    for start in range(document.bos_length, len(document.ids), stride):
        indices = np.r_[: document.bos_length, start : min(start + stride, len(document.ids))]
        yield Window(document, indices, document.mask[indices])


def _split_masked(document: Document, budget: TokenBudget) -> Iterator[Window]:
    """Split `document` so that each counted position is in one window, after as much context as fits."""
    positions = np.flatnonzero(document.mask)
    while len(positions):
        # A window that cannot start at the document's start still gives half of its length to context.
        max_stop = max(budget.context_length, positions[0] + budget.context_length // 2)
        candidates = positions[: budget.window_length]
        counted_positions = candidates[candidates < max_stop]
        # Include the token that the last counted position predicts, which perplexity needs.
        stop = min(counted_positions[-1] + 2, max_stop, len(document.ids))
        start = max(stop - budget.context_length, 0)
        indices = np.r_[: document.bos_length, start + document.bos_length : stop]
        yield Window(document, indices, np.isin(indices, counted_positions))
        positions = positions[len(counted_positions) :]


def _split_document(document: Document, budget: TokenBudget) -> Iterator[Window]:
    return _split_unmasked(document, budget) if document.mask.all() else _split_masked(document, budget)


def _interleave_windows(documents: Iterable[Document], budget: TokenBudget) -> Iterator[Window]:
    """Yield the first window of every document, then the second window of every document, and so on."""
    pending: deque[Iterator[Window]] = deque()

    def drain_pending() -> Iterator[Iterator[Window]]:
        while pending:
            yield pending.popleft()

    splits = (_split_document(document, budget) for document in documents)
    for windows in chain(splits, drain_pending()):
        if (window := next(windows, None)) is not None:
            yield window
            pending.append(windows)


def _extract_contexts(window: Window) -> Iterator[NDArray[np.int64]]:
    """Yield the excerpts of `window` that the overlap check compares.

    Each holds the n-grams that end in one span of counted positions. A prefix that documents share is excluded.
    """
    ids = window.document.ids
    positions = window.indices[window.mask]
    positions = positions[positions >= window.document.bos_length]
    first_index = max(window.document.shared_prefix_length, window.document.bos_length)
    span_starts = np.flatnonzero(np.diff(positions) > 1) + 1
    for span in filter(len, np.split(positions, span_starts)):
        start = max(span[0] + 2 - OVERLAP_NGRAM_LENGTH, first_index)
        start = max(min(start, len(ids) - OVERLAP_NGRAM_LENGTH), window.document.bos_length)
        yield ids[start : max(span[-1] + 2, start + OVERLAP_NGRAM_LENGTH)]


def select_windows(documents: Iterable[Document], budget: TokenBudget, domain: str) -> Tokens:
    """Select windows until `budget` is met.

    Args:
        documents: Consumed lazily. Their masks are modified in place, to count each shared prefix once.
        budget: A larger `token_count` selects a superset of the positions.
        domain: The domain of every sequence.

    Returns:
        The windows as sequences, longest first.
    """
    windows: list[Window] = []
    remaining_count = budget.token_count
    total_length = 0
    for document, indices, mask in _interleave_windows(_mask_repeated_prefixes(documents), budget):
        counted_positions = np.flatnonzero(mask)
        has_enough_sequences = len(windows) + 1 >= budget.min_sequence_count
        is_truncated = has_enough_sequences and 0 < remaining_count < len(counted_positions)
        stop = counted_positions[remaining_count - 1] + 1 if is_truncated else len(indices)
        windows.append(Window(document, indices[:stop], mask[:stop]))
        remaining_count -= len(counted_positions)
        total_length += stop
        is_too_long = budget.max_total_length is not None and total_length >= budget.max_total_length
        if has_enough_sequences and (remaining_count <= 0 or is_too_long):
            break
    contexts = [torch.tensor(context) for window in windows for context in _extract_contexts(window)]
    windows.sort(key=lambda window: -len(window.indices))  # so that batches need little padding
    return Tokens(
        sequences=[torch.from_numpy(window.document.ids[window.indices]) for window in windows],
        contexts=contexts,
        masks=[torch.from_numpy(window.mask) for window in windows],
        domains=[domain] * len(windows),
    )
