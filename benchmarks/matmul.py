"""Time the whole linear operation on a GPU, beside cuBLAS and, where they are installed, vLLM's and Humming's kernels.

Each figure is the median over replays of a CUDA graph, whose calls cycle through copies of the weight
that together exceed the L2 cache. The bits are random, and the cell rates come from the encoder's rate allocation.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from matmul_peers import (
    INT4_PEERS,
    PEERS,
    build_bf16_experts,
    build_marlin_experts,
    check_output,
    generate_bf16,
    generate_int4_weight,
)

from tessera.encoder.codebook import codebook, get_distortions
from tessera.encoder.rates import RateDistortionCurve
from tessera.format.rungs import Rung
from tessera.kernels.code import count_cells
from tessera.kernels.cuda import device
from tessera.kernels.cuda.backend import CudaBackend
from tessera.kernels.linear import CodedExperts, CodedLinear
from tessera.kernels.reference import CodedMatrix
from tessera.kernels.synthetic import random_matrix

SHAPES = ["4096x4096", "14336x4096", "4096x14336", "28672x8192"]
CASES = ["fp8@4:1,8,16,64,2048", "bf16@4:1,8,16,64", "fp8@3:1", "bf16@3:1", "bf16@7:1"]
WORKING_SET_BYTES = 200e6  # four times an H100's L2
MIN_COPY_COUNT = 2
MAX_COPY_COUNT = 128
MIN_CALLS_PER_GRAPH = 24
REPLAY_COUNT = 12
MAX_UNTHROTTLED_BATCH_SIZE = 256  # larger batches reach the power limit, so they are timed last
STATE_BITS = 8
# The standard deviations, in bits, of a cell's log sensitivity by row block and by column block. At 4 bits the rate
# allocation then gives 3, 24, 48, 19 and 6% of cells 3, 3.5, 4, 4.5 and 5 bits. That is as wide as a whole plan
# of SmolLM2-135M, and slower to dequantize than a typical unit of it, which has about 78% at 4 bits and 2% at 5.
ROW_DEVIATION = 0.25
COLUMN_DEVIATION = 0.35
CUDA = torch.device("cuda")

type Row = dict[str, Any]


def build_random_matrix(rung: Rung, row_count: int, column_count: int, seed: int = 0) -> CodedMatrix:
    """Return a [row_count, column_count] matrix of random bits, whose cell rates average to `rung`."""
    generator = np.random.default_rng(seed)
    row_terms = generator.normal(0, ROW_DEVIATION, (count_cells(row_count), 1))
    column_terms = generator.normal(0, COLUMN_DEVIATION, count_cells(column_count))
    curve = RateDistortionCurve(4.0 ** (row_terms + column_terms), get_distortions(rung.family, STATE_BITS))
    rates, _ = curve.allocate_rates(rung.compute_rate_sum(row_count, column_count))
    return random_matrix(codebook(rung.family, STATE_BITS), row_count, column_count, torch.from_numpy(rates), seed)


def measure_microseconds(calls: Sequence[Callable[[], object]], separate: bool = False) -> float:
    """Return the time of one of `calls`. With `separate`, each is followed by a tiny kernel, whose time is included."""
    calls = list(calls) * math.ceil(MIN_CALLS_PER_GRAPH / len(calls))
    counter = torch.zeros(1, device=CUDA)
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
            if separate:
                counter += 1
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    busy_seconds = events[0].elapsed_time(events[-1]) / 1000
    time.sleep(min(3 * busy_seconds, 0.5))  # or the next kernel starts at throttled clocks
    milliseconds = [start.elapsed_time(end) for start, end in pairwise(events[2:])]
    return round(1000 * statistics.median(milliseconds) / len(calls), 2)


def build_copies[Layer](build_layer: Callable[[], Layer], layer_bytes: float) -> list[Layer]:
    """Call `build_layer` until the layers, of `layer_bytes` each, fill WORKING_SET_BYTES."""
    torch.cuda.empty_cache()  # frees the memory pools of earlier graphs
    copy_count = min(max(math.ceil(WORKING_SET_BYTES / layer_bytes), MIN_COPY_COUNT), MAX_COPY_COUNT)
    return [build_layer() for _ in range(copy_count)]


def measure_dequantization(layers: Sequence[CodedLinear], separate: bool) -> Row:
    """Time the kernel that dequantizes a whole matrix, on the streamed `layers`."""
    backends = [cast(CudaBackend, layer.backend) for layer in layers]
    shape = backends[0].packed.padded_rows, backends[0].packed.padded_columns
    tiles = [torch.empty(shape, dtype=backend.operand_dtype, device=CUDA) for backend in backends]
    calls = [partial(backend.dequantize, 0, tile) for backend, tile in zip(backends, tiles, strict=True)]
    microseconds = measure_microseconds(calls, separate)
    speed = round((layers[0].held_bytes + tiles[0].nbytes) / microseconds / 1e6, 2)
    return {"kernel": "tessera-decode-tile", "batch": 0, "microseconds": microseconds, "terabytes_per_second": speed}


def measure_tessera(
    rung: Rung, batch_sizes: list[int], row_count: int, column_count: int, options: argparse.Namespace
) -> Iterator[Row]:
    """Yield a row for each of `options.modes` and `batch_sizes`, and one for dequantization alone."""
    matrix = build_random_matrix(rung, row_count, column_count)
    for mode in options.modes:
        build_layer = partial(CodedLinear, [matrix], mode, CUDA)
        layers = build_copies(build_layer, build_layer().held_bytes)
        for batch_size in batch_sizes:
            layers[0].routes.clear()
            x = generate_bf16(batch_size, column_count)
            microseconds = measure_microseconds([partial(layer, x) for layer in layers], options.separate)
            route = max(layers[0].routes)
            yield {"kernel": f"tessera-{mode}", "batch": batch_size, "microseconds": microseconds, "route": route}
        if mode == "streamed" and max(batch_sizes) <= MAX_UNTHROTTLED_BATCH_SIZE:
            yield measure_dequantization(layers, options.separate)


def measure_peers(
    batch_sizes: list[int], row_count: int, column_count: int, options: argparse.Namespace
) -> Iterator[Row]:
    """Yield a row for each of `batch_sizes` and each of `options.peers` that runs at this shape."""
    weight = generate_int4_weight(row_count, column_count)
    for name in options.peers:
        build_layer, bytes_per_weight = PEERS[name]
        layer_bytes = bytes_per_weight * row_count * column_count
        try:
            layers = build_copies(partial(build_layer, weight), layer_bytes)
            layers[0](generate_bf16(1, column_count))
        except (ImportError, RuntimeError) as error:
            print(f"Skipped {name} at {row_count}x{column_count}: {error}", file=sys.stderr)
            continue
        for batch_size in batch_sizes:
            x = generate_bf16(batch_size, column_count)
            if check_output(
                f"{name} at {row_count}x{column_count}, batch {batch_size}", layers[0](x), x @ weight.dequantize().T
            ):
                microseconds = measure_microseconds([partial(layer, x) for layer in layers], options.separate)
                yield {"kernel": name, "batch": batch_size, "microseconds": microseconds}


def measure_experts(rung: Rung, options: argparse.Namespace) -> Iterator[Row]:
    """Time 64 experts of 2048 x 4096 with top-8 routing, at the batch sizes `options.experts`.

    Each call in the graph has its own random choice of experts.
    """
    expert_count = 64
    distinct_count = 8  # packing copies each matrix, so repeated ones do not share memory
    top_k = 8
    row_count = 2048
    column_count = 4096
    matrices = [[build_random_matrix(rung, row_count, column_count, seed)] for seed in range(distinct_count)]
    layers = {mode: CodedExperts(matrices * (expert_count // distinct_count), mode, CUDA) for mode in options.modes}
    int4_weights = [generate_int4_weight(row_count, column_count) for _ in range(expert_count)]
    weights = torch.stack([weight.dequantize() for weight in int4_weights])
    try:
        marlin = build_marlin_experts(int4_weights)
    except ImportError as error:
        print(f"Skipped marlin-experts: {error}", file=sys.stderr)
        marlin = None
    for batch_size in options.experts:
        x = generate_bf16(batch_size, column_count)
        routings = torch.rand(MIN_CALLS_PER_GRAPH, batch_size, expert_count, device=CUDA).topk(top_k).indices
        shape = {"batch": batch_size, "rows": row_count, "columns": column_count}
        for mode, layer in layers.items():
            microseconds = measure_microseconds([partial(layer, x, choices) for choices in routings], options.separate)
            yield {"kernel": f"tessera-experts-{mode}", "rung": str(rung), **shape, "microseconds": microseconds}
        calls = [build_bf16_experts(weights, x, choices) for choices in routings]
        microseconds = measure_microseconds(calls, options.separate)
        yield {"kernel": "bf16-experts", "rung": None, **shape, "microseconds": microseconds}
        if marlin:
            expected = (x @ weights.mT)[routings[0], torch.arange(batch_size, device=CUDA)[:, None]]
            calls = [partial(marlin, x, choices) for choices in routings.int()]
            if check_output(f"marlin-experts at batch {batch_size}", calls[0](), expected.flatten(0, 1)):
                microseconds = measure_microseconds(calls, options.separate)
                yield {"kernel": "marlin-experts", "rung": None, **shape, "microseconds": microseconds}


def parse_integers(text: str, separator: str = ",") -> list[int]:
    """Split `text` at `separator` into integers."""
    return [int(part) for part in text.split(separator) if part]


def measure_shapes(cases: dict[Rung, list[int]], options: argparse.Namespace) -> Iterator[Row]:
    """Time the peers and each rung of `cases`, at its batch sizes, on each of `options.shapes`."""
    cases = {rung: batch_sizes for rung, batch_sizes in cases.items() if batch_sizes}
    if not cases:
        return
    all_batch_sizes = sorted({size for batch_sizes in cases.values() for size in batch_sizes})
    for shape_spec in options.shapes:
        row_count, column_count = parse_integers(shape_spec, "x")
        shape: Row = {"rows": row_count, "columns": column_count}
        for row in measure_peers(all_batch_sizes, row_count, column_count, options):
            yield row | shape | {"rung": None}
        for rung, batch_sizes in cases.items():
            for row in measure_tessera(rung, batch_sizes, row_count, column_count, options):
                yield row | shape | {"rung": str(rung)}


def measure_cases(options: argparse.Namespace) -> Iterator[Row]:
    """Yield every row that `options` select: small batches, then experts, then large batches."""
    small_batches = {}
    large_batches = {}
    for case in options.cases:
        rung_spec, batch_spec = case.split(":")
        rung = Rung.parse(rung_spec)
        batch_sizes = parse_integers(batch_spec)
        small_batches[rung] = [size for size in batch_sizes if size <= MAX_UNTHROTTLED_BATCH_SIZE]
        large_batches[rung] = [size for size in batch_sizes if size > MAX_UNTHROTTLED_BATCH_SIZE]
    yield from measure_shapes(small_batches, options)
    if options.experts:
        yield from measure_experts(next(iter(small_batches)), options)
    yield from measure_shapes(large_batches, options)


def format_table(rows: list[Row]) -> str:
    """Format the microseconds of `rows` with a column for each shape, and one for their geometric mean.

    The last column divides that mean by the smallest among the 4-bit peers with the same batch size and shapes.
    """
    frame = pd.DataFrame(rows).fillna({"rung": ""})
    frame["shape"] = frame["rows"].astype(str) + "x" + frame["columns"].astype(str)
    times = frame.pivot_table("microseconds", ["batch", "kernel", "rung"], "shape", sort=False).sort_index()
    kernels = times.index.get_level_values("kernel")
    comparable = [times.index.get_level_values("batch"), kernels.str.contains("experts"), *times.isna().to_numpy().T]
    means = np.exp(np.log(times).mean(axis=1))
    times["geometric mean"] = means
    ratios = means / means.where(kernels.isin(INT4_PEERS)).groupby(comparable).transform("min")
    return times.round(1).assign(**{"ratio to fastest 4-bit peer": ratios.round(2)}).to_string(na_rep="")


def emulate_architecture(architecture: int) -> None:
    """Make the modules that are built from now on use the kernel configuration of `architecture`."""
    properties = replace(device.get_device_properties(CUDA), architecture=architecture)
    device.get_device_properties = lambda _: properties


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES, metavar="ROWSxCOLUMNS")
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="RUNG:BATCH,...")
    parser.add_argument("--modes", nargs="+", default=["streamed", "resident"], choices=["streamed", "resident"])
    parser.add_argument(
        "--experts", type=parse_integers, default=[1, 8, 64], metavar="BATCH,...", help="at the first rung"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument(
        "--architecture", type=int, choices=[80, 86, 89, 100, 120, 121], help="on Hopper, use that GPU's configuration"
    )
    parser.add_argument("--separate", action="store_true", help="prevent consecutive calls from overlapping")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    if options.architecture:
        emulate_architecture(options.architecture)
    rows = list(measure_cases(options))
    heading = f"{torch.cuda.get_device_name()}, microseconds"
    print(json.dumps(rows, indent=1) if options.json else f"{heading}\n{format_table(rows)}")


if __name__ == "__main__":
    main()
