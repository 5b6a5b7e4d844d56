"""The pipeline of `bench`."""

from dataclasses import replace

from tessera.checkpoint.external import AnyCheckpoint, ExternalCheckpoint
from tessera.checkpoint.ranks import validate_rank_count
from tessera.checkpoint.reader import Checkpoint
from tessera.contracts.runtime import Target, is_compiled_by_default, validate_servable
from tessera.contracts.scope import ServingScope
from tessera.errors import InputError
from tessera.flows.cache.run import start_run
from tessera.flows.options.benchmark import BenchOptions
from tessera.flows.pipelines.against import open_against
from tessera.flows.releases.aliases import find_current_release, update_release_card
from tessera.flows.stages.benchmark import Benchmark, Workload
from tessera.flows.stages.external import describe_checkpoint, record_external
from tessera.flows.type_aliases import Report
from tessera.ledger import Ledger
from tessera.models.loading import load_config
from tessera.serving.identity import build_serving_scope, get_vllm_device

DEFAULT_CONCURRENCIES = {"cpu": (1, 4, 16), "cuda": (1, 4, 16, 64)}
DEFAULT_PROMPT_TOKENS = {"cpu": 128, "cuda": 512}
DEFAULT_OUTPUT_TOKENS = {"cpu": 32, "cuda": 128}


def _open_subject(ledger: Ledger, options: BenchOptions) -> tuple[AnyCheckpoint, Target]:
    """Open `options.checkpoint`. An alias is served as `tessera serve` would, except for the options that are set."""
    argument = str(options.checkpoint)
    device_type = get_vllm_device()
    target = Target("vllm", "streamed", device_type, is_compiled_by_default("vllm", device_type))
    if release := find_current_release(ledger, argument):
        target = ServingScope.from_dict(release.scope).build_target("vllm", device_type)
    target = replace(target, **options.model_dump(include={"mode", "compiled", "ranks"}, exclude_none=True))
    checkpoint = open_against(argument, options.home)
    if isinstance(checkpoint, Checkpoint):
        validate_servable(checkpoint.manifest.rungs, target)
        validate_rank_count(checkpoint, target.ranks)
    return checkpoint, target


def _build_workload(options: BenchOptions, checkpoint: AnyCheckpoint, device_type: str) -> Workload:
    """A default length is at most half of the model's context."""
    config = load_config(checkpoint.directory).get_text_config()
    context_length = getattr(config, "max_position_embeddings", None) or 2**31
    prompt_tokens = options.prompt_tokens or min(DEFAULT_PROMPT_TOKENS[device_type], context_length // 2)
    output_tokens = options.output_tokens or min(DEFAULT_OUTPUT_TOKENS[device_type], context_length // 2)
    if prompt_tokens + output_tokens > context_length:
        raise InputError(
            f"{prompt_tokens:,} prompt tokens and {output_tokens:,} output tokens exceed the model's context of "
            f"{context_length:,}. Reduce --prompt-tokens or --output-tokens."
        )
    concurrencies = options.parse_concurrencies() or DEFAULT_CONCURRENCIES[device_type]
    return Workload(concurrencies, prompt_tokens, output_tokens, options.seconds)


def run_benchmark(options: BenchOptions) -> Report:
    """Measure the speed and memory of `options.checkpoint` in vLLM, and add them to the card of its release."""
    checkpoint, target = _open_subject(Ledger(options.home), options)
    workload = _build_workload(options, checkpoint, target.device)
    scope = build_serving_scope(target)
    with start_run(options) as run:
        run.outcome.checkpoint_digest = checkpoint.digest
        parents = [record_external(run, checkpoint, "checkpoint")] if isinstance(checkpoint, ExternalCheckpoint) else []
        log_path = run.ledger.home / "logs" / f"{run.id}.bench.log"
        result = run.run_stage(Benchmark(checkpoint, target, scope, workload, str(log_path)), "bench", parents)
    update_release_card(run.ledger, checkpoint.digest)
    return {
        **describe_checkpoint(checkpoint),
        **workload.to_dict(),
        **result.output.to_dict(),
        "scope": scope.to_dict(),
        "receipt": result.receipt.id,
        **run.summarize(),
    }
