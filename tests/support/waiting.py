"""Polling for something that another thread or process does."""

import time


def wait_until(condition, timeout_seconds=300):
    """Return the first true result of `condition`. The test fails if there is none within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"no result within {timeout_seconds} seconds"
        time.sleep(0.2)
    return result
