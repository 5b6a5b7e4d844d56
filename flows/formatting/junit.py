"""The JUnit XML that --junit writes: one test case, which passes exactly if the command exits with 0."""

from xml.etree import ElementTree

from tessera.flows.formatting.text import Row, escape_control_characters, format_lines

JUNIT_HEADER = '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="tessera"'
PROBLEM_TAGS = {"fail": "failure", "inconclusive": "failure", "error": "error"}  # by outcome
PROPERTY_KEYS = (
    "run", "digest", "kl_mean", "kl_lower", "kl_upper", "ratio", "ratio_low", "ratio_high", "against_ratio", "tokens"
)  # fmt: skip


def format_junit(
    command: str, test_name: str, outcome: str, reason: str | None, *, report: Row, details: str, seconds: float
) -> str:
    """Return the XML document of one run.

    Args:
        command: The command's name.
        test_name: Names the model and the subject. CI systems track a test across runs by it.
        outcome: A verdict, `done` or `error`.
        reason: The verdict's reason or the error's message.
        report: The command's report, whose PROPERTY_KEYS become properties.
        details: The report as the terminal shows it.
        seconds: The run's duration.
    """
    problem_tag = PROBLEM_TAGS.get(outcome)
    duration = f"{seconds:.3f}"
    totals = {f"{tag}s": str(int(tag == problem_tag)) for tag in ("failure", "error")} | {
        "tests": "1",
        "time": duration,
    }
    root = ElementTree.Element("testsuites", {"name": "tessera", **totals})
    suite = ElementTree.SubElement(root, "testsuite", {"name": f"tessera {command}", **totals})
    properties = ElementTree.SubElement(suite, "properties")
    for key in PROPERTY_KEYS:
        if report.get(key) is not None:
            ElementTree.SubElement(properties, "property", name=key, value=str(report[key]))
    # XML cannot represent most control characters, and ElementTree does not check for them.
    name = escape_control_characters(test_name)
    test_case = ElementTree.SubElement(suite, "testcase", classname=f"tessera.{command}", name=name, time=duration)
    if problem_tag:
        message = escape_control_characters(reason or outcome)
        body = ElementTree.SubElement(test_case, problem_tag, type=outcome, message=message)
    else:
        body = ElementTree.SubElement(test_case, "system-out")
    body.text = format_lines(details.split("\n"))
    ElementTree.indent(root)
    return f"{JUNIT_HEADER.partition('\n')[0]}\n{ElementTree.tostring(root, encoding='unicode')}\n"
