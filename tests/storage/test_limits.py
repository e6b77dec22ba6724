"""Input past a limit is rejected quickly, and no settings file causes a traceback."""

import json
import re
import resource
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nightscore.config.job import JobSettings
from nightscore.config.model import ModelSettings
from nightscore.config.project import ProjectSettings, load_project
from nightscore.errors import SettingsError
from support import CHURN, REPOSITORY, train_booster, write_project


def make_booster_writer(edit_learner):
    def write_file(path):
        document = json.loads(train_booster(np.eye(2), [0, 1], 1).save_raw("json"))
        edit_learner(document["learner"])
        path.write_text(json.dumps(document))

    return write_file


def make_sparse_file_writer(size):
    def write_file(path):
        with path.open("wb") as file:
            file.truncate(size)

    return write_file


def make_parameter_writer(name, value):
    return make_booster_writer(lambda learner: learner["learner_model_param"].update({name: value}))


def set_too_many_trees(learner):
    learner["gradient_booster"]["model"]["trees"] = [0] * 1_000_001


def write_nested_aliases(path):
    levels = [
        f"  k{depth}: &a{depth} [{', '.join([f'*a{depth - 1}'] * 9)}]" for depth in range(1, 12)
    ]
    path.write_text("\n".join(["jobs:", "  k0: &a0 [x]", *levels]))


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("model.json", make_sparse_file_writer(50 << 30), "limit is 1,024 MB"),
        ("model.json", make_parameter_writer("num_feature", "2000000000"), "limit"),
        ("model.json", make_parameter_writer("num_class", "2000000000"), "limit|several targets"),
        ("model.json", make_booster_writer(set_too_many_trees), "limit is 1,000,000"),
        ("nightscore.yaml", make_sparse_file_writer(50 << 30), "limit is 1 MB"),
        ("nightscore.yaml", write_nested_aliases, "expand to more than 4 MB"),
    ],
)
def test_oversized_input_is_rejected_within_memory_limit(tmp_path, name, write_file, message):
    write_file(tmp_path / name)
    arguments = ["score"]
    if name == "model.json":
        arguments = ["predict", "--model=model.json", "--input=x", "--key=k", "--output=out"]
    result = subprocess.run(
        [sys.executable, "-m", "nightscore", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
    )
    assert re.match(f"Error: .*({message})", result.stderr), result.stderr


WORDS = st.sampled_from(
    ["", "{date}", "{date:%", "{", "0d", "-1d", "14d", "yes", "é", "a b", "../x", "* * *", "1e999"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda items: st.lists(items, max_size=2) | st.dictionaries(WORDS, items, max_size=2),
    max_leaves=4,
)
QUICK_SETTINGS = settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def iter_key_paths(settings_class, parent_keys=()):
    for name, field in settings_class.model_fields.items():
        yield (*parent_keys, name)
        if hasattr(field.annotation, "model_fields"):
            yield from iter_key_paths(field.annotation, (*parent_keys, name))


def assert_loads_or_names_file(root):
    try:
        assert load_project(root).settings.jobs
    except SettingsError as error:
        assert str(root) in str(error)


@QUICK_SETTINGS
@given(data=st.data(), value=VALUES)
def test_any_value_under_any_key_loads_or_names_file(tmp_path, data, value):
    keys = [("nightscore.yaml", *path) for path in iter_key_paths(ProjectSettings)]
    keys += [
        ("nightscore.yaml", "jobs", "customers", *path) for path in iter_key_paths(JobSettings)
    ]
    keys += [("models/churn.yaml", *path) for path in iter_key_paths(ModelSettings)]
    name, *parent_keys, key = data.draw(st.sampled_from(keys))
    file = write_project(tmp_path, {"churn": CHURN}) / name
    document = json.loads(file.read_text())
    section = document
    for parent in parent_keys:
        section = section.setdefault(parent, {})
    section[key] = value
    file.write_text(json.dumps(document))
    assert_loads_or_names_file(tmp_path)


@QUICK_SETTINGS
@given(
    offset=st.integers(0, 300),
    deleted_count=st.integers(0, 9),
    inserted_bytes=st.binary(max_size=2) | WORDS.map(str.encode),
)
def test_corrupted_settings_file_loads_or_names_file(
    tmp_path, offset, deleted_count, inserted_bytes
):
    text = (REPOSITORY / "nightscore.yaml").read_bytes()
    (tmp_path / "nightscore.yaml").write_bytes(
        text[:offset] + inserted_bytes + text[offset + deleted_count :]
    )
    assert_loads_or_names_file(tmp_path)
