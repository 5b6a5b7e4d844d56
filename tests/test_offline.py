"""With only loopback and a cached model, everything works, and no process tries to reach or look up another host."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from support.isolated import TRACED, get_isolation_prefix, list_contacted_hosts
from support.tiny import add_custom_code, add_to_hub_cache, generate_prose

pytestmark = pytest.mark.slow

COMMANDS = """
import json, sys
from tessera.cli.main import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""
SMALL_RUN_ARGUMENTS = "--calibration-tokens 1024 --eval-tokens 1024"


@pytest.fixture
def run_offline(llama, tmp_path):
    """Runs commands where `owner/tiny` is in the hub's cache. The model has code of its own, and paths have accents."""
    (directory := tmp_path / "Zoë's files [1] #2").mkdir()
    marker_path = add_custom_code(model := shutil.copytree(llama, directory / "my modèl"))
    add_to_hub_cache(model, directory / "hf/hub")
    (directory / "été 1.txt").write_text(generate_prose(0), encoding="utf-8")

    def run(*commands):
        excluded_prefixes = ("PREFECT", "DO_NOT", "CI", "HF_", "VLLM", "TRITON_INTERPRET")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
        environment |= {"HF_HOME": str(directory / "hf"), "TESSERA_HOME": str(directory / "my hôme")}
        script = [sys.executable, "-c", COMMANDS, json.dumps(list(map(shlex.split, commands)))]
        start = [
            *get_isolation_prefix(),
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            *TRACED,
            tmp_path / "trace",
        ]
        subprocess.run([*start, *script], env=environment, cwd=directory, check=True, timeout=1200)
        assert list_contacted_hosts(tmp_path / "trace") == {"loopback"}
        assert not marker_path.exists() and not list(directory.glob("my hôme/prefect/storage/*"))

    return run


def test_from_a_cached_model_to_a_release(run_offline):
    run_offline(
        "doctor",
        "encode owner/tiny --rung fp8@4 --calibration-tokens 1024 --out 'my chéckpoint'",
        "eval 'my chéckpoint' --teacher owner/tiny --eval-text 'été 1.txt' --eval-tokens 512",
        "promote 'my modèl' --checkpoint 'my chéckpoint' --eval-tokens 1024",
        f"promote owner/tiny --bits 4 {SMALL_RUN_ARGUMENTS}",
        "release 'my chéckpoint' --alias prod",
        "resolve prod",
        "decode 'my chéckpoint' --out 'dé coded'",
        "ledger sql 'SELECT now()::DATE AS today, to_json(scope) FROM rungs' --format parquet",
        "ledger export --out 'my lédger.gz'",
        "ledger import 'my lédger.gz'",
        "report --out 'my répört.html'",
    )


def test_through_vllm_on_two_ranks(run_offline, vllm_python):
    run_offline(f"promote owner/tiny --rung fp8@4 --engine vllm --device cpu --ranks 2 {SMALL_RUN_ARGUMENTS}")
