"""`tessera serve` requires evidence from the runtime that it would start."""

import shlex
import sys
from pathlib import Path

import pytest

import tessera
from support.promoting import HOSTILE_MODEL_NAME
from support.vllm_server import CHAT_TOKEN_COUNT, request_chat, run_api_server
from tessera.contracts.runtime import Target
from tessera.errors import CheckError
from tessera.serving.torch_engine import TorchEngine


def test_serve_rejects_evidence_from_another_runtime_and_suggests_reattest(reports, vllm_python):
    tessera.release(reports["rung"]["checkpoint"], alias="prod", engine="torch")
    with pytest.raises(CheckError, match=r"its evidence is for.* engine torch") as error_info:
        tessera.serve("prod", ["--help"])
    command = shlex.split(str(error_info.value).rpartition("run: ")[2])
    assert command == ["tessera", "reattest", "prod", "--engine", "vllm", "--device", "cpu"]


@pytest.mark.slow
def test_a_pulled_release_is_served_after_reattesting_it_in_vllm(reports, proven, vllm_python, tmp_path):
    tessera.release(reports["plan"]["checkpoint"], alias="prod", engine="torch")
    tessera.publish("prod", tmp_path / "publication")
    home = tmp_path / "new home"
    tessera.pull(tmp_path / "publication", alias="live", allow_unsigned=True, home=home)
    with pytest.raises(CheckError, match="tessera reattest live --engine vllm"):
        tessera.serve("live", ["--help"], home=home)
    report = tessera.reattest("live", engine="vllm", device="cpu", model=proven[0] / HOSTILE_MODEL_NAME, home=home)
    assert (report["verdict"], report["scope"]["runtime"]["engine"]) == ("pass", "vllm")

    environment = {"TESSERA_HOME": str(home), "VLLM_CPU_KVCACHE_SPACE": "1"}
    with run_api_server([sys.executable, "-m", "tessera", "serve", "live"], tmp_path / "log", environment) as url:
        response = request_chat(url, model="live", temperature=0, return_token_ids=True)
    reference = TorchEngine(Path(report["checkpoint"]), Target("torch", "streamed", "cpu"))
    assert response["choices"][0]["token_ids"] == reference.generate_greedy(
        response["prompt_token_ids"], CHAT_TOKEN_COUNT
    )
    assert f"{report['digest'][:12]} is attested" in (tmp_path / "log").read_text()
