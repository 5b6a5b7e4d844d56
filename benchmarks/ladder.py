"""What a ladder costs: for each terminal, the bits per weight that a direct encode of equal KL would save.

Some layers are encoded both ways from the same Hessians, and are dequantized into the float32 model.
"""

import argparse
import math
import sys
from pathlib import Path

import torch

from tessera.checkpoint.decode import build_quantized_weight
from tessera.encoder.codebook import codebook
from tessera.encoder.encode import encode_groups
from tessera.encoder.recipe import build_recipe
from tessera.flows.cache.run import start_run
from tessera.flows.context import load_model_context
from tessera.flows.datasets import Datasets
from tessera.flows.options.model_commands import ScreenOptions
from tessera.flows.pipelines.encode import DEFAULT_EFFORTS
from tessera.flows.stages.calibration import calibrate_model
from tessera.flows.stages.text import load_tokens, prepare_text
from tessera.format.accountant import compute_encoded_bytes
from tessera.format.rungs import BF16, Rung
from tessera.kernels.weights import dequantize_weight
from tessera.models.loading import compute_logits, load_model

PLACEHOLDER_DIGEST = "00" * 32


def calibrate_source(options):
    """Return the CalibratedModel for the ScreenOptions `options`, and the evaluation sequences, each [1, length]."""
    context = load_model_context(options.model, options.device)
    datasets = Datasets(context, options.model, options)
    calibration = datasets.specify_calibration()
    evaluation = datasets.specify_evaluation(options)
    recipe = build_recipe(DEFAULT_EFFORTS[context.device.type])
    with start_run(options) as run:
        calibrated = calibrate_model(run, context, prepare_text(run, datasets, calibration), recipe)
        sequences = load_tokens(prepare_text(run, datasets, evaluation)).sequences
    return calibrated, [tokens[None].to(context.device) for tokens in sequences]


def encode_stages(calibrated, names, rung):
    """Encode the matrices `names` of `calibrated` at `rung`, and return the stages of each by name."""
    context = calibrated.model
    codebooks = {BF16: codebook(BF16, calibrated.recipe.state_bits)}
    stages = {}
    for group, members in context.inventory.partition_by_group(names).items():
        groups = calibrated.load_groups({group: members})
        encoded_units = encode_groups(groups, [rung] * len(members), calibrated.recipe, PLACEHOLDER_DIGEST)
        for name, encoded in zip(members, encoded_units, strict=True):
            stages[name] = build_quantized_weight(encoded.unit, codebooks).stages
    return stages


@torch.no_grad()
def print_ladder_costs(calibrated, sequences, ladder, layer_indices):
    """Print a Markdown table that compares each terminal of `ladder` with a direct encode.

    Args:
        calibrated: The source model with its Hessians.
        sequences: The text to measure KL on.
        ladder: A rung with several terminals.
        layer_indices: The layers to encode.
    """
    context = calibrated.model
    inventory = context.inventory
    names = [
        name
        for index in layer_indices
        for name in context.layerwise_model.select_layer_modules(index, inventory.layer_matrix_names)
    ]
    model = load_model(context.source.directory, context.device)

    def iterate_log_probabilities():
        return (compute_logits(model, tokens).log_softmax(-1) for tokens in sequences)

    teacher = list(iterate_log_probabilities())

    def measure_terminals(rung):
        """Yield the bits per weight and the KL at each terminal of `rung`."""
        stages = encode_stages(calibrated, names, rung)
        for stage_count, terminal in enumerate(rung.terminals, 1):
            for name in names:
                model.get_submodule(name).weight.copy_(sum(map(dequantize_weight, stages[name][:stage_count])))
            pairs = zip(teacher, iterate_log_probabilities(), strict=True)
            kl = torch.cat([(log_p.exp() * (log_p - log_q)).sum(-1).flatten() for log_p, log_q in pairs]).mean().item()
            print(terminal, kl, file=sys.stderr)
            encoded_bytes = compute_encoded_bytes(inventory, dict.fromkeys(names, terminal))
            yield 8 * encoded_bytes / inventory.count_weights(names), kl

    direct_points = [point for q256 in ladder.ladder for point in measure_terminals(Rung(BF16, q256))]
    min_bits, max_kl = direct_points[0]
    max_bits, min_kl = direct_points[-1]
    log_kl_per_bit = math.log(max_kl / min_kl) / (max_bits - min_bits)
    print("| Terminal | Direct: bits | KL | Ladder: bits | KL | Cost in bits |\n|---|---|---|---|---|---|")
    rows = zip(ladder.ladder, direct_points, measure_terminals(ladder), strict=True)
    for q256, (bits, kl), (ladder_bits, ladder_kl) in rows:
        cost = ladder_bits - bits + math.log(ladder_kl / kl) / log_kl_per_bit
        print(f"| {q256 / 256:g} | {bits:.3f} | {kl:.3g} | {ladder_bits:.3f} | {ladder_kl:.3g} | {cost:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a directory with wikitext2-test.txt and wikitext2-valid.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ladder", default="3,4,6")
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 11, 19, 27])
    parser.add_argument("--eval-tokens", type=int, default=4096)
    options = parser.parse_args()
    ladder = Rung.parse_ladder(options.ladder)
    screen_options = ScreenOptions(  # the ledger records the run as a screening, which attests nothing
        model=options.model,
        rungs=str(ladder),
        calibration=options.corpus / "wikitext2-valid.txt",
        eval_text=options.corpus / "wikitext2-test.txt",
        eval_tokens=options.eval_tokens,
    )
    calibrated, sequences = calibrate_source(screen_options)
    print_ladder_costs(calibrated, sequences, ladder, options.layers)
