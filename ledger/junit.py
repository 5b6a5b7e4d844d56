"""Conversion of a JUnit XML report, as `pytest --junitxml` writes it, to a receipt."""

import subprocess
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from tessera.errors import InputError
from tessera.format.documents import read_text
from tessera.ledger.storage.receipts import Receipt

OUTCOMES = ("passed", "failed", "skipped")
REMEDY = "Pass a file written by `pytest --junitxml`"


def _parse_test_case(test_case: ElementTree.Element) -> dict[str, str | None]:
    """Convert a `<testcase>` element to an item of the receipt's `tests` list."""
    skipped_element = test_case.find("skipped")
    if any(child.tag in ("failure", "error") for child in test_case):
        outcome = "failed"
    else:
        outcome = "passed" if skipped_element is None else "skipped"
    return {
        "test": "::".join(filter(None, [test_case.get("classname"), test_case.get("name")])),
        "outcome": outcome,
        "reason": None if skipped_element is None else skipped_element.get("message"),
    }


def _get_git_commit() -> str:
    """Return the working directory's commit hash, with the suffix `-dirty` if there are uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError("Cannot determine the Git commit of the working directory. Pass --commit.") from error


def build_test_receipt(path: Path, commit: str | None, device: str) -> Receipt:
    """Build a `tests` receipt with the outcome of each test.

    Args:
        path: A JUnit XML file.
        commit: The commit that was tested. None selects the working directory's.
        device: The architecture that the tests ran on, such as `sm_90`.

    Raises:
        InputError: The file is not XML or has no tests, or the commit cannot be determined.
    """
    try:
        root = ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not XML: {error}. {REMEDY}.") from error
    tests = [_parse_test_case(test_case) for test_case in root.iter("testcase")]
    if not tests:
        raise InputError(f"{path} has no <testcase> element. {REMEDY}.")
    outcome_counts = Counter(test["outcome"] for test in tests)
    result = {outcome: outcome_counts[outcome] for outcome in OUTCOMES} | {"tests": tests}
    return Receipt("tests", {"commit": commit or _get_git_commit(), "device": device}, result)
