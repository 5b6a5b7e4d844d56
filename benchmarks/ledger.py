"""The ledger under load: queries over 100,000 receipts, and writers that are killed while a reader holds the index."""

import argparse
import math
import os
import random
import re
import resource
import select
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import duckdb

from tessera.cli.main import parse_arguments
from tessera.format.digests import digest_json
from tessera.ledger import Ledger

WRITER_SCRIPT = """
import itertools, sys
from tessera.ledger import Ledger
from tessera.ledger.storage.receipts import Receipt
ledger = Ledger(sys.argv[1])
for index in itertools.count():
    print(ledger.append(Receipt("note", {"number": index})).id, flush=True)
    if index % 40 == 19:
        ledger.index.update()
    elif index % 40 == 39:
        ledger.sql("FROM indexed LIMIT 1")
"""
REPORT_FILENAME = "report.html"
MAX_KILL_DELAY_SECONDS = 0.4


def replace_digests(value, replacements):
    """Apply `replacements` to the JSON `value` recursively, skipping the large `units` and `rungs` objects."""
    if isinstance(value, dict):
        return {
            key: item if key in ("units", "rungs") else replace_digests(item, replacements)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [replace_digests(item, replacements) for item in value]
    return replacements.get(value, value)


def fill_ledger(ledger, template, receipt_count):
    """Write copies of the runs in the ledger `template` into the empty `ledger`, until it has `receipt_count` receipts.

    Each copy has its own digests for checkpoints, sources and texts.
    """
    receipts = template.store.read_with_ancestors(template.store.list_ids())
    digests = {receipt.inputs.get(name) for receipt in receipts for name in ("checkpoint", "source", "text")} - {None}
    ledger.store.directory.mkdir(parents=True)
    for copy_index in range(math.ceil(receipt_count / len(receipts))):
        replacements = {digest: digest_json([digest, copy_index]) for digest in digests}
        for receipt in receipts:
            result = {
                key: replacements.get(value, value) if isinstance(value, str) else value
                for key, value in receipt.result.items()
            }
            copy = replace(
                receipt,
                inputs=replace_digests(receipt.inputs, replacements),
                result=result,
                run=replace_digests(receipt.run, replacements),
                key=receipt.key and digest_json([receipt.key, copy_index]),
                parents=replace_digests(receipt.parents, replacements),
                seconds=copy_index,
            )
            replacements[receipt.id] = copy.id
            ledger.store.get_path(copy.id).write_bytes(copy.data)


def measure_command(home, *arguments):
    """Return the CPU and wall seconds of `tessera` with `arguments` in `home`, Python's startup included."""
    (Path(home) / REPORT_FILENAME).unlink(missing_ok=True)
    start_time = time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "tessera", *arguments]
    subprocess.run(command, env=os.environ | {"TESSERA_HOME": str(home)}, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, time.perf_counter() - start_time


def measure_function(home, *arguments):
    """Return the CPU seconds of the Python function behind the command `arguments`, in this process."""
    (Path(home) / REPORT_FILENAME).unlink(missing_ok=True)
    os.environ["TESSERA_HOME"] = str(home)
    function = parse_arguments(arguments)
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def print_timing(home, arguments, repeat_count=3):
    """Print the lowest times of `repeat_count` runs of the command `arguments`, and of its function if it repeats."""
    cpu_seconds, wall_seconds = map(
        min, zip(*(measure_command(home, *arguments) for _ in range(repeat_count)), strict=True)
    )
    timing = f"{wall_seconds:5.2f} s, {cpu_seconds:5.2f} s of CPU"
    if repeat_count > 1:
        timing += f", {min(measure_function(home, *arguments) for _ in range(repeat_count)):5.2f} s as a function"
    print(f"{timing}: {' '.join(' '.join(arguments).split())[:90]}", flush=True)


def list_commands(ledger):
    """Return the arguments of the commands to time. `ledger` must have two runs with a verdict, and an alias."""
    first_run, second_run = ledger.sql("FROM runs WHERE verdict NOTNULL ORDER BY started_at DESC, id LIMIT 2")
    subjects = [
        ledger.rungs()[0]["rung"],
        ledger.aliases()[0]["alias"],
        first_run["checkpoint"][:12],
        first_run["id"][:12],
    ]
    return [
        *(["ledger", name] for name in ("runs", "rungs", "why")),
        ["ledger", "sql", "SELECT count(*) FROM receipts"],
        *(["ledger", "why", subject] for subject in subjects),
        ["ledger", "diff", first_run["id"][:12], second_run["id"][:12]],
        ["report", "--out", str(ledger.home / REPORT_FILENAME)],
    ]


def measure_queries(ledger):
    """Print the times of the result of `list_commands`, and of each query in docs/queries.md."""
    manual = (Path(__file__).parents[1] / "docs/queries.md").read_text()
    queries = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    for arguments in [*list_commands(ledger), *(["ledger", "sql", query] for query in queries)]:
        print_timing(ledger.home, arguments)


def kill_writers(ledger, writer_count, kill_count):
    """Kill each writer at a random time after its first append, and return the ids of all acknowledged receipts.

    Args:
        ledger: The ledger that the writers append to.
        writer_count: The number of concurrent writers.
        kill_count: The total number of writers. A killed one is replaced until this many have started.
    """

    def start_writer():
        return subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, ledger.home], stdout=subprocess.PIPE, text=True)

    active_writers = [start_writer() for _ in range(writer_count)]
    acknowledged_ids = set()
    generator = random.Random(0)
    for kill_index in range(kill_count):
        writer = active_writers.pop(0)
        select.select([writer.stdout], [], [])
        time.sleep(MAX_KILL_DELAY_SECONDS * generator.random())
        assert writer.poll() is None, f"A writer exited with status {writer.returncode} before it was killed."
        writer.kill()
        acknowledged_ids.update(re.findall(r"(\w{64})\n", writer.communicate()[0]))
        if kill_index + writer_count < kill_count:
            active_writers.append(start_writer())
    return acknowledged_ids


def count_lost_receipts(home, writer_count, kill_count, reader_mode):
    """Count the receipts that `kill_writers` acknowledges and loses, and check the ledger's integrity afterwards.

    Args:
        home: The directory of a new ledger.
        writer_count: The number of concurrent writers.
        kill_count: The total number of writers.
        reader_mode: How a reader holds the index open meanwhile: "read-only", "read-write", or None for no reader.
    """
    ledger = Ledger(home)
    ledger.rebuild()
    with duckdb.connect(ledger.index.path, read_only=reader_mode == "read-only") if reader_mode else nullcontext():
        acknowledged_ids = kill_writers(ledger, writer_count, kill_count)
        stored_ids = [row["id"] for row in ledger.sql("SELECT id FROM receipts")]
    is_intact = ledger.verify()["ok"] and len(stored_ids) == len(set(stored_ids))
    return {"acknowledged": len(acknowledged_ids), "lost": len(acknowledged_ids - set(stored_ids)), "sound": is_intact}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["queries", "kills"], help="queries copies the runs in TESSERA_HOME")
    parser.add_argument("--receipts", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "kills":
            for reader_mode in ("read-only", "read-write", None):
                counts = count_lost_receipts(Path(scratch, str(reader_mode)), 8, 100, reader_mode)
                print(f"reader {reader_mode}:", counts, flush=True)
        else:
            ledger = Ledger(scratch)
            fill_ledger(ledger, Ledger(), options.receipts)
            sizes = [path.stat().st_size for path in ledger.store.directory.iterdir()]
            print(f"{len(sizes):,} receipts, {sum(sizes) / 1e6:,.0f} MB")
            for command in ("rebuild", "verify"):
                print_timing(scratch, ["ledger", command], repeat_count=1)
            measure_queries(ledger)
