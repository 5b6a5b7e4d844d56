"""Option models, and the Python signatures that are generated from them."""

import inspect
from pathlib import Path

import pytest

import tessera
from tessera.errors import InputError
from tessera.flows.options.model_commands import EvalOptions, PromoteOptions


@pytest.mark.parametrize("options", [{"bits": "4"}, {"plan": {"default": "fp8@4"}}, {"bits": 4, "famly": "bf16"}])
def test_python_options_of_a_wrong_type_are_named(llama, options):
    with pytest.raises(tessera.errors.InputError, match=list(options)[-1]):
        tessera.promote(llama, **options)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("gate", {"model": "m", "rung": "fp8@4"}),
        ("sweep", {"device": "cpu"}),
        ("promote", {"bits": 4, "ladder": "3,4"}),
        ("encode", {"out": "o", "rung": "fp8@4", "policy": "p.toml"}),
        ("eval", {"teacher": "m", "against": "prod"}),
    ],
)
def test_a_python_option_that_the_command_would_ignore_is_refused(command, options):
    with pytest.raises(tessera.errors.InputError, match=f"{command} has no option '{list(options)[-1]}'"):
        getattr(tessera, command)("argument", **options)


def test_a_function_has_the_signature_and_the_documentation_of_its_options():
    parameters = inspect.signature(tessera.encode).parameters
    assert [name for name, parameter in parameters.items() if parameter.default is parameter.empty] == ["model", "out"]
    assert (parameters["model"].kind, parameters["bits"].annotation) == (
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        float | None,
    )
    assert all(f"    {name}: " in tessera.encode.__doc__ for name in parameters)


def test_a_run_records_the_changed_options_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()  # any other name may be one on the hub
    values = {"checkpoint": Path("out"), "teacher": "owner/name", "eval_text": "a.txt", "mode": None, "home": "home"}
    assert EvalOptions.parse(values | {"ranks": 1, "progress": True}).to_run_inputs() == {
        "command": "eval",
        "checkpoint": str(tmp_path / "out"),
        "model": "owner/name",
        "eval_text": (str(tmp_path / "a.txt"),),
    }


def test_a_list_of_families_equals_a_comma_separated_string():
    assert PromoteOptions(model="m", bits=4, family=["fp8", "bf16"]) == PromoteOptions(
        model="m", bits=4, family="fp8,bf16"
    )


def test_an_invalid_value_is_not_quoted_in_the_error():
    with pytest.raises(InputError, match="endpoint") as raised:
        tessera.eval("checkpoint", teacher="m", endpoint=["http://user:secret@127.0.0.1"])
    assert "secret" not in str(raised.value)
    assert raised.value.__suppress_context__
