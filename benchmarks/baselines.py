"""KL of GPTQ with the Hessians that Tessera calibrates: int4 in groups of 64, or stock NVFP4 with W4A4."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from texts import WINDOW, write_texts

from tessera.encoder.recipe import build_recipe
from tessera.flows.cache.run import start_run
from tessera.flows.context import load_model_context
from tessera.flows.datasets import Datasets
from tessera.flows.options.model_commands import ScreenOptions
from tessera.flows.pipelines.encode import DEFAULT_EFFORTS
from tessera.flows.stages.calibration import calibrate_model
from tessera.flows.stages.reference import iterate_baseline_logits, prepare_teacher
from tessera.flows.stages.text import prepare_text
from tessera.gates.baselines import Nvfp4Quantizer, RtnQuantizer

METHODS = {"int4": (RtnQuantizer(4, 64), "bf16"), "nvfp4": (Nvfp4Quantizer(), "e2m1")}  # with the activations' grid
GPTQ_BATCH_WEIGHTS = 2**26


def build_gptq_function(calibrated, quantizer):
    """Return a function from a matrix's name to its GPTQ weights.

    GPTQ launches several kernels for each column, so it processes a batch of matrices of one shape at once.
    """
    model = calibrated.model
    matrices = model.inventory.matrices
    pending_names = list(model.inventory.layer_matrix_names)
    results = {}

    def get_gptq_weight(name, weight):
        if name not in results:
            shape = (matrices[name].rows, matrices[name].columns)
            similar = [other for other in pending_names if (matrices[other].rows, matrices[other].columns) == shape]
            names = list(dict.fromkeys([name, *similar]))[: max(GPTQ_BATCH_WEIGHTS // max(shape) // shape[1], 1)]
            weights = torch.stack(model.read_weights(names)).float()
            hessians = [calibrated.load_hessian(matrices[other].group).H[: shape[1], : shape[1]] for other in names]
            results.update(zip(names, torch.vmap(quantizer.apply_gptq)(weights, torch.stack(hessians)), strict=True))
            pending_names[:] = [other for other in pending_names if other not in results]
        return results.pop(name)

    return get_gptq_weight


def measure_gptq(model_argument, method, scratch_directory, **evaluation_options):
    """Return the evaluation of GPTQ by `method`, with default calibration. `evaluation_options` select the text."""
    quantizer, grid = METHODS[method]
    options = ScreenOptions.parse({"model": model_argument, "rungs": "", **evaluation_options})
    model = load_model_context(options.model, options.device)
    datasets = Datasets(model, options.model, options)
    with start_run(options) as run:
        calibration_text = prepare_text(run, datasets, datasets.specify_calibration(uses_context_length=False))
        calibrated = calibrate_model(run, model, calibration_text, build_recipe(DEFAULT_EFFORTS[model.device.type]))
        teacher = prepare_teacher(run, datasets, prepare_text(run, datasets, datasets.specify_evaluation(options)))
        quantize_weight = build_gptq_function(calibrated, quantizer)
        names = model.inventory.layer_matrix_names
        logits = iterate_baseline_logits(teacher, names, quantize_weight, grid, scratch_directory)
        return teacher.evaluate_student(logits, lambda _: None).to_dict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with wikitext2-test.txt and wikitext2-valid.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--method", choices=METHODS, default="int4")
    parser.add_argument("--texts", nargs="+", default=["standard"], help="standard, tuning, code, or a file")
    parser.add_argument("--windows", type=int, default=24, help="of 1,024 tokens, for texts but the standard one")
    arguments = parser.parse_args()

    row = {"method": arguments.method}
    with tempfile.TemporaryDirectory() as scratch:
        texts = write_texts(arguments.model, arguments.corpus, Path(scratch))
        for name in arguments.texts:
            token_count = (24 if name == "standard" else arguments.windows) * WINDOW
            text_options = {"eval_text": texts.get(name, name), "eval_tokens": token_count}
            evaluation = measure_gptq(arguments.model, arguments.method, Path(scratch, "activations"), **text_options)
            row[Path(name).stem] = [float(f"{evaluation[key]:.4g}") for key in ("kl_mean", "kl_low", "kl_high")]
    print(json.dumps(row))
