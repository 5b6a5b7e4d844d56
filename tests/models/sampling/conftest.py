"""Fixtures for the sampling tests."""

import pytest

from support.model_texts import build_vocabulary


@pytest.fixture(scope="module")
def vocabulary(llama):
    return build_vocabulary(llama)
