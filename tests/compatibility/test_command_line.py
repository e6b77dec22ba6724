"""The commands, options, exit codes and settings of release 0.1.0 remain valid."""

import re

import pytest

from compatibility.scenario import (
    BLOCKED_DATE,
    LINEAR_SETTINGS,
    PROJECT_SETTINGS,
    get_tracking_uri,
    run_command,
    run_program,
    write_json,
)

RELEASED_OPTIONS = {
    "init": "--data --label --name --key --read --json",
    "check": "--date --json --verbose",
    "train": "--date --set --register --no-register --json --verbose",
    "tune": "--trials --date --set --json --verbose",
    "compare": "--date --json --verbose",
    "import": "--sample --features --missing --classes --json --verbose",
    "convert": "--to --out --generation --bare --prefix --verify --jars --python --features "
    "--missing --classes --json --verbose",
    "promote": "--version --date --force --json --verbose",
    "rollback": "--date --reason --json --verbose",
    "history": "--json --verbose",
    "score": "--date --json --verbose",
    "predict": "--model --input --key --output --read --features --missing --classes --json "
    "--verbose",
    "run": "--date --json --verbose",
    "backfill": "--from --to --use --overwrite --dry-run --json --verbose",
    "release": "--date --json --verbose",
    "monitor": "--date --from --json --verbose",
    "top": "--date --n --percent --out --reasons --class --job --json --verbose",
    "status": "--days --json --verbose",
    "report": "--date --out --days --json --verbose",
    "prune": "--keep --yes --json --verbose",
    "up": "--airflow-port --mlflow-port --verbose",
}
READ_SETTINGS = {
    "format": "csv",
    "encoding": "cp1252",
    "delimiter": ";",
    "escape": "\\",
    "decimal": ",",
    "blank": ["NA"],
    "columns": ["id", "spend", "churned"],
    "zero_based": False,
}
JOB_SETTINGS = {"keys": ["id"], "models": ["churn"]}
ALL_PROJECT_SETTINGS = {
    "spark": {"master": "local[1]", "conf": {"spark.ui.enabled": False}},
    "jobs": {
        "files": JOB_SETTINGS
        | {
            "input": "features/date={date}",
            "output": "scores",
            "passthrough": ["plan"],
            "read": READ_SETTINGS,
            "shadow": ["churn"],
            "checks": {
                "empty_feature": "block",
                "constant_feature": "warn",
                "row_count": "off",
                "null_keys": "block",
                "duplicate_keys": "block",
                "nan_scores": "block",
                "constant_scores": "block",
                "feature_drift": "warn",
                "score_drift": "warn",
                "min_row_ratio": 0.4,
                "max_psi": 0.3,
                "ignore": ["plan"],
            },
        },
        "catalog": JOB_SETTINGS
        | {
            "input": {"table": "lake.features", "date_column": "day"},
            "output": {"table": "lake.scores", "using": "iceberg", "staging": "staging"},
        },
        "query": JOB_SETTINGS
        | {
            "input": {"sql": "SELECT * FROM lake.features WHERE day = :date"},
            "output": {"delta": "delta_scores"},
        },
    },
    "schedule": {
        "cron": "0 3 * * *",
        "timezone": "Europe/Paris",
        "name": "marketing",
        "input_timeout": "5h",
        "input_poll": "1m",
        "input_quiet": "30s",
        "retries": 1,
        "retry_delay": "1m",
        "train_timeout": "1h",
        "score_timeout": "2h",
        "approval_timeout": "1d",
        "deadline": "3h",
        "notify": {"notifier": "team.Notifier", "arguments": {"text": "{{ message }}"}},
    },
}
# Some keys exclude each other, so it takes several files to use them all.
ALL_MODEL_SETTINGS = {
    "churn": LINEAR_SETTINGS
    | {
        "algorithm": "xgboost",
        "task": "binary",
        "weight": "weight",
        "positive": "yes",
        "features": ["spend", "plan"],
        "window": "90d",
        "label_delay": "7d",
        "holdout": "14d",
        "engine": "local",
        "params": {"max_depth": 3},
        "categorical": ["plan"],
        "missing": {"spend": ["-1"]},
        "max_levels": 50,
        "threshold": 0.4,
        "seed": 1,
        "retrain": "weekly",
        "approval": "manual",
        "read": READ_SETTINGS,
        "sample": {"max_rows": 1000, "negatives": 0.5},
        "gate": {
            "metric": "auc",
            "margin": 0.01,
            "confidence": 0.9,
            "floor": 0.6,
            "min_rows": 50,
            "segments": {"plan": 0.02},
        },
        "alerts": {"decay": 0.2, "stale": "30d"},
        "exports": [
            "xgboost-spark",
            {
                "target": "xgboost4j",
                "generation": "2.1",
                "jars": ["jars"],
                "python": "python3",
                "prefix": "churn_",
            },
        ],
    },
    "distributed": LINEAR_SETTINGS
    | {
        "task": "multiclass",
        "exclude": ["plan"],
        "holdout": 0.1,
        "engine": "spark",
        "workers": 2,
        "aggregation_depth": 3,
        "retrain": "daily",
        "approval": "automatic",
        "exports": ["spark-ml"],
        "params": {
            "reg_param": 0.1,
            "elastic_net_param": 0.5,
            "standardization": False,
            "fit_intercept": False,
            "max_iter": 10,
            "tol": 0.001,
            "solver": "lbfgs",
        },
    },
    "mpi": LINEAR_SETTINGS | {"engine": "mpi", "retrain": "never"},
}


def read_help(directory, *command):
    result = run_program(directory, [*command, "--help"])
    assert result.exit_code == 0
    return result.stdout


def list_options(help_text):
    """Return the options that `help_text` defines, without those that a description mentions."""
    definitions = re.findall(r"^\W{1,6}?(--[\w-]+)(?:[ /]+(--[\w-]+))?", help_text, re.MULTILINE)
    return {option for definition in definitions for option in definition}


def test_help_lists_released_commands_and_global_options(tmp_path):
    help_text = read_help(tmp_path)

    assert set(RELEASED_OPTIONS) <= set(re.findall(r"^\W+(\w+)  ", help_text, re.MULTILINE))
    assert {"--project", "--version"} <= list_options(help_text)


@pytest.mark.parametrize("command", RELEASED_OPTIONS)
def test_command_help_lists_released_options(tmp_path, command):
    assert set(RELEASED_OPTIONS[command].split()) <= list_options(read_help(tmp_path, command))


def test_released_settings_are_accepted_and_unknown_key_is_rejected(shared_project, tmp_path):
    tracking = {"tracking": get_tracking_uri(shared_project.root)}
    write_json(tmp_path / "nightscore.yaml", ALL_PROJECT_SETTINGS | tracking)
    for name, settings in ALL_MODEL_SETTINGS.items():
        write_json(tmp_path / f"models/{name}.yaml", settings)

    accepted = run_command(tmp_path, "history churn")
    write_json(tmp_path / "models/mpi.yaml", LINEAR_SETTINGS | {"unknown_key": 1})
    rejected = run_command(tmp_path, "history churn")

    assert accepted.exit_code == 0, accepted.stderr
    assert rejected.exit_code == 1
    assert "unknown_key" in rejected.stderr


def test_project_is_selected_by_option_or_environment(shared_project, tmp_path, monkeypatch):
    command = ["history", "churn", "--verbose"]
    assert run_program(tmp_path, command).exit_code == 1
    assert run_program(tmp_path, ["--project", shared_project.root, *command]).exit_code == 0
    monkeypatch.setenv("NIGHTSCORE_PROJECT", str(shared_project.root))
    assert run_program(tmp_path, command).exit_code == 0


def test_error_exits_with_1_and_prefix(tmp_path):
    write_json(tmp_path / "nightscore.yaml", PROJECT_SETTINGS)

    result = run_command(tmp_path, "score absent")

    assert result.exit_code == 1
    assert re.search("^Error: .*absent", result.stderr, re.MULTILINE)


def test_rejected_promotion_exits_with_3(shared_project):
    result = run_command(shared_project.root, "promote churn --version 3 --date 2024-03-10")

    assert result.exit_code == 3


def test_blocked_day_exits_with_4_and_prefix(shared_project):
    result = run_command(shared_project.root, f"score customers --date {BLOCKED_DATE}")

    assert result.exit_code == 4
    assert re.search("^Blocked: .*spend", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("script", "arguments", "exit_code", "prefix"),
    [
        ("score", ["--job", "customers", "--date", BLOCKED_DATE], 4, "Blocked: "),
        ("convert", ["--model", "churn", "--version", "99"], 1, "Error: "),
    ],
)
def test_submitted_job_reports_exit_code_and_prefix(
    shared_project, tmp_path, script, arguments, exit_code, prefix
):
    path = tmp_path / "job.py"
    path.write_text(f"from nightscore.cli.submitted import run, {script}\nrun({script})\n")

    result = run_program(tmp_path, ["--project", shared_project.root, *arguments], str(path))

    assert result.exit_code == exit_code
    assert re.search(f"^{prefix}", result.stderr, re.MULTILINE)
