"""`--extend`: repeating an inconclusive run with more evaluation text."""

from collections.abc import Sequence

from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError
from tessera.flows.options.model_commands import ComparisonOptions, GateOptions, PromoteOptions, PromotionRequest
from tessera.flows.options.selection import FixedSelection, select_units
from tessera.flows.options.subjects import load_subject
from tessera.flows.pipelines.against import is_alias, open_against, resolve_against
from tessera.flows.type_aliases import JsonObject
from tessera.format.plans import serialize_assignment
from tessera.gates.policy import MAX_TOKEN_COUNT
from tessera.ledger.ledger import Ledger
from tessera.models.source import SourceModel


def build_extended_request(
    run_inputs: JsonObject, options: ComparisonOptions, added_token_count: int
) -> PromotionRequest:
    """Rebuild a recorded run's request with more evaluation tokens.

    Args:
        run_inputs: The inputs of the run's receipt. It may be imported, so its home, sweep and cluster are ignored.
        options: The options that were given together with --extend.
        added_token_count: The number of tokens to add.
    """
    values: JsonObject = run_inputs | {
        "sweep": None,
        "ray": options.ray,
        "home": options.home,
        "progress": options.progress,
    }
    options_type = GateOptions if values.pop("command") == GateOptions.command else PromoteOptions
    added_token_counts = (*values.pop("added_tokens", ()), added_token_count)
    if min(added_token_counts) < 1 or sum(added_token_counts) > MAX_TOKEN_COUNT:
        raise InputError(f"--extend can add from 1 to {MAX_TOKEN_COUNT:,} tokens in all. Give other --eval-tokens.")
    return PromotionRequest(options=options_type.parse(values), added_token_counts=added_token_counts)


def _find_changed_input(request: PromotionRequest, receipts: Sequence[JsonObject]) -> str | None:
    """Name an input that no longer matches the run's `receipts`. This needs no device, which only Ray may have."""
    from tessera.models.structure import build_inventory  # imports torch

    options = request.options
    verdict_inputs = next(receipt["inputs"] for receipt in receipts if receipt["kind"] == "verdict")
    plans = [receipt["result"]["rungs"] for receipt in receipts if receipt["kind"] == "price"]
    digests = [receipt["inputs"]["checkpoint"] for receipt in receipts if receipt["kind"] in ("verify", "external")]
    source = SourceModel(request.model)
    if source.digest != verdict_inputs["scope"]["model"]:
        return "model"
    if not options.read_policy().matches(verdict_inputs["policy"]):
        return "policy"
    if isinstance(subject := load_subject(options), Checkpoint):
        if subject.digest not in digests:
            return "checkpoint"
    else:
        selection = select_units(subject, build_inventory(source))
        if isinstance(selection, FixedSelection) and serialize_assignment(selection.assignment) not in plans:
            return "plan"
    if options.against is not None and open_against(options.against, options.home).digest not in digests:
        return "release" if is_alias(options.against, options.home) else "baseline"
    return None


def resolve_request(options: PromoteOptions | GateOptions) -> PromotionRequest:
    """Return the request for `options`.

    With --extend, that is the earlier run's request with `eval_tokens` more tokens, or as many as its verdict needs.

    Raises:
        InputError: The run was not inconclusive, more text is unlikely to help, or one of its inputs has changed.
    """
    if (run_id := options.extend) is None:
        against = options.against and resolve_against(options.against, options.home)
        return PromotionRequest(options=options.model_copy(update={"against": against}))
    run, *receipts = Ledger(options.home).show(run_id)
    results = {receipt["kind"]: receipt["result"] for receipt in receipts}
    verdict: JsonObject = results.get("target_verdict", results.get("verdict", {}))
    if run["inputs"].get("command") == "reattest":
        raise InputError(f"{run_id} repeated a recorded text. For more, run `tessera promote --checkpoint`.")
    if run["kind"] != "run" or verdict.get("verdict") != "inconclusive":
        raise InputError(f"{run_id} is not a run whose verdict was inconclusive. `tessera ledger runs` lists the runs.")
    added_token_count = verdict["more_tokens"] if options.eval_tokens is None else options.eval_tokens
    if added_token_count is None:
        raise InputError(f"More text is unlikely to settle it: {verdict['reason']}. To try anyway, give --eval-tokens.")
    # A run records no defaults, and that of `compiled` depends on the device and on the release.
    scope = next(receipt["inputs"]["scope"] for receipt in receipts if receipt["kind"] == "verdict")
    run_inputs = run["inputs"] | {"compiled": scope["execution"] == "compiled"}
    request = build_extended_request(run_inputs, options, added_token_count)
    if changed_input := _find_changed_input(request, receipts):
        raise InputError(f"The {changed_input} has changed since the run {run_id}. Start a new run instead.")
    return request
