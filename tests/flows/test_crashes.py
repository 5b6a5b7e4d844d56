"""However a promotion ends, the next gives the same bytes and one verdict."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.isolated import get_isolation_prefix
from support.tiny import build_tiny_model, save_model

NOTHING, KILLED = {"running": 0, "attested": 0, "rungs": 0}, [-signal.SIGKILL]


def run_crash_script(*arguments, within=()):
    environment = {"OMP_NUM_THREADS": "1", "NUMBA_THREADING_LAYER": "workqueue", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    command = [*within, sys.executable, "-P", Path(__file__).parents[1] / "support" / "crashing.py", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


@pytest.fixture(scope="module")
def results(llama, tmp_path_factory):
    return run_crash_script(llama, tmp_path_factory.mktemp("Zoë's homes [1]"))


@pytest.mark.slow
def test_a_run_killed_at_each_stage_in_turn(results):
    assert results["clean"].items() >= {"verdicts": 1, "attested": 1, "running": 0, "sound": True}.items()
    assert results["after kills"] == [NOTHING] * (results["clean"]["stages"] - 1)
    assert results["killed"] == results["clean"] | {"statuses": ["done", "interrupted"]}


@pytest.mark.slow
def test_runs_that_are_killed_while_writing_or_whose_writes_fail(results):
    assert (results["writing"], results["short"]) == (KILLED, [[1]] * 3)
    assert results["full"] == results["clean"] | {"statuses": ["done", "failed", "interrupted"]}


@pytest.mark.slow
def test_an_output_that_was_half_moved_in_does_not_load_and_is_written_again(results):
    refusal, digest = results["half moved"]
    assert (results["moving"], digest) == (KILLED, results["clean"]["result"][0])
    assert "config.json is missing" in refusal


@pytest.mark.slow
def test_two_runs_at_once_in_one_home(results):
    assert results["together"] == [0, 0]
    assert results["shared"] == results["clean"]


@pytest.mark.slow
def test_a_real_disk_that_is_full_or_read_only(llama, tmp_path):
    results = run_crash_script(llama, tmp_path, "disk", within=get_isolation_prefix())
    (full, read_only), stopped = results["output"], [row for row in results["errors"] if row[0]]
    assert "bytes free" in full and "Read-only" in read_only and "bytes free" in results["home"]
    assert len(stopped) > 8 and all("A disk is full" in error and left == NOTHING for error, left in stopped)
    assert results["disk"] == results["clean"] | {"statuses": ["done", "failed"]}


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "disk", "stage"), [(4096, "48m", "calibrate"), (256, "64m", "encode")])
def test_a_stage_that_cannot_fit_stops_before_its_work(tmp_path, tokens, disk, stage):
    model = save_model(build_tiny_model(hidden_size=512, num_hidden_layers=32, vocab_size=32768), tmp_path / "model")
    (home := tmp_path / "home").mkdir()
    script = f'mount -t tmpfs -o size={disk} none "$TESSERA_HOME" && exec "$@"'
    encode = ["encode", model, "--rung", "fp8@4", "--calibration-tokens", str(tokens), "--out", tmp_path / "out"]
    command = [*get_isolation_prefix(), "sh", "-c", script, "sh", Path(sys.executable).with_name("tessera"), *encode]
    ended = subprocess.run(command, env=os.environ | {"TESSERA_HOME": str(home)}, capture_output=True, text=True)
    assert ended.returncode == 4 and "a stage needs at least" in ended.stderr
    assert ("admit" in ended.stderr) == (stage == "encode")
    assert not (tmp_path / "out").exists()
