"""The manual: its examples run, and its commands and links exist."""

import asyncio
import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import tessera
from support.manual import BLOCK, MODEL, NEEDS_SERVER, ROOT, ExampleRunner
from support.original_units import build_unit_file
from support.tiny import build_tiny_model, save_model
from tessera.cli.commands import COMMANDS
from tessera.cli.ledger_commands import GROUPS
from tessera.cli.main import build_app
from tessera.flows import datasets
from tessera.ledger import contract

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/*.md"))
SIZES = {"hidden_size": 192, "intermediate_size": 192, "vocab_size": 384}  # for three ranks, as SmolLM2 has
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3}


def list_shell_lines(page):
    return [
        line for language, code in BLOCK.findall(page.read_text()) if language == "sh" for line in code.splitlines()
    ]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the files that the pages assume. A tiny model in it has the names of those on the hub."""
    directory = tmp_path_factory.mktemp("manual")
    (directory / MODEL.removesuffix("-Instruct")).symlink_to(
        save_model(build_tiny_model(**SIZES, **HEADS), directory / MODEL)
    )
    (directory / "unit.tessera").write_bytes(build_unit_file("E4M3", 1024, 8, 8))
    (directory / "tests.xml").write_text('<testsuite><testcase name="test_one"/></testsuite>')
    (directory / "contracts/evidence").mkdir(parents=True)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", "Start"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESSERA_HOME", str(tmp_path_factory.mktemp("manual's home")))
        patch.setattr(contract, "PACKAGED_CONTRACT_PATH", directory / "attested.json")  # `make contract` writes there
        for tokens in datasets.DEFAULT_TOKEN_COUNTS.values():
            for device in tokens:
                patch.setitem(tokens, device, 1024)
        yield directory


@pytest.fixture(scope="module")
def readme_results(example_directory, tmp_path_factory):
    """The directory that the README leaves, and what each of its commands printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(
            directory := shutil.copytree(example_directory, tmp_path_factory.mktemp("readme") / "here", symlinks=True)
        )
        return directory, ExampleRunner().run_page(README)


def test_the_readme_leads_from_a_model_to_a_release(readme_results, cli):
    directory, printed = readme_results
    assert tessera.resolve("prod")["digest"] == tessera.verify(directory / "checkpoint")["digest"]
    assert any(run["model"].endswith("SmolLM2-135M") for run in tessera.Ledger().runs())  # `make demo`
    assert "times that of the control" in printed[f"tessera gate plan.json --model {MODEL}"]
    status, _, error = cli("serve", "prod")
    assert (status, "vLLM is not installed" in error) == (2, True)


def test_a_notebook_promotes_and_says_which_rungs_are_attested_and_why(readme_results, cli):
    async def run_cell():  # a kernel's event loop is running
        return tessera.promote(readme_results[0] / MODEL, rung="fp8@4")

    reason = asyncio.run(run_cell())["reason"]
    assert re.match(rf"fp8@4 +attested\n(.+\n)+because +pass: {re.escape(reason)}", cli("ledger", "why")[1])
    cells = re.findall("<td>(.*)</td>", tessera.Ledger().why()._repr_html_())
    assert cells[:3] == ["fp8@4", "attested", f"pass: {reason}"]
    assert "<b>" not in tessera.Ledger().sql("SELECT '<b>' AS \"<b>\"")._repr_html_()
    assert (tessera.Ledger().why(model="another"), "promote" in dir(tessera)) == ([], True)


@parametrize_pages([page for page in PAGES if BLOCK.search(page.read_text())])
@pytest.mark.slow
def test_a_pages_examples_run(page, readme_results, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readme_results[0], tmp_path / "here", symlinks=True))
    ExampleRunner().run_page(page)


@pytest.mark.slow
@parametrize_pages([page for page in PAGES if any(map(NEEDS_SERVER.search, list_shell_lines(page)))])
def test_a_pages_servers_run(page, readme_results, vllm_python, tmp_path, monkeypatch):
    monkeypatch.delenv("TESSERA_VLLM_PYTHON")  # the other commands keep to the quicker engine
    monkeypatch.chdir(shutil.copytree(readme_results[0], tmp_path / "here", symlinks=True))
    ExampleRunner(vllm_python).run_page(page)


@pytest.mark.slow
def test_the_readmes_chat_is_served_in_the_scope_of_its_evidence(
    example_directory, vllm_python, home, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "here", symlinks=True))
    (answer,) = (
        json.loads(text) for command, text in ExampleRunner(vllm_python).run_page(README).items() if "curl" in command
    )
    assert (answer["model"], answer["choices"][0]["message"]["role"]) == ("prod", "assistant")
    assert "is attested in this scope" in Path("server.log").read_text()


def test_every_command_has_an_example():
    examples = "\n".join(line for page in (README, *PAGES) for line in list_shell_lines(page))
    names = [*COMMANDS, *(f"{group} {name}" for group, commands in GROUPS.items() for name in commands)]
    assert [name for name in names if not re.search(rf"^tessera {name}\b", examples, re.MULTILINE)] == []


@parametrize_pages([README, *PAGES])
def test_what_a_page_names_within_sentences_exists(page):
    text = BLOCK.sub("", page.read_text())
    for program, name, *words in filter(lambda words: words[1:], map(str.split, re.findall("`([^`]+)`", text))):
        options = [word for word in words if word.startswith("--")]
        if program == "make":
            assert f"\n{name}:" in (ROOT / "Makefile").read_text()
        elif (program, name) == ("python", "-m"):
            assert importlib.util.find_spec(words[0]), words[0]
        elif program == "python":
            script = (ROOT / name).read_text()
            assert all(f'"{option}"' in script for option in options), name
        elif program == "tessera" and "--help" not in (name, *options):
            command = build_app(name)[name]
            command = command[words[0]] if name in GROUPS and words else command
            flags = (
                {flag for argument in command.assemble_argument_collection() for flag in argument.names}
                if options
                else set()
            )
            assert set(options) <= flags | {"--json"}, (name, options)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
