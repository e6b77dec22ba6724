"""The daily pipeline's export is logged with the version, and verified before promotion."""

import pytest

from nightscore.context import Context
from nightscore.conversion.exporters import sql
from nightscore.errors import ModelError
from nightscore.registry.records import PARITY_TAG
from nightscore.steps.export import export_version
from nightscore.steps.train import train_model
from support import CHURN, DAY, LINEAR, write_days

# An export must include the correction for downsampling too.
SAMPLED = {"sample": {"negatives": 0.5}}


@pytest.mark.parametrize(
    ("settings", "target"), [(CHURN | SAMPLED, "xgboost-spark"), (LINEAR | SAMPLED, "spark-ml")]
)
def test_export_version_verifies_and_logs_the_export(
    spark, make_project, tmp_path, settings, target
):
    write_days(tmp_path)
    context = Context(make_project({"churn": settings}))
    train_result = train_model(context, "churn", DAY)

    result = export_version(context, "churn", train_result.version)

    assert list(result.max_errors) == [target]
    assert result.max_errors[target] < 1e-6
    registry = context.registry
    assert registry.get_version("churn", 1).tags[PARITY_TAG] == "passed"
    artifacts = registry.client.list_artifacts(train_result.run_id, f"exports/{target}")
    assert f"exports/{target}/stages" in [artifact.path for artifact in artifacts]


def test_export_version_discards_an_export_whose_scores_differ(
    spark, make_project, tmp_path, monkeypatch
):
    write_days(tmp_path)
    context = Context(make_project({"churn": CHURN | {"holdout": 0}}))
    train_result = train_model(context, "churn", DAY)
    monkeypatch.setattr(sql, "_NAN", "CAST(0 AS FLOAT)")  # missing turns into zero

    with pytest.raises(ModelError, match="differ from the model's"):
        export_version(context, "churn", train_result.version)

    registry = context.registry
    assert registry.get_version("churn", 1).tags[PARITY_TAG] == "failed"
    assert not registry.client.list_artifacts(train_result.run_id, "exports")
