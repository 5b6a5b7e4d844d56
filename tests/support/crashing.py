"""Run promotions that crash, each in a fork, so that torch is imported once. Prints what became of them as JSON.

Arguments: a model, a scratch directory, and `disk` to fill a real disk there instead, within a mount namespace.
"""

import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import duckdb

import tessera
from support.promoting import run_promotion
from tessera.errors import TesseraError
from tessera.ledger import Ledger

MODEL = sys.argv[1]
SCRATCH = Path(sys.argv[2])
OPTIONS = {"bits": 3, "calibration_tokens": 512}


def promote_in_home(home):
    return run_promotion(MODEL, eval_tokens=256, home=SCRATCH / home, **OPTIONS)


def encode_into(out):
    return tessera.encode(MODEL, out=SCRATCH / out, home=SCRATCH / "clean", **OPTIONS)["digest"]


def kill_at_second_new_stage(home):
    """After that stage's work and before its receipt. So each such run gets one stage further."""
    append = Ledger.append
    stages = count()

    def kill_process(ledger, receipt):
        if receipt.key and next(stages):
            os.kill(os.getpid(), signal.SIGKILL)
        return append(ledger, receipt)

    Ledger.append = kill_process
    promote_in_home(home)


def kill_at_file_event(event, name, function, directory_name):
    """As it is about to open or rename a file of that name, among those that it makes."""

    def kill_process(audit_event, arguments):
        if audit_event == event and str(arguments[0]).endswith(name) and str(arguments[0]).startswith(str(SCRATCH)):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_process)
    function(directory_name)


def run_with_file_size_limit(home, max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    try:
        promote_in_home(home)
    except Exception as error:
        sys.exit(1 if "File too large" in str(error) and not isinstance(error, duckdb.Error) else 2)


def run_in_forks(*calls):
    children = [multiprocessing.get_context("fork").Process(target=call[0], args=call[1:]) for call in calls]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def count_statuses(home):
    (row,) = Ledger(SCRATCH / home).sql("""SELECT
        (SELECT count(*) FROM runs WHERE status = 'running') AS running,
        (SELECT count(*) FROM checkpoints WHERE status = 'attested') AS attested,
        (SELECT count(*) FROM rungs WHERE status = 'attested') AS rungs
    """)
    return row


def summarize_promotion(home):
    report = promote_in_home(home)
    ledger = Ledger(SCRATCH / home)
    return {
        "result": [report["digest"], report["verdict"], report["ratio"]],
        "verdicts": len(ledger.sql("FROM gates")),
        "statuses": sorted({run["status"] for run in ledger.runs()}),
        "sound": ledger.verify()["ok"],
        "stages": len(report["stages"]),
        **count_statuses(home),
    }


def capture_error(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except TesseraError as error:
        return str(error)


def run_crashes():
    results = {"after kills": []}
    while run_in_forks((kill_at_second_new_stage, "killed")) == [-signal.SIGKILL]:
        results["after kills"].append(count_statuses("killed"))
    results["writing"] = run_in_forks(
        (kill_at_file_event, "open", "model.safetensors.index.json", promote_in_home, "full")
    )
    results["short"] = [
        run_in_forks((run_with_file_size_limit, "full", max_bytes)) for max_bytes in (1000, 20_000, 100_000)
    ]
    results["moving"] = run_in_forks((kill_at_file_event, "os.rename", "/config.json", encode_into, "out"))
    results["half moved"] = [capture_error(tessera.verify, SCRATCH / "out"), encode_into("out")]
    results["together"] = run_in_forks((promote_in_home, "shared"), (promote_in_home, "shared"))
    return results | {home: summarize_promotion(home) for home in ("killed", "full", "shared")}


def run_on_full_disk():
    def mount(options):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", SCRATCH / "disk"], check=True)

    (SCRATCH / "disk").mkdir()
    mount("size=64k")
    results = {"output": [capture_error(encode_into, "disk/out")], "errors": []}
    results["home"] = capture_error(tessera.promote, MODEL, home=SCRATCH / "disk", **OPTIONS)
    mount("remount,ro")
    results["output"].append(capture_error(encode_into, "disk"))
    for kibibytes in range(320, 1700, 120):
        mount(f"remount,rw,size={kibibytes}k")
        results["errors"].append([capture_error(promote_in_home, "disk"), count_statuses("disk")])
    mount("remount,size=64m")
    return results | {"disk": summarize_promotion("disk")}


print(
    json.dumps(
        {"clean": summarize_promotion("clean")} | (run_on_full_disk() if sys.argv[3:] == ["disk"] else run_crashes())
    )
)
