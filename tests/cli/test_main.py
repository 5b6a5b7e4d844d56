"""Parsing, output and errors of the command line."""

import inspect
import re

import pytest

import tessera
from tessera.cli.commands import COMMANDS
from tessera.cli.main import parse_arguments
from tessera.ledger import Ledger


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("promote {model}", "exactly one of"),
        ("promote {model} --bits 4 --rung fp8@4", "exactly one of"),
        ("promote {model} --rung fp8@4 --family bf16", "goes with --bits"),
        ("promote {model} --bits 40", "out of range"),
        ("promote {model} --bits four", "--bits.*valid number"),
        ("promote {model} --bits 4 --engine other", "Use one of: torch"),
        ("promote {model} --bits 4 --ranks 1.5", "--ranks.*valid integer"),
        ("promote {model} --bit 4", "Unknown option"),
        ("promote {here}/none --bits 4 --engine other", "Use one of: torch"),
        ("promote {model} --bits 40 --calibration {here}/empty.txt", "out of range"),
        ("ledger", "command is required"),
        ("promote {model} --bits 4 --mode fast", "streamed.*resident"),
        ("promote {model} --bits 4 --eval-tokens 10", "at least 128"),
        ("promote {model} --bits 4 --eval-tokens 99999999999", "--eval-tokens.*less than or equal to"),
        ("promote {model} --bits 4 --calibration {here}/empty.txt", "has 0 tokens.*at least 128"),
        ("promote {model} --bits 4 --calibration {here}/short.txt", "has 9 tokens.*at least 128"),
        ("promote {model} --bits 4 --policy {here}/empty.txt", "sets nothing"),
        ("promote {here}/none --bits 4", "not a directory"),
        ("promote {here} --bits 4", "no config.json"),
        ("gate {here}/none.json --model {model}", "No such file"),
        ("eval {here} --teacher {model}", "is not a checkpoint"),
        ("verify {here}/none", "does not exist"),
        ("ledger show 00", "No receipt"),
        ("frobnicate", "Unknown command"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_run(cli, llama, home, tmp_path, arguments, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "short.txt").write_text("too short")
    status, output, error = cli(*(part.format(model=llama, here=tmp_path) for part in arguments.split()))
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert re.search(message, error)
    assert Ledger().runs() == []


def test_the_light_commands_print_text_and_json(cli, llama, encoded, tmp_path):
    for command in (("price", llama, "--rung", "fp8@4"), ("verify", encoded), ("inspect", encoded)):
        assert f"{cli(*command, '--json')[1]['file_bytes']:,}" in cli(*command)[1]
    assert cli("decode", encoded, "--out", tmp_path / "out", "--json")[1]["file_bytes"] > 0
    assert cli("ledger", "sql", "SELECT 1.5 AS a, 'nan'::DOUBLE AS b, 2 AS a", "--json")[1] == [
        {"a": 1.5, "b": None, "a_2": 2}
    ]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_each_keyword_of_the_python_function(cli, name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    status, help_text, _ = cli(name, "--help")
    parameters = inspect.signature(getattr(tessera, name)).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
    flags = {flag.replace("-", "_") for flag in re.findall(r"(?m)^│[ *]+--([\w-]+)", help_text)}
    assert (status, flags) == (0, keywords - {"home", "progress"})


@pytest.mark.parametrize(
    ("arguments", "expected_args", "expected_kwargs"),
    [
        (["ledger", "aliases", "none"], ("none",), {}),
        (["ledger", "sql", "-- a comment\nFROM runs"], ("-- a comment\nFROM runs",), {}),
        (["revoke", "@prod", "--why", "- too slow"], ("@prod",), {"why": "- too slow"}),
        (["eval", "c", "--teacher", "null", "--eval-text", "[1]"], ("c",), {"teacher": "null", "eval_text": ["[1]"]}),
        (["serve", "--unattested", "prod", "--port", "80", "-h"], ("prod", "--port", "80", "-h"), {"unattested": True}),
        (["serve", "prod"], ("prod",), {}),
        (["bench", "prod", "--eager"], ("prod",), {"compiled": False}),
        (["bench", "prod", "--compiled"], ("prod",), {"compiled": True}),
    ],
)
def test_values_are_passed_on_as_text(arguments, expected_args, expected_kwargs):
    call = parse_arguments(arguments)
    assert (call.args, call.keywords) == (expected_args, expected_kwargs)
