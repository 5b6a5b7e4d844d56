"""The command that measures serving speed. It returns what the command prints with --json."""

from tessera.flows.options.benchmark import BenchOptions
from tessera.flows.options.signatures import bind_options
from tessera.flows.type_aliases import Report


@bind_options(BenchOptions)
def bench(options: BenchOptions) -> Report:
    """Record a checkpoint's throughput, time to first token and memory in vLLM, at several concurrencies."""
    from tessera.flows.pipelines.benchmark import run_benchmark

    return run_benchmark(options)
