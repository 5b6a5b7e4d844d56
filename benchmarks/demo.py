"""Wall time and peak memory of the demo in a new home, of its rerun, and of the commands that load no model."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

DEMO_COMMAND = ["promote", "HuggingFaceTB/SmolLM2-135M", "--bits", "4", "--json"]
QUERY_COMMANDS = [
    ["--help"],
    ["ledger", "runs"],
    ["ledger", "rungs"],
    ["ledger", "sql", "SELECT count(*) FROM receipts"],
]
VERDICT_EXIT_STATUSES = 0, 1, 3  # pass, fail and inconclusive
POLL_INTERVAL_SECONDS = 0.05


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: bytes


def get_resident_bytes(process):
    """Return the resident memory of `process` and its descendants, which include Prefect's server."""
    try:
        return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def measure_command(arguments, home):
    """Run `tessera` with `arguments` in `home`, polling its memory, and return a Measurement."""
    with tempfile.TemporaryFile() as output_file:
        start_time = time.perf_counter()
        peak_bytes = 0
        command = [sys.executable, "-m", "tessera", *arguments]
        process = psutil.Popen(command, stdout=output_file, env=os.environ | {"TESSERA_HOME": home})
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_resident_bytes(process))
            time.sleep(POLL_INTERVAL_SECONDS)
        if process.returncode not in VERDICT_EXIT_STATUSES:
            raise subprocess.CalledProcessError(process.returncode, command)
        output_file.seek(0)
        return Measurement(time.perf_counter() - start_time, peak_bytes, output_file.read())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        for name in ("first run", "second run"):
            measurement = measure_command(DEMO_COMMAND + sys.argv[1:], home)
            report = json.loads(measurement.stdout)
            usage = f"{measurement.seconds:.0f} s, {measurement.peak_bytes / 1e9:.2f} GB"
            reuse = f"{sum(stage['reused'] for stage in report['stages'])} of {len(report['stages'])} stages reused"
            print(f"{name}: {usage}, {reuse}; {report['verdict']}: {report['reason']}")
        for arm, row in report["arms"].items():
            interval = f"{row['kl_low']:.4f} to {row['kl_high']:.4f}"
            print(f"{arm}: {row['encoded_bytes']} bytes, KL {row['kl_mean']:.4f} ({interval})")
        print("attested rungs:", report["attested"]["rungs"])
        for arguments in QUERY_COMMANDS:
            seconds = statistics.median(measure_command(arguments, home).seconds for _ in range(5))
            print(f"tessera {' '.join(arguments)}: {seconds:.2f} s")
