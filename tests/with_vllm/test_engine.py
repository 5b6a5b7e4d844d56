"""Evidence measured through real vLLM, which runs in a subprocess."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import tessera
from support.tiny import save_tiny_model
from tessera.contracts.runtime import Target
from tessera.errors import EngineError, InputError
from tessera.serving.engine import start_engine

EVAL_OPTIONS = {"eval_tokens": 1024, "device": "cpu"}
PLAN = {
    "default": "fp8@3",
    "units": {"*.q_proj": "fp8@2.5", "*.o_proj": "bf16@3", "*.0.*.experts.*": "int8@3", "*.1.*.experts.*": "nvfp4@3"},
}
MARKER_VARIABLE = "TESSERA_TEST"  # set to this process's id, and inherited by every process that a test starts


class EncodedModel(NamedTuple):
    model: Path
    checkpoint: Path
    torch_report: dict


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory, vllm_python):
    """A mixture of experts, a checkpoint of it that uses all four families, and its evaluation on `torch`."""
    directory = tmp_path_factory.mktemp("mixtral")
    model = save_tiny_model("mixtral", directory / "model")
    checkpoint = directory / "out"
    (directory / "plan.json").write_text(json.dumps(PLAN))
    tessera.encode(model, plan=directory / "plan.json", out=checkpoint, calibration_tokens=1024, device="cpu")
    return EncodedModel(model, checkpoint, tessera.eval(checkpoint, teacher=model, engine="torch", **EVAL_OPTIONS))


def get_serve_result(report):
    (stage,) = (stage for stage in report["stages"] if stage["stage"] == "serve")
    return tessera.Ledger().show(stage["receipt"])[0]["result"]


def list_marked_processes():
    return [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(MARKER_VARIABLE) == str(os.getpid())
    ]


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_one_rank_has_the_kl_of_the_torch_engine(mixtral):
    expected = mixtral.torch_report
    report = tessera.eval(mixtral.checkpoint, teacher=mixtral.model, **EVAL_OPTIONS)
    assert report["engine"] == "vllm"
    assert report["kl_mean"] == pytest.approx(expected["kl_mean"], rel=0.02)
    assert report["decode"] == pytest.approx(expected["decode"], rel=0.02)
    assert report["decode"]["kl_mean"] == pytest.approx(report["decode"]["prefill_kl_mean"], rel=0.02)
    assert report["routes"] == ["cpu-decode", "cpu-direct", "cpu-grouped"]
    generation = get_serve_result(report)["generation"]
    expected_generation = get_serve_result(expected)["generation"]
    assert generation["prompt"] == expected_generation["prompt"]
    assert generation["source"] == expected_generation["source"]
    assert generation["student"]


@pytest.mark.slow
def test_two_ranks_agree_with_one_and_each_has_a_census(mixtral, tmp_path):
    expected = mixtral.torch_report
    tessera.shard(mixtral.checkpoint, ranks=2, expert_parallel=True, out=tmp_path)
    report = tessera.eval(tmp_path, teacher=mixtral.model, ranks=2, mode="resident", **EVAL_OPTIONS)
    assert report["kl_mean"] == pytest.approx(expected["kl_mean"], rel=0.05)  # activation scales become rank-local
    ranks = get_serve_result(report)["ranks"]
    (single_rank,) = get_serve_result(expected)["ranks"]
    assert [rank["routes"]["decode"].keys() for rank in ranks] == [single_rank["routes"]["decode"].keys()] * 2


@pytest.mark.slow
def test_engine_crash_fails_the_run_and_names_the_log(mixtral, cli, home, monkeypatch):
    monkeypatch.setenv(MARKER_VARIABLE, str(os.getpid()))
    monkeypatch.setenv("VLLM_PLUGINS", "")
    exit_status, _, stderr = cli(
        "eval", mixtral.checkpoint, "--teacher", mixtral.model, "--eval-tokens", 256, "--device", "cpu"
    )
    (log_path,) = (home / "logs").glob("*.checkpoint.log")
    assert exit_status == 4
    assert str(log_path) in stderr
    assert "Unknown quantization method: tessera" in stderr
    assert [run["status"] for run in tessera.Ledger().runs()] == ["failed"]
    assert not tessera.Ledger().sql("FROM evaluations")
    assert not list_marked_processes()


def test_unresponsive_engine_times_out_and_is_killed(mixtral, tmp_path, monkeypatch):
    monkeypatch.setenv(MARKER_VARIABLE, str(os.getpid()))
    monkeypatch.setenv("TESSERA_ENGINE_TIMEOUT", "1")
    with (
        pytest.raises(EngineError, match="no answer in 1 s"),
        start_engine(mixtral.checkpoint, Target("vllm", "streamed", "cpu"), 64, tmp_path / "log", lambda: None),
    ):
        pass
    wait_until(lambda: not list_marked_processes(), timeout=10)


@pytest.mark.slow
def test_engine_does_not_outlive_a_killed_run(mixtral, home, tmp_path):
    arguments = ["eval", mixtral.checkpoint, "--teacher", mixtral.model, "--eval-tokens", "256"]
    environment = os.environ | {MARKER_VARIABLE: str(os.getpid()), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-m", "tessera", *arguments], env=environment) as run:
        # The engine's watchdog is a shell.
        wait_until(lambda: any(child.name() == "sh" for child in psutil.Process(run.pid).children()), timeout=300)
        run.send_signal(signal.SIGKILL)
    wait_until(lambda: not list_marked_processes() and not list(tmp_path.glob("tessera-*")), timeout=10)


def test_interpreter_without_vllm_is_rejected_immediately(mixtral, monkeypatch):
    monkeypatch.setenv("TESSERA_VLLM_PYTHON", sys.executable)
    with pytest.raises(InputError, match=r"cannot serve with vLLM.*vllm"):
        tessera.eval(mixtral.checkpoint, teacher=mixtral.model, **EVAL_OPTIONS)


def test_invalid_rank_count_is_rejected_with_the_valid_counts(mixtral):
    with pytest.raises(InputError, match="Use one of: 2, 4"):
        tessera.promote(mixtral.model, bits=4, ranks=3, **EVAL_OPTIONS)
    assert tessera.admit(mixtral.checkpoint, ranks=3, device="cpu")["level"] == "readable"
