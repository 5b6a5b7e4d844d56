"""The endpoint client against servers that throttle requests, or whose responses differ from vLLM's."""

from contextlib import contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from support.local_server import serve_http
from support.tiny import build_byte_tokenizer
from tessera.errors import EngineError, InputError
from tessera.serving import endpoint

NOW = 1_800_000_000


@contextmanager
def connect_client(logprobs=None, failures=(), load_tokenizer=build_byte_tokenizer):
    """Yield a client of a server that returns each of `failures`, a status and headers, and then `logprobs`."""
    pending_failures = list(failures)

    def build_response(path):
        if path.endswith("models"):
            return 200, {}, {"data": [{"id": "model"}]}
        if pending_failures:
            return *pending_failures.pop(0), b"busy"
        return 200, {}, {"choices": [{"logprobs": logprobs}]}

    with serve_http(build_response) as url:
        yield endpoint.Endpoint(url, None, load_tokenizer)


@pytest.fixture
def delays(monkeypatch):
    """The duration in seconds of each sleep that the client requests. No time passes."""
    durations = []
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=durations.append, time=lambda: NOW))
    return durations


def test_transient_status_is_retried_after_its_retry_after_delay(delays):
    failures = [(429, {"Retry-After": 7}), (503, {"Retry-After": formatdate(NOW + 30, usegmt=True)}), (503, {})]
    with connect_client({"top_logprobs": [None, {"token_id:5": -0.5}]}, failures) as client:
        assert client.fetch_top_logprobs([0], 1)[0].tolist() == [[5, -1]]
    assert delays == [7, 30, 4]


@pytest.mark.parametrize(("headers", "expected"), [({}, [1, 2, 4, 8, 16]), ({"Retry-After": 3600}, [])])
def test_retries_are_bounded_in_number_and_delay(delays, headers, expected):
    with connect_client(failures=[(429, headers)] * 9) as client, pytest.raises(EngineError, match="answered 429"):
        client.fetch_top_logprobs([0], 1)
    assert delays == expected


def test_text_that_is_ambiguous_with_a_latin1_byte_identifies_no_token():
    tokenizer = build_byte_tokenizer()
    tokenizer.add_tokens(["Ã©", "Ã©a"])  # "é" and "éa", in byte-level BPE's encoding
    top_logprobs = {"é": -1.0, "\ufffd": -2.0, "éa": -3.0}
    with connect_client({"top_logprobs": [None, top_logprobs]}, load_tokenizer=lambda: tokenizer) as client:
        assert tokenizer.decode([len(tokenizer) - 2]) == "é"
        assert client.fetch_top_logprobs([0], 2)[0].tolist() == [[-1, -1, len(tokenizer) - 1]]


@pytest.mark.parametrize("logprobs", [{"content": [{"id": 5, "logprob": -0.5}]}, None])
def test_server_without_echo_is_rejected_with_the_cause(logprobs):
    with connect_client(logprobs) as client, pytest.raises(InputError, match=r"llama\.cpp.*echo"):
        client.fetch_top_logprobs([0], 1)
