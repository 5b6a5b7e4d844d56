"""The pipeline of `screen`."""

from tessera.encoder.recipe import build_recipe
from tessera.errors import InputError
from tessera.flows.cache.run import start_run
from tessera.flows.context import load_model_context
from tessera.flows.datasets import Datasets
from tessera.flows.options.base import split_items
from tessera.flows.options.model_commands import ScreenOptions
from tessera.flows.pipelines.encode import DEFAULT_EFFORTS
from tessera.flows.stages.calibration import calibrate_model
from tessera.flows.stages.screening import Screen
from tessera.flows.stages.text import prepare_text, validate_no_overlap
from tessera.flows.type_aliases import Report
from tessera.format.rungs import Rung


def _parse_layer_indices(text: str | None, layer_count: int) -> list[int]:
    if text is None:
        return sorted({layer_count * sixths // 6 for sixths in (1, 3, 5)})
    if not set(split_items(text)) <= set(map(str, range(layer_count))):
        raise InputError(f"--layers takes numbers from 0 to {layer_count - 1}, separated by commas, not {text!r}.")
    return sorted(map(int, split_items(text)))


def run_screen(options: ScreenOptions) -> Report:
    """Compare each combination of `options.rungs` and `options.recipes` with the baselines, on `options.layers`."""
    recipe_names = split_items(options.recipes)
    rungs = [Rung.parse(spec, recipe_name) for spec in split_items(options.rungs) for recipe_name in recipe_names]
    model = load_model_context(options.model, options.device, options.list_private_paths())
    recipe = build_recipe(options.effort or DEFAULT_EFFORTS[model.device.type])
    datasets = Datasets(model, options.model, options)
    calibration = datasets.validate_available(datasets.specify_calibration())
    evaluation = datasets.specify_evaluation(options)
    layer_indices = _parse_layer_indices(options.layers, len(model.layerwise_model.layer_names))

    with start_run(options) as run:
        calibration_text = prepare_text(run, datasets, calibration)
        text = prepare_text(run, datasets, evaluation)
        validate_no_overlap(text, calibration_text)
        calibrated = calibrate_model(run, model, calibration_text, recipe)
        stage = Screen(calibrated, text, list(dict.fromkeys(rungs)), layer_indices)
        screening = run.run_stage(stage, "screen", [calibrated.hessians, text])
    return {"layers": layer_indices, **screening.output.to_dict(), **run.summarize()}
