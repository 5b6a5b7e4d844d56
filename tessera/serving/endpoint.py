"""A client of a running OpenAI-compatible server, which reports only the top-k log-probabilities at each position."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import Any

import httpx
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tessera.errors import EngineError, InputError

API_KEY_VARIABLE = "TESSERA_ENDPOINT_KEY"
TIMEOUT = httpx.Timeout(900, connect=10)
TRANSIENT_STATUSES = (429, 502, 503, 504)
MAX_RETRIES = 5
MAX_DELAY_SECONDS = 120
MAX_QUOTED_CHARACTERS = 300
MAX_LISTED_MODELS = 20
REPLACEMENT_CHARACTER = "\ufffd"
TOKEN_ID_PREFIX = "token_id:"  # vLLM names tokens in this form if a request sets `return_tokens_as_token_ids`
UNKNOWN_TOKEN_ID = -1


def _get_retry_delay(response: httpx.Response, retry_index: int) -> float:
    """Return the delay in seconds: from Retry-After, which is a number or a date, or else by exponential backoff."""
    header = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return int(header) if header.isdigit() else max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return 2.0**retry_index


def _send_with_retries(send_request: Callable[[], httpx.Response]) -> httpx.Response:
    response = send_request()
    for retry_index in range(MAX_RETRIES):
        delay = _get_retry_delay(response, retry_index)
        if response.status_code not in TRANSIENT_STATUSES or delay > MAX_DELAY_SECONDS:
            break
        time.sleep(delay)
        response = send_request()
    return response


def _build_auth_headers() -> dict[str, str]:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):  # checked here, because httpx's error would quote the key
        raise InputError(f"{API_KEY_VARIABLE} contains a character that is not printable ASCII. Correct the key.")
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _validate_status(response: httpx.Response, url: str) -> None:
    if response.is_success:
        return
    summary = f"{url} answered {response.status_code}: {response.text[:MAX_QUOTED_CHARACTERS]!r}."
    if response.status_code in TRANSIENT_STATUSES:
        raise EngineError(
            f"{summary} It did not recover within {MAX_RETRIES} retries of at most {MAX_DELAY_SECONDS} s each. "
            "Run the command again later."
        )
    error_class = InputError if response.is_client_error else EngineError
    raise error_class(
        f"{summary} It may need a key in {API_KEY_VARIABLE}, or a lower --top-k; "
        "`vllm serve --max-logprobs` raises that limit."
    )


def _decode_as_latin1(token: str, byte_by_code_point: dict[int, int]) -> str:
    """Decode a `token` that is not valid UTF-8 to one character for each byte.

    Args:
        token: A vocabulary entry: a byte-fallback token such as `<0xE9>`, or a byte-level BPE string.
        byte_by_code_point: The inverse of byte-level BPE's mapping from bytes to characters.
    """
    if match := re.fullmatch("<0x([0-9A-F]{2})>", token):
        return chr(int(match[1], 16))
    return token.translate(byte_by_code_point)


class Endpoint:
    """One model of a server. The constructor checks that the server has that model.

    Args:
        url: The server's address, with or without `/v1` or `/v1/completions`.
        model: The model's name on the server. It may be None if the server has only one.
        load_tokenizer: Returns the model's tokenizer. It is called only if the server names tokens by their text.

    Raises:
        InputError: The server rejects the request, or `model` does not select one of its models.
        EngineError: The server is unreachable, fails, or returns a malformed response.
    """

    def __init__(self, url: str, model: str | None, load_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        self.url = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url) + "/v1"
        self._load_tokenizer = load_tokenizer
        served_models = self._send_request("GET", "models", lambda body: [str(entry["id"]) for entry in body["data"]])
        if model not in served_models and (model is not None or len(served_models) != 1):
            model_list = ", ".join(served_models[:MAX_LISTED_MODELS]) or "no model"
            raise InputError(f"{url} serves {model_list}. Name one with --served-name.")
        self.model = model or served_models[0]

    def fetch_top_logprobs(self, sequence: list[int], k: int) -> tuple[Tensor, Tensor]:
        """Fetch the server's `k` most probable next tokens after each token of `sequence`.

        Returns:
            Token ids as int64 [len(sequence), k + 1], and their log-probabilities as float64 of the same shape. The
            extra column is for the actual next token, which the server may add. An id of -1 marks an unused entry, or
            a token that its text does not identify.

        Raises:
            InputError: The server rejects the request, or does not echo a prompt's log-probabilities.
            EngineError: The server is unreachable, fails, or returns a malformed response.
        """
        request_body = {
            "model": self.model,
            "prompt": sequence,
            "logprobs": k,
            "echo": True,
            "max_tokens": 1,
            "temperature": 1,
            "return_tokens_as_token_ids": True,
        }
        parse_response = partial(self._parse_top_logprobs, position_count=len(sequence), k=k)
        return self._send_request("POST", "completions", parse_response, request_body)

    def _send_request[T](self, method: str, path: str, parse_response: Callable[[Any], T], body: object = None) -> T:
        """Send `body` as JSON to `path`, with retries, and return `parse_response` of the response's JSON."""
        url = f"{self.url}/{path}"
        send_request = partial(httpx.request, method, url, json=body, headers=_build_auth_headers(), timeout=TIMEOUT)
        try:
            response = _send_with_retries(send_request)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(f"{self.url} did not answer: {error}.") from error
        _validate_status(response, url)
        try:
            return parse_response(response.json())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EngineError(f"{url} returned a malformed response ({error!r}).") from error

    def _parse_top_logprobs(self, response_body: Any, position_count: int, k: int) -> tuple[Tensor, Tensor]:
        choice_logprobs = response_body["choices"][0].get("logprobs") or {}
        if "top_logprobs" not in choice_logprobs:
            raise InputError(
                f"{self.url} gives no log-probabilities for a prompt's tokens: like llama.cpp's server, it "
                "ignores `echo`. Use a server that echoes them, such as vLLM or SGLang."
            )
        positions = choice_logprobs["top_logprobs"][1:]  # nothing predicts the first token
        if len(positions) != position_count:
            raise ValueError(f"expected {position_count} positions, got {len(positions)}; the server must echo prompts")
        token_ids = np.full((position_count, k + 1), UNKNOWN_TOKEN_ID)
        logprobs = np.zeros((position_count, k + 1))
        for position, logprob_by_name in enumerate(positions):
            token_ids[position, : len(logprob_by_name)] = list(map(self._resolve_token_id, logprob_by_name))
            logprobs[position, : len(logprob_by_name)] = list(logprob_by_name.values())
        if not np.isfinite(logprobs).all():
            raise ValueError("a log-probability is not finite")
        return torch.from_numpy(token_ids), torch.from_numpy(logprobs)

    def _resolve_token_id(self, name: str) -> int:
        if name.startswith(TOKEN_ID_PREFIX):
            return int(name.removeprefix(TOKEN_ID_PREFIX))
        return self._token_id_by_text.get(name, UNKNOWN_TOKEN_ID)

    @cached_property
    def _token_id_by_text(self) -> dict[str, int]:
        """The id of each token that its text identifies uniquely, for a server that names tokens by their text.

        SGLang decodes a token that is not valid UTF-8 as Latin-1, so the byte 0xE9 is ambiguous with the token "é".
        """
        tokenizer = self._load_tokenizer()
        texts = tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))])
        invalid_utf8_ids = [token_id for token_id, text in enumerate(texts) if REPLACEMENT_CHARACTER in text]
        byte_by_code_point = {ord(character): byte for byte, character in bytes_to_unicode().items()}
        latin1_texts = [
            _decode_as_latin1(token, byte_by_code_point) for token in tokenizer.convert_ids_to_tokens(invalid_utf8_ids)
        ]
        text_counts = Counter([*texts, *latin1_texts])
        return {text: token_id for token_id, text in enumerate(texts) if text_counts[text] == 1}
