"""`promote --target-kl`: its two texts, and the search for the smallest plan that meets a KL."""

from dataclasses import replace

from tessera.allocator.budget import Budget
from tessera.allocator.search import BF16_ENGINE_KL, Probe, SizeSearch
from tessera.errors import InputError
from tessera.flows.cache.run import Run
from tessera.flows.options.model_commands import PromotionRequest
from tessera.flows.options.selection import BudgetSelection
from tessera.flows.pipelines.encode import build_checkpoint, prepare_encoding
from tessera.flows.pipelines.evaluate import EvaluationInputs
from tessera.flows.stages.calibration import CalibratedModel
from tessera.flows.stages.encoding import Encode
from tessera.flows.stages.planning import TraceCurve, allocate_plan
from tessera.flows.stages.reference import prepare_teacher
from tessera.flows.stages.target import EvaluatedProbe, SearchResult
from tessera.flows.stages.text import (
    SampleText,
    StoreText,
    TextResult,
    plan_text_layout,
    prepare_text,
    validate_no_overlap,
)
from tessera.gates.intervals import MIN_INTERVAL_SEQUENCES
from tessera.gates.target import predict_upper_bound
from tessera.models.sampling.default_text import read_packaged_text
from tessera.models.text.split import split_tokens
from tessera.models.text.tokens import Tokens

SEARCH_SEED = 0  # SAMPLING_SEEDS start at 1, and each --extend takes the next seed


def prepare_search_texts(
    run: Run, inputs: EvaluationInputs, request: PromotionRequest, calibration: TextResult
) -> tuple[TextResult, TextResult]:
    """Store the search text and the confirmation text. --extend changes only the latter, and so keeps the plan.

    If the model samples the text, the confirmation text is that of any other promotion, and the search text has
    another seed. Files and the packaged corpus are read to twice the token count, and split.

    Args:
        run: The current run.
        inputs: The evaluation text of a promotion without a search.
        request: The options that `inputs` come from.
        calibration: The text that neither may overlap.

    Raises:
        InputError: A text overlaps `calibration`, or the search text has too few sequences for an interval.
    """
    datasets = inputs.datasets
    spec = inputs.evaluation

    def store_search_text(tokens: Tokens | None) -> TextResult:
        if tokens is None or len(tokens.sequences) < MIN_INTERVAL_SEQUENCES:
            raise InputError(
                f"--target-kl searches on half of the evaluation text, which needs {MIN_INTERVAL_SEQUENCES} sequences. "
                "Give more text, or a shorter --context-length."
            )
        return run.run_stage(StoreText(tokens, is_sampled=not inputs.uses_text_files), "read search text")

    if inputs.uses_text_files:
        arguments = request.options, inputs.policy.min_positions, request.added_token_counts
        search = store_search_text(datasets.specify_evaluation(*arguments, half="search").file_tokens)
        confirmation = prepare_text(run, datasets, datasets.specify_evaluation(*arguments, half="confirmation"))
    elif datasets.model.can_sample:
        layout = plan_text_layout(datasets, spec, spec.token_count)
        sampling = SampleText(datasets.model, datasets.vocabulary, layout, SEARCH_SEED)
        search = run.run_stage(sampling, "sample search text")
        confirmation = prepare_text(run, datasets, spec)
    else:
        layouts = (
            plan_text_layout(datasets, spec, 2 * spec.token_count + added_count)
            for added_count in (0, sum(spec.added_token_counts))
        )
        halves = split_tokens(*(read_packaged_text(datasets.vocabulary, layout, spec.purpose) for layout in layouts))
        search = store_search_text(halves["search"])
        confirmation = run.run_stage(StoreText(halves["confirmation"], is_sampled=True), "read evaluation text")
    for text in (search, confirmation):
        validate_no_overlap(text, calibration)
    return search, confirmation


def search_smallest_plan(
    run: Run, inputs: EvaluationInputs, calibrated: CalibratedModel, selection: BudgetSelection, text: TextResult
) -> SearchResult:
    """Allocate, encode and serve a plan for each size that `SizeSearch` proposes.

    Args:
        run: The current run.
        inputs: The runtime to serve in.
        calibrated: The model and its Hessians.
        selection: The units, their families and `target_kl`.
        text: The search text.
    """
    assert selection.target_kl is not None
    stage = TraceCurve(calibrated, replace(selection, target_kl=None))
    curve = run.run_stage(stage, "predict KL by size", [calibrated.hessians]).output
    engine_kl = BF16_ENGINE_KL if (inputs.target.engine, inputs.target.device) == ("vllm", "cuda") else 0
    search = SizeSearch(curve.encoded_bytes, [kl + engine_kl for kl in curve.predicted_kl], selection.target_kl)
    teacher = prepare_teacher(run, inputs.datasets, text)
    probes: list[EvaluatedProbe] = []
    while (limit := search.propose_size()) is not None:
        arm = f"probe {len(probes) + 1}"
        probe_selection = replace(selection, budget=Budget("encoded_bytes", limit), target_kl=None)
        assignment, allocation = allocate_plan(run, calibrated, probe_selection)
        plan = prepare_encoding(run, Encode(calibrated, assignment), inputs.target, arm, [allocation])
        admitted = build_checkpoint(run, plan, inputs.model_name)
        evaluation = inputs.evaluate_checkpoint(run, admitted, teacher).evaluation
        price = admitted.checkpoint.compute_price()
        upper_bound = predict_upper_bound(evaluation.output, per_domain=inputs.uses_text_files)
        search.probes.append(Probe(price.encoded_bytes, upper_bound))
        probes.append(EvaluatedProbe(admitted, evaluation, upper_bound))
        bits = price.to_dict()["bits_per_weight"]
        run.progress.report_status(arm, f"{bits:.3f} bits, KL {evaluation.output.kl_mean:.4g}")
    return SearchResult(selection.target_kl, probes, probes[search.select_probe()], search.is_saturated)
