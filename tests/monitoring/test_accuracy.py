"""Realized accuracy against scikit-learn on a pandas join, and its alerts."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from nightscore.context import Context
from nightscore.monitoring.alerts import describe_decay
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.steps import monitor
from nightscore.steps.alerts import collect_alerts, read_accuracy
from nightscore.steps.monitor import measure_accuracy
from nightscore.steps.promote import promote_version
from nightscore.steps.score import score_day
from nightscore.steps.train import train_model
from operations.fixtures import offset_day, promote_new_version, read_scores
from storage_fixtures import read_day
from support import CHURN, DAY, LINEAR, make_customers, run_command, write_days, write_parquet


@pytest.fixture(params=["local", "spark"])
def executor(request):
    """Each value of the `executor` setting: the join runs in DuckDB or on Spark."""
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


def read_labels(project, day):
    return pd.read_parquet(project.root / f"labelled/date={day}")


def test_measure_accuracy_matches_sklearn_for_each_day_and_version(
    make_project, tmp_path, executor, monkeypatch
):
    write_days(
        tmp_path, 3, make=lambda seed: make_customers(3000, seed).assign(w=np.arange(3000) % 3)
    )
    project = make_project({"churn": LINEAR | {"label_delay": 1, "weight": "w"}}, executor=executor)
    for offset, strength in ((-2, 1), (-1, -0.3), (0, 1)):
        promote_new_version(project, strength, offset_day(offset))
        score_day(Context(project), "customers", offset_day(offset))
    # Shuffled, incomplete, repeated and in another format: one key even has both labels.
    labels = read_labels(project, offset_day(-1)).sample(frac=0.9, random_state=0)
    labels["churned"] = labels.churned.map({0: "No", 1: "yes"}).mask(labels.id % 50 == 0)
    conflicting = labels.dropna(subset="churned")[:1]
    flipped = conflicting.assign(churned=conflicting.churned.map({"No": "yes", "yes": "No"}))
    (directory := tmp_path / f"labelled/date={offset_day(-1)}").joinpath("part-0.parquet").unlink()
    pd.concat([labels, labels[:100], flipped]).to_csv(directory / "a.csv", index=False, sep=";")
    labels = labels.drop(conflicting.index).dropna(subset="churned")
    labels_by_day = {
        offset_day(-2): read_labels(project, offset_day(-2)),
        offset_day(-1): labels.assign(churned=labels.churned == "yes"),
    }

    records = list(measure_accuracy(Context(project), "customers", DAY))

    assert [(record.date, record.version) for record in records] == [
        (offset_day(-2), 1),
        (offset_day(-1), 2),
    ]
    for record in records:
        rows = read_scores(project, record.date).merge(
            labels_by_day[record.date].query("w > 0"), on="id"
        )
        rows["churn"] = rows.churn.round(12)  # the last digits of a sum must not break a tie
        y_true, score, weight = rows.churned.astype(int), rows.churn, rows.w
        expected = {
            "auc": metrics.roc_auc_score(y_true, score, sample_weight=weight),
            "log_loss": metrics.log_loss(y_true, score, sample_weight=weight),
            "pr_auc": metrics.average_precision_score(y_true, score, sample_weight=weight),
            "mean_score": np.average(score, weights=weight),
            "positive_rate": np.average(y_true, weights=weight),
        }
        by_score = (
            rows.assign(positives=y_true * weight, predicted=score * weight)
            .groupby("churn")[["w", "positives", "predicted"]]
            .sum()[::-1]
        )
        deciles = by_score.groupby(
            (10 * (by_score.w.cumsum() - by_score.w) // by_score.w.sum()).to_numpy()
        ).sum()
        expected["top_decile_lift"] = (
            deciles.positives[0] / deciles.w[0] / expected["positive_rate"]
        )
        expected["calibration_error"] = (
            deciles.positives - deciles.predicted
        ).abs().sum() / weight.sum()
        assert record.row_count == len(rows)
        assert {name: record.metrics[name] for name in expected} == pytest.approx(
            expected, abs=1e-6
        )
    assert read_accuracy(Context(project), "customers", "churn", DAY) == records
    assert list(measure_accuracy(Context(project), "customers", DAY)) == []

    # Corrected labels are measured remeasured, here as a large day is: in bins.
    monkeypatch.setattr(monitor, "MAX_EXACT_ROWS", 10)
    write_parquet(
        tmp_path / f"labelled/date={offset_day(-2)}",
        labels_by_day[offset_day(-2)].eval("churned = 1 - churned"),
    )
    [remeasured] = measure_accuracy(Context(project), "customers", DAY)
    assert remeasured.metrics["auc"] == pytest.approx(1 - records[0].metrics["auc"], abs=1e-4)
    assert read_accuracy(Context(project), "customers", "churn", DAY) == [remeasured, records[1]]


def test_monitor_measures_regression_and_multiclass_on_delta_with_two_keys(
    make_project, tmp_path, executor
):
    def make_day(seed):
        rows = make_customers(600, seed)
        tier = np.digitize(rows.spend.fillna(0) + rows.churned, [0, 1])
        rows["shop.id"], rows["id"] = [f"00{index % 2}" for index in range(600)], rows.id // 2
        return rows.assign(value=rows.visits + rows.churned * 2.0, tier=np.array(list("abc"))[tier])

    write_days(tmp_path, 3, make=make_day)
    shared = CHURN | {"features": ["spend", "visits", "plan"]}
    models = {
        "amount": shared | {"label": "value", "task": "regression"},
        "kind": shared | {"label": "tier", "task": "multiclass"},
    }
    job = {"input": "features/date={date}", "keys": ["id", "shop.id"], "models": list(models)}
    project = make_project(
        models, jobs={"customers": job | {"output": {"delta": "scores"}}}, executor=executor
    )
    for name in models:
        promote_version(
            Context(project),
            name,
            version_number=train_model(Context(project), name, offset_day(-1)).version,
            force=True,
        )
    for day in (offset_day(-2), DAY):  # the models trained on the first day
        score_day(Context(project), "customers", day, use=["current"])

    amount, kind = json.loads(run_command(project, "monitor", "--date", DAY, "--json"))["measured"]

    rows = read_day(project).merge(read_labels(project, DAY), on=["id", "shop.id"])
    assert (amount["date"], amount["rows"], kind["rows"]) == (str(DAY), 600, 600)
    rmse = metrics.root_mean_squared_error(rows.value, rows.amount)
    assert amount["figures"]["rmse"] == pytest.approx(rmse)
    assert kind["figures"]["accuracy"] == pytest.approx(
        metrics.accuracy_score(rows.tier, rows.kind)
    )
    loss = metrics.log_loss(rows.tier, np.stack(rows.kind_proba))
    assert kind["figures"]["log_loss"] == pytest.approx(loss)


def test_measure_accuracy_reports_why_labels_do_not_match(make_project, tmp_path):
    write_days(tmp_path, 1)
    project = make_project({"churn": LINEAR})
    promote_new_version(project, 1, DAY)
    score_day(Context(project), "customers", DAY)
    for labels, reason in [
        (make_customers().drop(columns="id"), "Column 'id' is missing"),
        (make_customers(), "no scored key has a label"),
        (make_customers().assign(churned=None), "no scored key has a label"),
        (make_customers().assign(churned="left"), "contains 'left', but the classes are 0, 1"),
    ]:
        write_parquet(tmp_path / f"labelled/date={DAY}", labels)
        [result] = measure_accuracy(Context(project), "customers", DAY)
        assert reason in result.reason


def test_measure_accuracy_continues_after_a_day_with_invalid_labels(
    make_project, tmp_path, executor
):
    write_days(
        tmp_path,
        3,
        make=lambda seed: make_customers(seed=seed).eval("id = id + 10**11").assign(w=1.0),
    )
    project = make_project({"churn": LINEAR | {"weight": "w"}}, executor=executor)
    promote_new_version(project, 1, offset_day(-2))
    for offset, changes in enumerate([{"w": np.nan}, {"id": lambda rows: rows.id * 1.0}, {}], -2):
        score_day(Context(project), "customers", offset_day(offset))
        write_parquet(
            tmp_path / f"labelled/date={offset_day(offset)}",
            read_labels(project, offset_day(offset)).assign(**changes),
        )
    invalid, *valid = measure_accuracy(Context(project), "customers", DAY)
    assert f"churn on {offset_day(-2)}: not measured: The weight 'w'" in str(invalid)
    assert [record.row_count for record in valid] == [400, 400]


def test_measure_accuracy_reports_label_coverage_and_alerts_when_it_is_low(make_project, tmp_path):
    rows = make_customers()
    write_parquet(tmp_path / f"features/date={DAY}", rows)
    context = Context(make_project({"churn": LINEAR | {"data": "{date}.csv"}}))
    promote_new_version(context.project, 1, DAY)
    score_day(context, "customers", DAY)
    labels = rows.assign(id=rows.id.map("{:05d}".format))  # the scores have integer keys
    for row_count, alert_kinds in [(400, []), (100, ["coverage"])]:
        labels[:row_count].to_csv(tmp_path / f"{DAY}.csv", index=False)
        [record] = measure_accuracy(context, "customers", DAY)
        assert f"on {row_count} labeled rows, {row_count / 400:.1%} of the scores" in str(record)
        alerts = collect_alerts(context, "customers", DAY)
        assert [alert.kind for alert in alerts] == alert_kinds
    assert "only 25.0% of the scores" in alerts[0].message


def test_collect_alerts_reports_decay_and_a_stale_champion(make_project, tmp_path):
    write_days(tmp_path, 5)
    project = make_project({"churn": LINEAR | {"alerts": {"stale": "2d"}}})
    promote_version(
        Context(project),
        "churn",
        version_number=train_model(Context(project), "churn", offset_day(-2)).version,
    )

    def score_and_get_alerts(day):
        score_day(Context(project), "customers", day)
        assert len(list(measure_accuracy(Context(project), "customers", day))) == 1
        return {
            alert.kind: alert.message
            for alert in collect_alerts(Context(project), "customers", day)
        }

    assert score_and_get_alerts(offset_day(-1)) == score_and_get_alerts(DAY) == {}
    write_days(
        tmp_path,
        1,
        offset_day(1),
        lambda seed: make_customers(400, seed).eval("churned = 1 - churned"),
    )
    messages = score_and_get_alerts(offset_day(1))
    assert "auc is 0.6" in messages["decay"]
    assert "version 1, is 3 days old" in messages["stale"]


def test_describe_decay_compares_an_imported_model_with_its_first_days():
    def make_records(name, values):
        return [
            AccuracyRecord("j", "m", offset_day(index), 1, 500, {name: value}, 0)
            for index, value in enumerate(values)
        ]

    assert describe_decay(make_records("auc", [0.8] * 7 + [0.75] * 7), 0.1) is None
    assert "0.7000 over the 7" in describe_decay(make_records("auc", [0.8] * 7 + [0.7] * 7), 0.1)
    assert describe_decay(make_records("rmse", [8] * 7 + [7] * 7), 0.1) is None
    assert "against an expected 8" in describe_decay(make_records("rmse", [8] * 7 + [9] * 7), 0.1)
