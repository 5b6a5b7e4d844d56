"""Compiles a module's kernels in parallel. Serial compilation would dominate a model's first load."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import triton


def compile_in_parallel(launches: Sequence[Callable[[], object]]) -> None:
    """Call each of `launches` in its own thread. A kernel that several of them use is compiled once.

    Exceptions are discarded: the route check at load repeats the launches and raises them there.
    """
    with (
        warnings.catch_warnings(),  # Triton edits the filters, and its threads would not restore them
        ThreadPoolExecutor(len(launches)) as compile_pool,
        triton.AsyncCompileMode(compile_pool, ignore_errors=True),
        ThreadPoolExecutor(len(launches)) as launch_pool,
    ):
        for launch in launches:
            launch_pool.submit(copy_context().run, launch)
