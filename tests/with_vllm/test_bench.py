"""`tessera bench` in real vLLM."""

from pathlib import Path

import pytest

import tessera
from support.hub_server import serve_hub
from tessera.checkpoint.reader import Checkpoint
from tessera.errors import InputError

WORKLOAD_ARGUMENTS = "--prompt-tokens", 100, "--output-tokens", 8, "--seconds", 0


def test_bench_of_an_alias_is_shown_in_the_view_the_report_and_the_card(cli, reports, vllm_python, tmp_path):
    release = tessera.release(reports["rung"]["checkpoint"], alias="prod", engine="torch")
    status, report, error = cli("bench", "prod", "--concurrency", "20,1", *WORKLOAD_ARGUMENTS, "--json")
    assert status == 0, error
    assert (report["digest"], report["scope"]["runtime"]["engine"]) == (release["digest"], "vllm")
    single, batched = report["measurements"]
    assert [(row["concurrency"], row["requests"]) for row in (single, batched)] == [(1, 2), (20, 40)]
    assert batched["kv_cache_bytes"] == pytest.approx(20 * single["kv_cache_bytes"], rel=0.01)  # all ran at once
    assert 0 < single["kv_cache_bytes"] < single["memory_bytes"]
    assert 0 < single["ttft_median_ms"] <= single["ttft_p99_ms"]

    rows = tessera.Ledger().sql("FROM benchmarks ORDER BY concurrency")
    assert [{name: row[name] for name in single} for row in rows] == [single, batched]
    assert {(row["device"], row["rung"]) for row in rows} == {(report["device"], "fp8@3")}
    tessera.report(out=tmp_path / "report.html")
    for path in (tmp_path / "report.html", Path(release["checkpoint"], "README.md")):
        text = path.read_text()
        assert all(
            part in text for part in (report["device"], f"{batched['tokens_per_second']:,.1f}", report["receipt"])
        )
    assert tessera.resolve("prod")["digest"] == release["digest"]


@pytest.mark.slow
def test_bench_measures_every_rank(encoded, home, vllm_python):
    report = tessera.bench(
        encoded, concurrency=2, prompt_tokens=8, output_tokens=4, seconds=0, ranks=2, mode="resident"
    )
    assert (report["scope"]["ranks"], report["scope"]["mode"]) == (2, "resident")
    assert [row["requests"] for row in report["measurements"]] == [4]


@pytest.mark.slow
def test_bench_of_the_source_model_is_recorded_under_its_own_digest(llama, home, vllm_python):
    report = tessera.bench(llama, concurrency=[1], prompt_tokens=8, output_tokens=4, seconds=1)
    (row,) = tessera.Ledger().sql("FROM benchmarks")
    assert (row["checkpoint"], row["model"], row["format"]) == (report["digest"], llama.name, "BF16")
    assert row["requests"] * 4 / row["tokens_per_second"] >= 1


@pytest.mark.slow
def test_bench_downloads_a_hub_name(cli, encoded, home, vllm_python, tmp_path):
    with serve_hub(tmp_path / "cache") as hub:
        hub.add_directory("owner/trellis", encoded)
        status, report, error = cli("bench", "owner/trellis", "--concurrency", 1, *WORKLOAD_ARGUMENTS, "--json")
    assert status == 0, error
    assert report["digest"] == Checkpoint(encoded).digest
    assert [row["requests"] for row in report["measurements"]] == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": "1,0"}, "integers from 1 to 1024"),
        ({"concurrency": [1, 2.5]}, "integers from 1 to 1024"),
        ({"output_tokens": 1}, "greater than or equal to 2"),
        ({"prompt_tokens": 10**6}, "exceed the model's context"),
        ({"checkpoint": "absent"}, "no alias"),
    ],
)
def test_bench_rejects_invalid_options_before_starting_a_run(encoded, home, vllm_python, options, message):
    with pytest.raises(InputError, match=message):
        tessera.bench(**{"checkpoint": encoded} | options)
    assert tessera.Ledger().runs() == []
