"""Time the linear operation on random units of tessera-quant's format, as matmul.py does for Tessera's own."""

import argparse
import sys
from functools import partial
from pathlib import Path

from matmul import CUDA, build_copies, format_table, measure_microseconds, parse_integers
from matmul_peers import generate_bf16

from tessera.kernels.linear import CodedLinear

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.original_units import make_column_matrix

CASES = ["E4M3@1024:1,8,64,2048", "BF16@1024:1", "E4M3@1088:1", "BF16@1792:1", "E2M1x2@896:1"]
WINDOW_BITS = 14


def measure_case(case, row_count, column_count, separate):
    """Yield a row for each batch size of `case`, which has the form GRID@Q256:BATCH,..."""
    rung_spec, batch_spec = case.split(":")
    grid, q256 = rung_spec.split("@")
    matrix = make_column_matrix(grid, int(q256), row_count, column_count, WINDOW_BITS)
    build_layer = partial(CodedLinear, [matrix], "streamed", CUDA)
    layers = build_copies(build_layer, build_layer().held_bytes)
    for batch_size in parse_integers(batch_spec):
        x = generate_bf16(batch_size, column_count)
        yield {
            "kernel": "streamed",
            "rung": rung_spec,
            "batch": batch_size,
            "rows": row_count,
            "columns": column_count,
            "microseconds": measure_microseconds([partial(layer, x) for layer in layers], separate),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "14336x4096"], metavar="ROWSxCOLUMNS")
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="GRID@Q256:BATCH,...")
    parser.add_argument("--separate", action="store_true", help="prevent consecutive calls from overlapping")
    options = parser.parse_args()
    rows = []
    for shape_spec in options.shapes:
        row_count, column_count = parse_integers(shape_spec, "x")
        for case in options.cases:
            rows += measure_case(case, row_count, column_count, options.separate)
    print(format_table(rows))
