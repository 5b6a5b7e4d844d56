"""Fixtures for the text tests."""

import pytest

from support.tiny import BASE_CONFIG
from tessera.models.text.reader import TextReader
from tessera.models.text.windows import TokenBudget


@pytest.fixture
def reader(llama):
    return TextReader(llama, BASE_CONFIG["vocab_size"])


@pytest.fixture
def read_sequences(llama, tmp_path):
    """A function that writes `content`, unless it is None, to the file `name`, and returns its token sequences."""

    def read_file(name, content, token_count=10**6, window_length=100, model_directory=llama):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        budget = TokenBudget(token_count, window_length, window_length)
        text = TextReader(model_directory, BASE_CONFIG["vocab_size"]).read(path, budget, name)
        return [sequence.tolist() for sequence in text.sequences]

    return read_file
