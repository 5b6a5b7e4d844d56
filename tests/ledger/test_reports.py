import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

import tessera
from support.browsing import open_chromium
from support.crowded_ledger import append_external_baseline, append_plan_copies
from support.promoting import HOSTILE_MODEL_NAME
from tessera.flows.formatting.explanations import format_explanations
from tessera.ledger import Ledger

LIST_OVERLAPS_SCRIPT = """
    const intersects = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const shapes = [...document.querySelectorAll('.chart text, .chart .mark > *')];
    return [...document.querySelectorAll('.chart text')].filter(text => shapes.some(
        shape => shape !== text && intersects(text.getBoundingClientRect(), shape.getBoundingClientRect())
    )).map(text => text.textContent);
"""
LIST_BROKEN_LINKS_SCRIPT = """
    const targets = [...document.querySelectorAll('a')].map(link => link.getAttribute('href').slice(1));
    return targets.filter(target => !document.getElementById(target));
"""


@pytest.fixture
def browser(tmp_path):
    with open_chromium(tmp_path / "profile") as driver:
        yield driver


def test_a_model_card_has_the_evidence_once_and_keeps_the_sources_licence(reports, tmp_path):
    directory = shutil.copytree(reports["plan"]["checkpoint"], tmp_path / "copy")
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe source's description.\n")
    for _ in range(2):
        directory = Path(tessera.release(directory, alias="prod", engine="torch")["checkpoint"])
    card = (directory / "README.md").read_text()
    assert card.startswith("---\nlicense: apache-2.0\n---\n")
    for expected_text in ("source's description", "## Evidence", reports["plan"]["receipt"]):
        assert card.count(expected_text) == 1, expected_text
    assert f"{reports['plan']['kl_mean']:.4g}" in card
    assert r"\<img" in card


def open_report(browser, directory):
    """Write the report into `directory`, load it, and return a function that finds elements by a CSS selector."""
    tessera.report(out=directory / "report.html")
    browser.get((directory / "report.html").as_uri())
    return partial(browser.find_elements, "css selector")


def test_the_html_report_opens_with_the_aliases_uses_names_and_links_to_receipts(reports, tmp_path, browser):
    tessera.release(reports["plan"]["checkpoint"], alias="prod", why="<i>the smallest", engine="torch")
    tessera.release(reports["rung"]["checkpoint"], alias="edge", engine="torch")
    tessera.revoke("edge", why="wrong text")
    find_elements = open_report(browser, tmp_path)
    assert find_elements("img, script, link, i") == []
    assert find_elements("table")[0].get_dom_attribute("id") == "aliases"
    _, edge, prod = (row.text for row in find_elements("#aliases tr"))
    assert re.search("revoked fp8@3 on .*wrong text", edge)
    for expected_text in ("attested", "plan at 4.00 bits", HOSTILE_MODEL_NAME, reports["plan"]["reason"], "smallest"):
        assert expected_text in prod
    assert not re.search("[0-9a-f]{12}", find_elements("body")[0].text)

    failed = next(row.text for row in find_elements("#verdicts tr") if "bad.json" in row.text)
    assert re.match(r"\d{4}-\d\d-\d\d", failed)
    assert reports["bad"]["reason"] in failed
    assert reports["bad"]["costliest_units"][0]["unit"] in failed
    labels = {label.text for label in find_elements(".label")}
    assert {"prod: plan at 4.00 bits", "control at 4.00 bits", "nearest int3, groups of 64"} < labels
    assert f"{reports['bad']['texts'][1]['kl_mean']:.4g}" in find_elements(".domains")[0].text
    shares = [float(share) for share in re.findall(r"\d+\.\d", find_elements(".map.kl")[0].text)]
    assert (len(shares), round(sum(shares))) == (14, 100)

    assert browser.execute_script(LIST_BROKEN_LINKS_SCRIPT) == []
    find_elements("#attestation .revoked")[0].click()
    receipt_body = find_elements(":target pre")[0].text.split("\n", 2)[2]
    assert json.loads(receipt_body)["inputs"]["rung"] == "fp8@3"


def test_no_label_of_a_crowded_chart_overlaps_a_label_or_a_mark(reports, tmp_path, browser):
    verdict_id = reports["plan"]["receipt"]
    append_plan_copies(Ledger(), verdict_id, 60)
    append_external_baseline(Ledger(), verdict_id, "owner/awq", size_factor=1.15, kl_mean=0.01)
    append_external_baseline(Ledger(), verdict_id, "lossless", size_factor=2.5, kl_mean=0.0)
    find_elements = open_report(browser, tmp_path)
    assert len(find_elements("#aliases tr")) == 1 + 30
    labels = {label.text for label in find_elements(".label")}
    assert {"owner/awq (int4)", "lossless (int4), KL 0", "bad.json"} < labels
    assert len(labels) > 15
    assert browser.execute_script(LIST_OVERLAPS_SCRIPT) == []
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("version", ["v1-history", "v2"])
def test_the_ledgers_of_earlier_releases_are_reported_explained_and_compared(home, tmp_path, version):
    ledger = Ledger()
    ledger.merge(Path(__file__).parents[1] / "golden" / version / "ledger.jsonl.gz")
    assert tessera.report(out=tmp_path / "report.html")["receipts"]
    first_run, *_, last_run = ledger.runs()
    subjects = [first_run["id"], *(row["alias"] for row in ledger.aliases())]
    subjects += [row["checkpoint"] for row in ledger.sql("FROM verdicts ORDER BY verdict LIMIT 2")]
    assert all(format_explanations(ledger.why(subject)) for subject in subjects)
    assert ledger.diff(first_run["id"], last_run["id"])
