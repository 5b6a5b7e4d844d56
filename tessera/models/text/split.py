"""Split a text into two halves that share no sequence: one to search on, and one to confirm the result on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tessera.models.text.tokens import Tokens, compute_overlap

type Half = Literal["search", "confirmation"]

MAX_ADDED_OVERLAP = 0.25  # with the search text, as a fraction of the scored n-grams of an added sequence


def _select_sequences(tokens: Tokens, indices: Sequence[int]) -> Tokens:
    return replace(
        tokens,
        sequences=[tokens.sequences[index] for index in indices],
        masks=[tokens.masks[index] for index in indices],
        domains=[tokens.domains[index] for index in indices],
    )


def _list_sequence_keys(tokens: Tokens) -> list[bytes]:
    return [sequence.numpy().tobytes() for sequence in tokens.sequences]


def split_tokens(tokens: Tokens, extended_tokens: Tokens) -> dict[Half, Tokens]:
    """Assign the sequences of each domain alternately to the confirmation and the search, which gets at most half.

    Args:
        tokens: The text to split. It alone determines the search text, which may be empty.
        extended_tokens: The same text, with any tokens that --extend added. Those go to the confirmation.
    """
    keys = _list_sequence_keys(tokens)
    # By domain, the confirmation's counts less the search's.
    token_surplus: Counter[str] = Counter()
    sequence_surplus: Counter[str] = Counter()
    is_search_by_key: dict[bytes, bool] = {}
    for key, mask, domain in zip(keys, tokens.masks, tokens.domains, strict=True):
        token_count = int(mask.sum())
        has_surplus = sequence_surplus[domain] > 0 and token_surplus[domain] >= token_count
        sign = -1 if is_search_by_key.setdefault(key, has_surplus) else 1
        token_surplus[domain] += sign * token_count
        sequence_surplus[domain] += sign
    search = _select_sequences(tokens, [index for index, key in enumerate(keys) if is_search_by_key[key]])
    scored_search = [sequence[mask] for sequence, mask in zip(search.sequences, search.masks, strict=True)]

    def is_confirmation(index: int, key: bytes) -> bool:
        if key in is_search_by_key:
            return not is_search_by_key[key]
        scored = extended_tokens.sequences[index][extended_tokens.masks[index]]
        return compute_overlap([scored], scored_search) <= MAX_ADDED_OVERLAP

    indices = [index for index, key in enumerate(_list_sequence_keys(extended_tokens)) if is_confirmation(index, key)]
    return {"search": search, "confirmation": _select_sequences(extended_tokens, indices)}
