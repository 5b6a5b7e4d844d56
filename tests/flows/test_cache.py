"""Cache keys are computed from every field of a stage."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import tessera
from tessera.flows.cache.run import Annotations, start_run
from tessera.flows.cache.stage import Stage
from tessera.flows.options.model_commands import PromoteOptions
from tessera.format.rungs import Rung
from tessera.gates.results import Record


class Output(Record):
    text: str


@dataclass(frozen=True)
class WriteValue(Stage[Output]):
    """Its receipt's inputs omit its only field."""

    kind = "example"
    output_type = Output

    value: object

    def describe_inputs(self):
        return {}

    def execute(self, workspace):
        (workspace.directory / "value.txt").write_text(str(self.value))
        return Output(text=str(self.value))


def run_stages(*stages, annotations=None):
    with start_run(PromoteOptions(model="m", bits=4)) as run:
        return [run.run_stage(stage, "example", annotations=annotations) for stage in stages]


def test_a_field_that_the_receipt_omits_still_invalidates_the_cache(home):
    first, second, third = run_stages(WriteValue(1), WriteValue(2), WriteValue(1))
    assert (first.output.text, second.output.text) == ("1", "2")
    assert third.receipt == first.receipt != second.receipt


def test_the_key_covers_nested_fields_and_a_rungs_recipe():
    stage = WriteValue(WriteValue({"unit": [Rung.parse("fp8@4")]}))
    other = replace(stage, value=WriteValue({"unit": [Rung.parse("fp8@4", "plain")]}))
    assert replace(stage).compute_cache_key() == stage.compute_cache_key() != other.compute_cache_key()


@pytest.mark.parametrize("value", [Path("text.txt"), object(), lambda: 0], ids=["path", "object", "closure"])
def test_an_input_without_an_identity_is_refused(value):
    with pytest.raises(TypeError, match="no cache_identity"):
        WriteValue([value]).compute_cache_key()


def test_annotations_are_recorded_but_do_not_prevent_reuse(home):
    (first,) = run_stages(WriteValue(1), annotations=Annotations({"model": "first"}))
    (second,) = run_stages(WriteValue(1), annotations=Annotations({"model": "second"}))
    assert second.receipt == first.receipt
    assert second.receipt.result == {"text": "1", "model": "first"}


def test_the_log_is_written_even_if_the_program_disables_logging(home):
    logging.disable()
    try:
        (result,) = run_stages(WriteValue(1))
    finally:
        logging.disable(logging.NOTSET)
    assert tessera.logs(result.receipt.run)[-1].endswith(" done")
