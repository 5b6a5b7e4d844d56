"""Selecting and tokenizing the records of a text."""

import shutil
import tracemalloc

import numpy as np
import pytest

from support.model_texts import write_records
from tessera.errors import InputError
from tessera.models.text.windows import TokenBudget


def test_small_budget_samples_chunks_from_the_whole_file(read_sequences):
    sequences = read_sequences("a.txt", "".join(letter * 40000 for letter in "abcdefgh"), token_count=2400)
    assert len({sequence[0] for sequence in sequences}) >= 7


def test_document_of_long_tokens_stays_whole(reader, tmp_path):
    reader.tokenizer.add_tokens(["=" * 20])
    path = write_records(tmp_path / "a.jsonl", [{"text": "=" * 20 * 500}])
    assert list(map(len, reader.read(path, TokenBudget(10**6, 512), "a").sequences)) == [500]


def test_text_needs_a_tokenizer_and_token_ids_do_not(read_sequences, llama, tmp_path):
    without_tokenizer = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("token*", "*.jinja"))
    assert read_sequences("a.jsonl", '{"input_ids": [1, 2]}', model_directory=without_tokenizer) == [[1, 2]]
    with pytest.raises(InputError, match="no tokenizer"):
        read_sequences("a.txt", "text", model_directory=without_tokenizer)


def test_peak_memory_depends_on_the_selected_tokens_and_not_on_the_file_size(reader, tmp_path):
    ids = np.random.default_rng(0).integers(300, size=(1000, 1000))
    path = write_records(tmp_path / "a.jsonl", ({"input_ids": row.tolist()} for row in ids))
    tracemalloc.start()
    try:
        assert reader.read(path, TokenBudget(4096, 512), "a").token_count == 4096
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < path.stat().st_size / 4
