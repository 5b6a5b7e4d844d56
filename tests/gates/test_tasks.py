"""Paired task statistics, and a policy's limits on them."""

import numpy as np
import pytest
from scipy import stats

from tessera.errors import InputError
from tessera.gates.policy import Policy
from tessera.gates.results import TaskEvaluation, TaskGeneration, TaskScore
from tessera.gates.task_limits import find_task_violations
from tessera.gates.tasks import GenerationOutcome, PairedMetric, compare_generations, compare_scores

LABELS = {"task": "t", "selected_by": "t", "is_subtask": False}


def pair_values(source, served, aggregate=np.mean):
    return PairedMetric(dict(enumerate(source)), dict(enumerate(served)), aggregate, aggregate is np.mean)


def build_results(lost_count, document_count=400, *, higher_is_better=True, length_factor=1, **labels):
    """The source is always right and stops. The checkpoint is wrong, and does not stop, `lost_count` times."""
    is_right = np.arange(document_count) >= lost_count
    statistics = compare_scores([pair_values(np.ones(document_count), is_right)])
    score = TaskScore(**LABELS | labels, metric="acc", filter="none", higher_is_better=higher_is_better, **statistics)
    source = [GenerationOutcome(10 + index % 7 * 2, True) for index in range(document_count)]
    served = [
        GenerationOutcome(int(length * length_factor), stop) for (length, _), stop in zip(source, is_right, strict=True)
    ]
    return TaskEvaluation(
        scores=[score], generations=[TaskGeneration(**LABELS | labels, **compare_generations(source, served))]
    )


def test_interval_of_an_unbounded_mean_is_the_paired_t_interval():
    source, noise = np.random.default_rng(0).normal(5, 2, (2, 30))
    row = compare_scores([pair_values(source, source + noise)])
    expected = stats.ttest_rel(source + noise, source).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(expected)
    assert row["flip_rate"] is None


def test_jackknife_of_a_custom_aggregation_equals_the_exact_variance_of_a_mean():
    source, served = np.random.default_rng(0).normal(5, 2, (2, 20))
    assert pair_values(source, served, np.average).variance == pytest.approx(pair_values(source, served).variance)


def test_flips_in_both_directions_cancel_in_the_difference_and_add_in_the_rate():
    row = compare_scores([pair_values([1, 1, 0, 0, 1] * 10, [0, 1, 1, 0, 1] * 10)])
    assert (row["difference"], row["flip_rate"]) == (0, 0.4)
    assert (row["flip_rate_low"], row["flip_rate_high"]) == pytest.approx(stats.binomtest(20, 50).proportion_ci())


@pytest.mark.parametrize(("document_count", "loss", "gain"), [(30, 0.05, 0), (100, 0.03, 0.01), (500, 0.06, 0.04)])
def test_interval_covers_the_true_difference_when_flips_are_rare(document_count, loss, gain):
    generator = np.random.default_rng(0)
    covered_count = 0
    for _ in range(400):
        changes = generator.choice([-1, 1, 0], document_count, p=[loss, gain, 1 - loss - gain])
        row = compare_scores([pair_values(changes <= 0, changes >= 0)])
        covered_count += row["difference_low"] <= gain - loss <= row["difference_high"]
    assert covered_count / 400 >= 0.93


def test_group_weights_its_tasks_by_size_or_equally():
    metrics = [pair_values([1] * 10, [0] * 10), pair_values([1] * 30, [1] * 30)]
    assert [compare_scores(metrics, by_size)["difference"] for by_size in (True, False)] == [-0.25, -0.5]


def test_one_document_has_no_interval():
    row = compare_scores([pair_values([1], [0])])
    assert (row["difference"], row["difference_low"], row["difference_high"]) == (-1, None, None)


@pytest.mark.parametrize(
    ("limits", "results", "expected"),
    [
        ({"task_drop_ceiling": 0.02}, build_results(0), []),
        ({"task_drop_ceiling": 0.02}, build_results(6), [False]),
        ({"task_drop_ceiling": 0.02}, build_results(40), [True]),
        ({"task_drop_ceiling": 0.02}, build_results(0, 40), [False]),
        ({"task_drop_ceiling": 0.9}, build_results(0, 10), [False]),
        ({"task_drop_ceiling": 0.02}, build_results(40, higher_is_better=False), []),
        ({"task_drop_ceiling": {"acc": 0.02}}, build_results(40), [True]),
        ({"task_drop_ceiling": {"acc": 0.5, "f1": 0.5}}, build_results(0), [False]),
        ({"task_drop_ceiling": 0.02}, build_results(0, selected_by="other"), [False]),
        ({"task_drop_ceiling": 0.02}, build_results(40, is_subtask=True), [False]),
        ({"task_drop_ceiling": 0.02}, None, [False]),
        ({"flip_rate_ceiling": 0.05}, build_results(4), []),
        ({"flip_rate_ceiling": 0.05}, build_results(40), [True]),
        ({"unstopped_rate_ceiling": 0.05}, build_results(20), [False]),
        ({"unstopped_rate_ceiling": 0.05}, build_results(40), [True]),
        ({"length_ratio_ceiling": 1.1, "length_ratio_floor": 0.9}, build_results(0), []),
        ({"length_ratio_ceiling": 1.1}, build_results(0, length_factor=2), [True]),
        ({"length_ratio_floor": 0.9}, build_results(0, length_factor=0.5), [True]),
    ],
)
def test_limits_are_judged_on_the_interval(limits, results, expected):
    violations = find_task_violations(results, Policy(tasks=["t"], **limits))
    assert [violation.is_certain for violation in violations] == expected


def test_policy_identity_ignores_the_order_and_form_of_task_names(tmp_path):
    path = tmp_path / "policy.toml"
    for names in ('["b", "A"]', '"A, b,"'):
        path.write_text(f"tasks = {names}\ntask_drop_ceiling = {{acc = 1}}")
        assert Policy.read(path).matches({"tasks": ["A", "b"], "task_drop_ceiling": {"acc": 1.0}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flip_rate_ceiling = 0.1", "Name its tasks"),
        ("tasks = []\nflip_rate_ceiling = 0.1", "Name its tasks"),
        ("tasks = 3", "tasks: "),
        ("tasks = 'a'\nflip_rate_ceiling = 5", "less than 1"),
        ("tasks = 'a'\ntask_drop_ceiling = {}", "task_drop_ceiling"),
    ],
)
def test_invalid_task_settings_are_refused(tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Policy.read(tmp_path / "policy.toml")
