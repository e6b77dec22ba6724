import json

import pytest

from nightscore.config.project import load_project
from nightscore.config.training import Holdout
from nightscore.errors import SettingsError
from support import CHURN, LINEAR, write_project

UNDATED = CHURN | {"data": "labelled"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CHURN | {"lable": "x"}, "unknown key 'lable'. Did you mean 'label'"),
        ({"algorithm": "xgboost", "data": "d"}, "label is missing"),
        (CHURN | {"algorithm": "forest"}, "algorithm: .*'xgboost'.* but found 'forest'"),
        (CHURN | {"window": "3 months"}, "window: '3 months' is not a number of days"),
        (CHURN | {"window": "7d", "holdout": "1w"}, "leaves no day to train on"),
        (CHURN | {"holdout": 1.5}, "holdout: 1.5 is not a fraction"),
        (CHURN | {"features": ["a"], "exclude": ["b"]}, "both features and exclude"),
        (CHURN | {"features": ["a", "a"]}, "'a' is listed twice"),
        (CHURN | {"data": "d/{day}"}, "data: only {date}"),
        (CHURN | {"task": "regression", "positive": 1}, "positive has no meaning"),
        (UNDATED | {"label_delay": "1d"}, "label_delay needs dated data"),
        (UNDATED | {"holdout": "3d"}, "holdout must be a fraction"),
        (LINEAR | {"task": "regression"}, "only classifies"),
        (LINEAR | {"params": {"regParam": 1}}, "params: unknown key 'regParam'.*'reg_param'"),
        (LINEAR | {"params": {"reg_param": -1}}, "params.reg_param: .* but found -1"),
        ([1], "expected `key: value` lines"),
    ],
)
def test_model_error_names_file_key_and_fix(tmp_path, model, message):
    with pytest.raises(SettingsError, match=f"churn.yaml: .*{message}"):
        load_project(write_project(tmp_path, {"churn": model}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label: a\nlabel: b\n", "line 2 is not valid YAML"),
        ("data: {date}/x\n", "may need quotes"),
        ("", "algorithm is missing"),
    ],
)
def test_load_project_rejects_invalid_yaml(tmp_path, text, message):
    (write_project(tmp_path, {}) / "models/churn.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        load_project(tmp_path)


def test_job_error_suggests_key(tmp_path):
    job = {"input": "a", "key": "id", "models": "churn", "output": "b"}
    (tmp_path / "nightscore.yaml").write_text(json.dumps({"jobs": {"daily": job}}))
    with pytest.raises(SettingsError, match=r"jobs.daily: unknown key 'key'. Did you mean 'keys'"):
        load_project(tmp_path)


def test_model_values_are_parsed_by_setting_type(tmp_path):
    (write_project(tmp_path, {}) / "models/churn.yaml").write_text(
        "algorithm: logistic_regression\ndata: d/{date:%Y%m%d}\nlabel: 2024\npositive: yes\n"
        "exclude: no\nwindow: 4w\nholdout: 14d\nparams: {tol: 1e-8}\n"
    )
    model = load_project(tmp_path).get_model("churn")
    assert (model.label, model.positive, model.exclude) == ("2024", "yes", ["no"])
    assert (model.window, model.holdout, model.params) == (28, Holdout(days=14), {"tol": 1e-8})
