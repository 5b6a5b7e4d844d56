"""Splitting documents into windows, and counting each position once."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.model_texts import (
    CPU,
    UNLIMITED_BUDGET,
    decode_sequences,
    decode_targets,
    format_json_lines,
    generate_chats,
    write_records,
)
from tessera.models.text.tokens import iterate_batches
from tessera.models.text.windows import Document, TokenBudget, select_windows


@pytest.mark.parametrize("context_length", [128, 1024])
def test_shared_system_prompt_counts_once_and_windows_cover_the_turns(reader, tmp_path, context_length):
    path = write_records(tmp_path / "chats.jsonl", generate_chats(range(500)))
    text = reader.read(path, TokenBudget(4096, context_length), "chats")
    assert text.token_count == 4096
    assert len(set(decode_sequences(text))) == len(text.sequences) > 50
    assert sum("<assistant>" in target for target in decode_targets(text)) >= len(text.sequences) - 2
    assert sum(int(mask.sum()) > 60 for mask in text.masks) == 1


@given(
    mask=st.lists(st.booleans(), min_size=1, max_size=200),
    context_length=st.integers(8, 64),
    max_counted_length=st.integers(8, 64),
    bos_length=st.integers(0, 1),
)
def test_windows_count_each_masked_in_position_once(mask, context_length, max_counted_length, bos_length):
    mask = np.array([False, *mask])
    budget = TokenBudget(10**6, context_length, max_counted_length)
    text = select_windows([Document(np.arange(len(mask)), mask.copy(), bos_length)], budget, "a")
    counted_tokens = [
        int(token)
        for ids, sequence_mask in zip(text.sequences, text.masks, strict=True)
        for token in ids[sequence_mask]
    ]
    assert sorted(counted_tokens) == np.flatnonzero(mask).tolist()
    for sequence in text.sequences:
        assert len(sequence) <= context_length
        assert (sequence[bos_length:].diff() == 1).all()
        assert sequence[:bos_length].tolist() == [0] * bos_length


def test_prefix_that_an_earlier_record_does_not_count_is_still_counted(reader, tmp_path):
    ids = list(range(100))
    records = [
        {"input_ids": ids[:stop], "labels": [-100] * (stop - 10) + ids[stop - 10 : stop]} for stop in (50, 75, 100)
    ]
    assert reader.read(write_records(tmp_path / "a.jsonl", records * 2), UNLIMITED_BUDGET, "a").token_count == 30


def test_every_token_of_uneven_samples_is_used_once(read_sequences):
    sequences = read_sequences(
        "a.jsonl", format_json_lines({"input_ids": [7] * length} for length in (400, 30, 1)), window_length=128
    )
    assert [len(sequence) for sequence in sequences] == [128, 128, 128, 30, 16, 1]
    masks = [mask for _, mask in iterate_batches([torch.tensor(sequence) for sequence in sequences], CPU)]
    assert sum(int(mask.sum()) for mask in masks) == 431
    assert sum(map(len, read_sequences("a.jsonl", None, token_count=200))) == 200
