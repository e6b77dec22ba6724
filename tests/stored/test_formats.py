"""What earlier releases stored still opens. The JSON files beside this are frozen: never edit one.

Each holds a project's state after one day: model files, MLflow's tags and history, the manifest,
the first scores and a DAG's plan. A new format version adds a file.
"""

import json
from pathlib import Path

import pandas as pd
import pytest
from mlflow.entities import Metric

from nightscore.context import Context
from nightscore.registry.records import Provenance
from nightscore.registry.store import CHAMPION, HISTORY_TAG, Registry
from nightscore.steps.alerts import read_accuracy
from nightscore.steps.plan import ScoringPlan
from nightscore.steps.report import write_report
from nightscore.steps.score import execute_plan, score_day
from nightscore.steps.status import get_status
from operations.fixtures import get_history, offset_day, read_scores
from support import CHURN, DAY, LINEAR, write_days

VERSIONS = ("churn_version", "line_version")
FROZEN = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.json")}


def restore_project(project, stored):
    registry = Registry(project)
    for name, model in stored["models"].items():
        for file, document in model["files"].items():
            (path := project.root / "stored" / name / file).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text(json.dumps(document))
        with registry.start_run(name, "history", model["history_tags"]) as run_id:
            registry.log_run_data(run_id, model["history"], {})
        registry.client.create_registered_model(name, {HISTORY_TAG: run_id})
        source = str(project.root / "stored" / name)
        registry.client.create_model_version(name, source, tags=model["tags"])
        registry.client.set_registered_model_alias(name, CHAMPION, "1")
    for run in stored["runs"]:
        with registry.start_run(run["experiment"], "restored", run["tags"]) as run_id:
            registry.client.log_batch(run_id, metrics=[Metric(*item) for item in run["metrics"]])
    (directory := project.root / f"scores/date={DAY}").mkdir(parents=True)
    (directory / "_manifest.json").write_text(json.dumps(stored["manifest"]))
    rows = pd.DataFrame(stored["first_scores"]).astype(dict.fromkeys(VERSIONS, "int32"))
    rows.to_parquet(directory / stored["manifest"]["files"][0])
    return registry


@pytest.mark.parametrize("name", sorted(FROZEN))
def test_stored_project_opens_and_scores(make_project, tmp_path, name):
    stored, is_monitored = FROZEN[name], name != "without_monitoring"
    write_days(tmp_path, 3, offset_day(2))
    project = make_project({"churn": CHURN, "line": LINEAR})
    registry = restore_project(project, stored)

    assert get_history(project) == [("promoted", 1, DAY)]
    assert Provenance.from_version(registry.get_version("churn", 1)).scope.through == str(
        offset_day(-1)
    )
    assert Context(project).open_sink("customers").read_manifest(DAY) == stored["manifest"]
    assert write_report(Context(project), tmp_path / "report.html", DAY).verdict == "fine"
    assert len(read_accuracy(Context(project), "customers", "line", DAY)) == is_monitored
    assert [a.date for a in get_status(Context(project)).alerts if a.kind == "blocked"] == [
        offset_day(1)
    ] * is_monitored

    observed = score_day(Context(project), "customers", offset_day(2)).manifest["statistics"][
        "churn"
    ]["score"]
    assert (sum(observed["counts"]), observed["psi"] is not None) == (400, is_monitored)
    [rescored] = execute_plan(Context(project), ScoringPlan.model_validate(stored["plan"]))
    assert rescored.row_count == 400
    first = pd.DataFrame(stored["first_scores"])
    pd.testing.assert_frame_equal(
        read_scores(project, DAY)[:5], first, check_dtype=False, rtol=1e-12
    )
