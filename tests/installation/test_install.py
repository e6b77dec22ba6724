"""Installs the package as a user does, outside the checkout, and runs a new project with it."""

import base64
import csv
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from support import REPOSITORY, TEST_CACHE, get_clean_environment, make_customers

UV_COMMAND = [sys.executable, "-m", "uv"]


def run_command(*command, cwd=None, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def assert_new_project_scores(environment_directory, work_directory):
    """Runs `init` and `run` with the installed command, and returns the project directory."""
    work_directory.mkdir()
    rows = make_customers(1000)
    rows.to_csv(work_directory / "customers.csv", index=False)
    other_paths = [path for path in os.get_exec_path() if path != f"{sys.prefix}/bin"]
    variables = get_clean_environment() | {
        "PATH": os.pathsep.join([str(environment_directory / "bin"), *other_paths]),
        "PYTHONPATH": "",
        "XDG_STATE_HOME": str(work_directory),
    }
    executable = environment_directory / "bin/nightscore"
    project_directory = work_directory / "churn"

    options = ["--data", "customers.csv", "--label", "churned"]
    run_command(executable, "init", "churn", *options, cwd=work_directory, env=variables)
    run_command(executable, "run", "--date", "2024-03-10", cwd=project_directory, env=variables)

    scores = pd.read_parquet(project_directory / "scores/daily/date=2024-03-10")
    joined = rows.merge(scores.astype({"id": int}), on="id", suffixes=("", "_score"))
    assert len(joined) == len(rows)
    assert roc_auc_score(joined.churned, joined.churned_score) > 0.8
    return project_directory


def find_modified_files(distribution):
    """Returns the files whose hash differs from the RECORD's. Raises if a file is missing."""

    def compute_hash(path):
        digest = hashlib.sha256(distribution.locate_file(path).read_bytes()).digest()
        return "sha256=" + base64.urlsafe_b64encode(digest).rstrip(b"=").decode()

    record = csv.reader(distribution.read_text("RECORD").splitlines())
    expected = {path: file_hash for path, file_hash, _ in record if file_hash}
    assert len(expected) > 100
    return [path for path, file_hash in expected.items() if compute_hash(path) != file_hash]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(*UV_COMMAND, "build", "--wheel", "--out-dir", output_directory, cwd=REPOSITORY)
    return next(output_directory.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository with one commit of the working tree, so that uncommitted edits are tested."""
    directory = tmp_path_factory.mktemp("repository")
    for name in ("pipeline", "dags", "jobs"):
        shutil.copytree(REPOSITORY / name, directory / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, directory)
    git = ["git", "-C", directory, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run_command(*git, "init")
    run_command(*git, "add", ".")
    run_command(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return f"git+{directory.as_uri()}"


@pytest.mark.integration
def test_pip_installs_wheel_and_git_url_with_airflow_extra(wheel, git_url, tmp_path):
    environment_directory = tmp_path / "environment"
    run_command(sys.executable, "-m", "venv", environment_directory)
    pip = environment_directory / "bin/pip"
    [site_packages] = environment_directory.glob("lib/python*/site-packages")

    # The second installation reuses the dependencies of the first, which take minutes.
    for name, url in {"wheel": wheel.as_uri(), "git": git_url}.items():
        run_command(pip, "uninstall", "--yes", "nightscore", cwd=tmp_path)
        run_command(pip, "install", "--no-compile", f"nightscore[airflow] @ {url}", cwd=tmp_path)

        # No dependency may overwrite pyspark's files, as pyspark-client would.
        [pyspark] = importlib.metadata.distributions(name="pyspark", path=[str(site_packages)])
        assert find_modified_files(pyspark) == []

        project_directory = assert_new_project_scores(environment_directory, tmp_path / name)
        code = "import runpy; runpy.run_path('dags/nightscore_dags.py')"
        variables = os.environ | {"AIRFLOW_HOME": str(tmp_path / "airflow"), "PYTHONPATH": ""}
        run_command(pip.with_name("python"), "-c", code, cwd=project_directory, env=variables)

    code = "import pyspark; print(pyspark.SparkContext('local[1]').range(4).sum())"
    variables = get_clean_environment() | {"PYSPARK_PYTHON": str(pip.with_name("python"))}
    assert run_command(pip.with_name("python"), "-c", code, cwd=tmp_path, env=variables) == "6\n"
    shutil.rmtree(environment_directory)  # large, and pytest would keep it


@pytest.mark.integration
def test_package_without_airflow_extra_runs_on_python_3_15(wheel, tmp_path):
    base_python = TEST_CACHE / "python315/bin/python"
    assert base_python.exists(), "Run .ci/install/python315.sh first."
    environment_directory = tmp_path / "environment"
    python = environment_directory / "bin/python"
    run_command(base_python, "-m", "venv", "--without-pip", environment_directory)
    constraints = ["--constraints", REPOSITORY / "requirements.lock"]
    run_command(*UV_COMMAND, "pip", "install", "--python", python, *constraints, wheel)

    assert run_command(python, "--version").startswith("Python 3.15.")
    assert_new_project_scores(environment_directory, tmp_path / "work")
    shutil.rmtree(environment_directory)
