"""Numba's thread count. Numba initializes once per process, so each test runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parents[2]
SCRIPT = """
import ctypes, numba, torch
from support.kernel_units import CODEBOOKS, build_matrix
from tessera.kernels.linear import CodedLinear
from tessera.kernels.viterbi.search import search_trellis

torch.set_num_threads({thread_count})
{statement}
print(torch.get_num_threads(), numba.get_num_threads())
"""
FIRST_USES = {
    "search": "search_trellis(torch.zeros(1, 256), torch.full((1,), 16, dtype=torch.uint8), CODEBOOKS['bf16'])",
    "multiply": "CodedLinear([build_matrix('bf16', 64, 64)], 'streamed', torch.device('cpu'))(torch.zeros(1, 64))",
}


def run_script(script, **variables):
    """Run `script` with the environment `variables`, and return the words that it prints."""
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": python_path}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()


@pytest.mark.skipif(sys.platform != "linux", reason="queries GNU OpenMP")
@pytest.mark.parametrize("first_use", FIRST_USES)
def test_numba_uses_torchs_thread_count_and_leaves_nesting_disabled(first_use):
    script = SCRIPT.format(thread_count=2, statement=FIRST_USES[first_use])
    script += "print(ctypes.CDLL(None).omp_get_nested())"
    assert run_script(script, NUMBA_NUM_THREADS="3") == ["2", "2", "0"]


def test_loading_a_resident_module_preserves_a_thread_count_of_one():
    statement = "CodedLinear([build_matrix('bf16', 64, 64)], 'resident', 'cpu')"
    assert run_script(SCRIPT.format(thread_count=1, statement=statement)) == ["1", "1"]
