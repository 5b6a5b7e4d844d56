"""Numba's thread pool, which uses the same OpenMP runtime as torch's."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import torch


@cache
def _initialize_numba() -> None:
    """Start Numba's threading layer from a temporary thread.

    The thread that starts it is left with an OpenMP thread count of all cores, and with nested parallelism enabled.
    MKL would then start threads for each small matmul inside torch's attention, which takes a hundred times as long.
    """
    with ThreadPoolExecutor(1) as executor:
        executor.submit(numba.get_num_threads).result()


def set_numba_thread_count() -> None:
    """Make Numba use as many threads as torch does. Call this before each parallel Numba loop."""
    _initialize_numba()
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
