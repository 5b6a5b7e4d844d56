"""lm-eval's tasks in `eval` and `promote`, from local task files."""

import json
import random
import shutil
import socket

import pytest

import tessera
from support.promoting import run_promotion
from support.tasks import CHOICE_TASK, TASKS, write_task, write_tasks
from tessera.errors import InputError
from tessera.flows.formatting.reports import format_evaluation, format_promotion
from tessera.flows.tasks.harness import use_harness
from tessera.ledger import Ledger

lm_eval = pytest.importorskip("lm_eval")

TASK_NAMES = ["both", "generate", "perplexity"]


@pytest.fixture(scope="module")
def task_path(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def evaluate_tasks(llama, encoded, task_path):
    def evaluate(checkpoint=encoded, **options):
        return tessera.eval(checkpoint, **{"teacher": llama, "eval_tokens": 256, "task_path": task_path} | options)

    return evaluate


@pytest.fixture(scope="module")
def report(evaluate_tasks):
    return evaluate_tasks(tasks=TASK_NAMES)


def run_lm_eval(directory, task_path, names, **options):
    """Run lm-eval's own evaluator and Transformers backend on the checkpoint in `directory`."""
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(str(directory), dtype="float32", device="cpu", batch_size=8)
    manager = TaskManager(include_path=task_path, include_defaults=False)
    loaded = manager.load(names)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
    return lm_eval.evaluate(model, loaded, bootstrap_iters=0, **options)


def assert_scores_match(rows, column, results):
    expected = {
        (task, key): value
        for task, metrics in results["results"].items()
        for key, value in metrics.items()
        if "," in key and "stderr" not in key
    }
    actual = {(row["task"], f"{row['metric']},{row['filter']}"): row[column] for row in rows}
    assert actual == pytest.approx(expected, rel=1e-3)


def test_scores_and_flips_equal_those_of_lm_evals_own_backend(report, llama, encoded, task_path):
    source, served = (run_lm_eval(directory, task_path, TASK_NAMES) for directory in (llama, encoded))
    rows = report["tasks"]["scores"]
    assert_scores_match(rows, "source_score", source)
    assert_scores_match(rows, "score", served)
    pairs = [
        pair
        for name in ("choice", "Letter")
        for pair in zip(source["samples"][name], served["samples"][name], strict=True)
    ]
    flip_count = sum(first["acc"] != second["acc"] for first, second in pairs)
    assert flip_count > 0
    assert (rows[0]["task"], rows[0]["documents"], rows[0]["flip_rate"]) == ("both", 60, flip_count / 60)
    assert {row["task"] for row in rows if row["is_subtask"]} == {"choice", "Letter"}


def test_chat_template_and_limit_equal_lm_evals(evaluate_tasks, report, llama, task_path):
    rows = evaluate_tasks(llama, tasks="choice", task_chat=True, task_limit=20)["tasks"]["scores"]
    options = {"apply_chat_template": True, "fewshot_as_multiturn": True, "limit": 20}
    assert_scores_match(rows, "score", run_lm_eval(llama, task_path, ["choice"], **options))
    assert {(row["documents"], row["difference"], row["flip_rate"]) for row in rows} == {(20, 0, 0)}


def test_lengths_and_unstopped_generations_match_plain_greedy_decoding(report, llama, task_path):
    import torch
    from transformers import AutoTokenizer

    from tessera.models.loading import load_model
    from tessera.models.sampling.sampler import generate_greedy

    model = load_model(llama, torch.device("cpu"))
    tokenizer = AutoTokenizer.from_pretrained(llama)
    stop_ids = {tokenizer.eos_token_id, *tokenizer.encode("".join(TASKS["generate"]["generation_kwargs"]["until"]))}
    lengths = []
    for line in (task_path / "generate.jsonl").read_text().splitlines():
        tokens = generate_greedy(model, tokenizer.encode(json.loads(line)["question"]), 10)
        lengths.append(next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), None))
    (row,) = report["tasks"]["generations"]
    assert 0 < row["source_unstopped_rate"] == lengths.count(None) / 24 < 1
    assert row["source_mean_length"] == pytest.approx(sum(length or 10 for length in lengths) / 24)
    assert row["length_ratio"] == pytest.approx(row["mean_length"] / row["source_mean_length"])


def test_views_and_terminal_show_the_results_and_receipts_hold_no_text(report, task_path):
    receipt = report["tasks"]["receipt"]
    for view, key in (("task_scores", "scores"), ("task_generations", "generations")):
        rows = Ledger().sql(f"FROM {view} WHERE receipt = '{receipt}'")
        assert [{name: row[name] for name in report["tasks"][key][0]} for row in rows] == report["tasks"][key]
        assert {row["checkpoint"] for row in rows} == {report["digest"]}
    text = format_evaluation(report)
    assert ("length ratio" in text, "both" in text, "Letter" in text) == (True, True, False)
    evidence = b"".join(item.data for item in Ledger().store.read_with_ancestors([receipt]))
    assert str(task_path).encode() not in evidence


def test_changed_answers_are_scored_again_from_the_cached_responses(evaluate_tasks, report, tmp_path):
    reports = []
    for target in (0, 1):
        write_task(tmp_path, "Letter", TASKS["Letter"] | {"doc_to_target": target})
        reports.append(evaluate_tasks(tasks="Letter", task_path=tmp_path))
    assert [stage["reused"] for stage in reports[1]["stages"] if stage["stage"] == "responses"] == [True, True]
    assert reports[0]["tasks"]["scores"] != reports[1]["tasks"]["scores"]


def test_local_tasks_open_no_connection_and_print_nothing(evaluate_tasks, report, monkeypatch, capsys):
    import datasets.config

    attempts = []

    def refuse_lookup(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse_lookup)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    assert evaluate_tasks(tasks=TASK_NAMES)["tasks"] == report["tasks"]
    assert (attempts, capsys.readouterr()) == ([], ("", ""))


def test_harness_seeds_the_random_module_and_restores_its_state():
    state = random.getstate()
    with use_harness("draw"):
        value = random.random()
    assert (value, random.getstate() == state) == (random.Random(0).random(), True)


def test_policy_runs_its_tasks_and_a_violation_blocks_attestation(llama, task_path, tmp_path):
    policy = tmp_path / "policy.toml"
    options = {"rung": "fp8@3", "policy": policy, "task_path": task_path, "home": tmp_path / "home"}
    policy.write_text("tasks = ['generate']\nunstopped_rate_ceiling = 0.01")
    report = run_promotion(llama, **options)
    assert (report["verdict"], report["attested"]["checkpoints"]) == ("fail", [])
    assert "the unstopped rate on generate" in report["reason"]
    assert "served unstopped" in format_promotion(report)

    policy.write_text("tasks = ['generate']\ntask_drop_ceiling = {exact_match = 0.5}\nflip_rate_ceiling = 0.5")
    report = run_promotion(llama, **options)
    assert report["verdict"] == "pass"
    tessera.release(report["checkpoint"], alias="prod", why="test", policy=policy, engine="torch", home=options["home"])
    card = (tmp_path / "home" / "releases" / report["digest"] / "README.md").read_text()
    assert "| generate | exact" in card

    policy.write_text("tasks = ['generate']\ntask_drop_ceiling = {acc = 0.5}")
    with pytest.raises(InputError, match=r"task_drop_ceiling\.acc, which none of its tasks measures"):
        run_promotion(llama, **options | {"rung": "fp8@5"})
    assert len(Ledger(options["home"]).sql("FROM encodes")) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (CHOICE_TASK | {"doc_to_text": "{{absent}}"}, "cannot load the task bad.*absent"),
        (CHOICE_TASK | {"doc_to_text": None}, "in doc_to_text"),
        (CHOICE_TASK | {"unsafe_code": True}, "runs code that the model generates"),
        (CHOICE_TASK | {"dataset_kwargs": {"data_files": "absent.jsonl"}}, "absent.jsonl"),
        (TASKS["generate"] | {"generation_kwargs": {"temperature": 0.7}}, "decodes greedily"),
        (TASKS["generate"] | {"generation_kwargs": {"max_gen_toks": 128}}, "no room for a prompt"),
    ],
)
def test_unusable_task_is_refused_with_its_cause(evaluate_tasks, tmp_path, settings, message):
    write_task(tmp_path, "bad", settings, 3)
    with pytest.raises(InputError, match=message):
        evaluate_tasks(tasks="bad", task_path=tmp_path)


def test_invalid_task_options_are_refused(evaluate_tasks, task_path, llama, tmp_path):
    (tmp_path / "broken.yaml").write_text("task: [broken")
    untokenized = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    cases = [
        ({}, "--task-path goes with --tasks"),
        ({"tasks": " ,"}, "--tasks names no task"),
        ({"tasks": "choice", "task_path": task_path / "choice.yaml"}, "is not a directory"),
        ({"tasks": "broken", "task_path": tmp_path}, r"broken\.yaml cannot be read"),
        ({"tasks": "choice", "endpoint": "http://127.0.0.1:1"}, "Leave out --endpoint"),
        ({"tasks": "choice", "teacher": untokenized}, "has no tokenizer"),
    ]
    for options, message in cases:
        with pytest.raises(InputError, match=message):
            evaluate_tasks(**options)


@pytest.mark.slow
def test_unknown_task_gets_similar_names_among_lm_evals_own(evaluate_tasks):
    with pytest.raises(InputError, match=r"'helaswag' is neither in lm-eval nor in .* Similar names: hellaswag"):
        evaluate_tasks(tasks="helaswag")


def test_task_scores_appear_in_the_html_report_and_in_a_diff(report, tmp_path):
    score = next(row for row in report["tasks"]["scores"] if not row["is_subtask"])
    tessera.report(out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"<td>{score['source_score']:.4g}<td>{score['score']:.4g}<td>" in page
    assert 'id="task-generations"' in page
    (encode_run,) = Ledger().sql("FROM runs WHERE command = 'encode' LIMIT 1")
    rows = Ledger().diff(report["run"], encode_run["id"])
    name = f"{score['task']} {score['metric']},{score['filter']}"
    assert [(row["a"], row["b"]) for row in rows if row["name"] == name] == [(score["score"], None)]
