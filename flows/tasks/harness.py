"""The context in which lm-eval's code, and the code of a task, is run."""

import io
import os
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec

import numpy as np

from tessera.errors import InputError, TesseraError, summarize_error

# lm-eval's defaults, so that few-shot examples and shuffled choices are the ones that its own command uses.
PYTHON_SEED = 0
NUMPY_SEED = FEWSHOT_SEED = 1234


def _disable_download_counts() -> None:
    """`datasets` and `evaluate` report each load to a server, even that of a local file."""
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `evaluate` is imported later, by the tasks that need it
    import datasets.config

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # the caller may have imported it earlier


@contextmanager
def use_harness(action: str) -> Iterator[None]:
    """Run a block with lm-eval's seeds, without telemetry, and without its output on the terminal.

    Args:
        action: Completes "lm-eval cannot ..." in the error message.

    Raises:
        InputError: lm-eval is not installed, or the block raised an exception.
    """
    if find_spec("lm_eval") is None:
        raise InputError('Tasks need lm-eval, which is an extra: run pip install ".[tasks]" in the clone.')
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            _disable_download_counts()
            random.seed(PYTHON_SEED)
            np.random.seed(NUMPY_SEED)
            yield
    except TesseraError:
        raise
    except Exception as error:  # a task's templates, functions and dataset may raise any exception
        function_name = traceback.extract_tb(error.__traceback__)[-1].name  # some of lm-eval's errors have no message
        cause = f"{summarize_error(error)}, in {function_name}"
        raise InputError(f"lm-eval cannot {action} ({cause}). Check the task and its data.") from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
