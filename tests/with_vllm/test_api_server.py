"""`vllm serve` as users start it, and `tessera eval --endpoint` against that server."""

from pathlib import Path
from typing import NamedTuple

import pytest

import tessera
from support.vllm_server import CHAT_TOKEN_COUNT, request_chat, run_api_server
from tessera.errors import InputError
from tessera.serving.vllm.interpreter import PRIVACY_ENVIRONMENT

EVAL_OPTIONS = {"eval_tokens": 512, "device": "cpu"}
CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


class Server(NamedTuple):
    url: str
    log_path: Path


@pytest.fixture(scope="module")
def server(encoded, tmp_path_factory, vllm_python):
    """A server whose only options are its host and port, so it is compiled, which is vLLM's default."""
    log_path = tmp_path_factory.mktemp("server") / "log"
    command = [Path(vllm_python).with_name("vllm"), "serve", encoded, "--host", "127.0.0.1"]
    with run_api_server(command, log_path, PRIVACY_ENVIRONMENT | CPU_ENVIRONMENT) as url:
        yield Server(url, log_path)


def test_server_completes_a_chat_and_logs_its_attestation(server):
    response = request_chat(server.url)
    assert response["usage"]["completion_tokens"] == CHAT_TOKEN_COUNT
    assert response["choices"][0]["message"]["role"] == "assistant"
    assert "is NOT attested" in server.log_path.read_text()


def test_endpoint_bounds_bracket_the_exact_kl(server, encoded, llama):
    exact = tessera.eval(encoded, teacher=llama, engine="torch", **EVAL_OPTIONS)
    top_2 = tessera.eval(encoded, teacher=llama, endpoint=server.url, top_k=2, floor=1e-4, **EVAL_OPTIONS)
    top_20 = tessera.eval(encoded, teacher=llama, endpoint=server.url, top_k=20, floor=1e-4, **EVAL_OPTIONS)
    assert 0 < top_2["kl_lower"] < top_20["kl_lower"] < exact["kl_mean"] < top_20["kl_upper"] < top_2["kl_upper"]
    assert top_20["served_name"] == encoded.name
    assert top_20["tokens"] == exact["tokens"]
    assert not tessera.Ledger().sql(f"FROM checkpoints WHERE checkpoint = '{exact['digest']}' AND status = 'attested'")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({}, "--max-logprobs"), ({"served_name": "other"}, "--served-name"), ({"floor": 0.5}, "--floor")],
)
def test_endpoint_error_gives_a_remedy(server, encoded, llama, options, remedy):
    with pytest.raises(InputError, match=remedy):
        tessera.eval(encoded, teacher=llama, endpoint=server.url, **options, **EVAL_OPTIONS)
